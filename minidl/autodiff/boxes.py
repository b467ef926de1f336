"""A `Box` stands for an array and writes what is done to it on a `Tape`, which is then read backwards."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.autodiff.following import Array, follow, method_in

#: `rule(g, y, *inputs)` is one input's gradient, given the gradient `g` of the result `y`.
type Rule = Callable[..., Array]
#: What runs in place of each NumPy function that meets a box. `register` adds to it.
OPERATIONS: dict[Any, Callable[..., Any]] = {}
_ages = itertools.count()


class NotDifferentiable(TypeError):
    """The code did something that would lose a gradient."""


def refuse(what: str, fix: str) -> NoReturn:
    """Say what would lose a gradient, and what to write instead."""
    raise NotDifferentiable(
        f"{what} would lose the gradient. {fix}; or, if none should flow, use minidl.autodiff.stop_gradient(x)."
    )


def register(operations: dict[Any, Callable[..., Any]]) -> None:
    """From now on, run each of these in place of its function, where that meets a box."""
    OPERATIONS.update(operations)


def stop_gradient(x: Array) -> Array:
    """A copy of `x` as a plain array, through which no gradient flows.

    Examples:
        >>> from minidl.autodiff import grad, stop_gradient
        >>> float(grad(lambda x: x * stop_gradient(x))(3))
        3.0
    """
    while isinstance(x, Box):
        x = x.checked().value
    return x.copy() if hasattr(x, "copy") else x


@dataclass(slots=True)
class Memory:
    """What the views of one array have in common, so that `+=` on one cannot go unnoticed by the others."""

    is_borrowed: bool = False
    writes: int = 0


@dataclass
class Part:
    """A gradient that is zero except at `index`. Reading many rows one by one then costs no more than the rows."""

    index: tuple[Any, ...]
    values: Array

    def add_to(self, total: Array) -> Array:
        if all(each is None or each is ... or isinstance(each, slice | int | np.integer) for each in self.index):
            total[self.index] += self.values
        else:
            np.add.at(total, self.index, self.values)  # an index counts each time that it appears
        return total


class Tape:
    """The steps of one calculation, in order. It records inside a `with` block."""

    def __init__(self) -> None:
        #: For each step: its result, its inputs, and the (step, rule) of each input that was in a box.
        self.steps: list[tuple[Array, Any, list[tuple[int, Rule]]]] = []
        self.age, self.is_recording = next(_ages), True
        self._copies: dict[Any, Array] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_recording = False

    def record(self, y: Array, inputs: Any, links: list[tuple[int, Rule]], memory: Memory | None = None) -> Box:
        self.steps.append((y, inputs, links))
        return Box(y, self, len(self.steps) - 1, memory or Memory())

    def watch(self, x: Array) -> Box:
        """A box around an array whose gradient may be asked for."""
        return self.record(x, (), [], Memory(is_borrowed=True))

    def keep(self, constant: Any) -> Any:
        """A plain input as it is now, since the code may go on to change it. A loop's constant is copied once."""
        if isinstance(constant, (int, float, slice)):
            return constant
        if isinstance(constant, np.ndarray):
            key = id(constant if constant.base is None else constant.base), constant.shape, constant.dtype
            if key not in self._copies or not np.array_equal(self._copies[key], constant):
                self._copies[key] = constant.copy("K")
            return self._copies[key]
        if isinstance(constant, (tuple, list)):
            return type(constant)(map(self.keep, constant))
        return constant.copy() if hasattr(constant, "__array_ufunc__") else constant

    def backward(self, seeds: Iterable[tuple[Box, Array]], wanted: list[Box]) -> list[Array | None]:
        """The gradient of each `wanted` box, or None if nothing reaches it, from those of some results."""
        matters = {box.step for box in wanted}
        for step, (_, _, links) in enumerate(self.steps):
            for source, _ in links:
                if source in matters:
                    matters.add(step)
        grads: dict[int, Array] = {}
        ours: set[int] = set()  # the sums that were made here, and so may be changed in place

        def add(step: int, g: Array) -> None:
            x, total = self.steps[step][0], grads.get(step)
            if type(g) is not Part:
                grads[step] = _like(x, g) if total is None else total + _like(x, g)
            elif step in ours and type(total) is not Box and type(g.values) is not Box:
                g.add_to(total)
            else:
                whole = _spread(g.values, g.index, x.shape)
                grads[step] = whole if total is None else total + whole
                ours.update([step] if x.shape else [])

        # --8<-- [start:backward]
        for box, g in seeds:
            add(box.step, g)
        for step in reversed(range(len(self.steps))):
            y, inputs, links = self.steps[step]
            if links and step in grads:
                g = grads.pop(step)
                for source, rule in links:
                    if source in matters:
                        add(source, rule(g, y, *inputs))
        return [grads.get(box.step) for box in wanted]
        # --8<-- [end:backward]


# --8<-- [start:like]
def _like(x: Array, g: Array) -> Array:
    """`g` with the shape and dtype of `x`. Broadcasting made copies of `x`, and their gradients add up."""
    if extra := g.ndim - x.ndim:
        g = g.sum(axis=tuple(range(extra)))
    if g.shape != x.shape:
        g = g.sum(axis=tuple(axis for axis, size in enumerate(x.shape) if size != g.shape[axis]), keepdims=True)
    return g if g.dtype == x.dtype else g.astype(x.dtype)
    # --8<-- [end:like]


def newest_tape(inputs: Iterable[Any]) -> Tape | None:
    """The tape that records an operation. In `grad(grad(f))` there are two, and the inner one goes first."""
    tape = None
    for each in inputs:
        if isinstance(each, Box):
            if not each.checked().tape.is_recording:
                refuse("Using an array that was kept from another call", "Return it instead of keeping it")
            tape = each.tape if tape is None or each.tape.age > tape.age else tape
    return tape


# --8<-- [start:primitive]
def primitive(function: Callable[..., Array], *rules: Rule, is_view: bool = False) -> Callable[..., Array]:
    """`function` for boxes, given a rule for each of its first inputs. `is_view` if it may share the first's memory."""

    def operation(*inputs: Any) -> Array:
        if (tape := newest_tape(inputs)) is None:
            return function(*inputs)
        values, kept, links = list(inputs), [], []
        for i, each in enumerate(inputs):
            if isinstance(each, Box) and each.tape is tape:
                values[i] = each.value
                links.append((each.step, rules[i]))
            kept.append(tape.keep(each) if values[i] is each else values[i])
        return tape.record(function(*values), kept, links, inputs[0].memory if is_view else None)

    return operation
    # --8<-- [end:primitive]


def _spread(g: Array, index: Any, shape: Any) -> Array:
    """A part of a gradient, among zeros. It has a rule too, for second derivatives."""
    if isinstance(g, Box):
        return primitive(_spread, lambda g, y, _, index, shape: g[index])(g, index, shape)
    return Part(index, g).add_to(np.zeros_like(g, shape=shape))


def _operate(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if function not in OPERATIONS:
        _lacks_rule(f"The function {function.__name__}")
    return follow(OPERATIONS[function], function, args, options, _lacks_rule)


def _lacks_rule(what: str) -> NoReturn:
    refuse(f"{what}, which has no rule,", "Use simpler functions, or write a backward")


class Box(NDArrayOperatorsMixin):
    """The result of one step on a tape. NumPy hands every call that involves it to the two `__array_*` methods."""

    __slots__ = ("memory", "step", "tape", "value", "writes")

    def __init__(self, value: Array, tape: Tape, step: int, memory: Memory) -> None:
        self.value, self.tape, self.step, self.memory, self.writes = value, tape, step, memory, memory.writes

    shape, ndim, size, dtype = (
        property(operator.attrgetter(f"value.{name}")) for name in ("shape", "ndim", "size", "dtype")
    )
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def checked(self) -> Self:
        """This box, unless NumPy would have changed its values through another view of them."""
        if self.writes != self.memory.writes:
            refuse("Using an array after a view of it was changed in place", "Write a = a + b for a += b")
        return self

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if rules := getattr(function, "rules", None):  # a primitive of `minidl.ops` brings its own
            return self.with_rules(function, *rules)(*args)
        return _operate(function, args, kwargs)

    @staticmethod
    def with_rules(function: Callable[..., Any], *rules: Any) -> Callable[..., Any]:
        """As `primitive`, but a rule may be None, and if there are several results each input has a tuple of rules."""

        def operation(*inputs: Any) -> Any:
            tape = newest_tape(inputs)
            assert tape is not None
            boxes = {i: each for i, each in enumerate(inputs) if isinstance(each, Box) and each.tape is tape}
            values = [each.value if i in boxes else each for i, each in enumerate(inputs)]
            kept = [each if i in boxes else tape.keep(each) for i, each in enumerate(values)]

            def record(y: Array, its_rules: Any) -> Box:
                return tape.record(y, kept, [(box.step, its_rules[i]) for i, box in boxes.items() if its_rules[i]])

            if isinstance(rules[0], tuple):
                return tuple(map(record, function(*values), zip(*rules, strict=True), strict=True))
            return record(function(*values), rules)

        return operation

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__" and out is None and getattr(ufunc, method) in OPERATIONS:
            return _operate(getattr(ufunc, method), inputs, options)
        if method != "__call__" or options:
            how = f"({', '.join(f'{name}=' for name in options)})" if method == "__call__" else f".{method}"
            refuse(ufunc.__name__ + how, "Use np.where, astype, or a function such as np.sum")
        y = _operate(ufunc, [np.asarray(each) if isinstance(each, (list, tuple)) else each for each in inputs], {})
        if out is None or (isinstance(out[0], Box) and not out[0].ndim):  # += makes a new scalar in NumPy too
            return y
        (target,) = out  # as in `target += x`. The tape needs the old values, so the box moves on to new ones
        if not isinstance(target, Box) or target.memory.is_borrowed or getattr(y, "tape", None) is not target.tape:
            what = "an input or a weight" if isinstance(target, Box) else "a plain array"
            refuse(f"Changing {what} in place (+=, *=, out=)", "Write a = a + b")
        if y.shape != target.shape:
            raise ValueError(f"A result of shape {y.shape} does not fit into an array of shape {target.shape}.")
        y = y.astype(target.dtype, copy=False)
        target.memory.writes += 1
        target.value, target.step, target.writes = y.value, y.step, target.memory.writes
        return target

    def __getattr__(self, name: str) -> Any:
        if (function := method_in(OPERATIONS, name)) is None:
            refuse(f"An array's .{name}", "Use NumPy's functions on the array itself")
        return lambda *args, **options: _operate(function, (self, *args), options)

    def __getitem__(self, index: Any) -> Box:
        return OPERATIONS[operator.getitem](self, index if isinstance(index, tuple) else (index,))

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Box]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.checked().value)

    def __int__(self) -> int:
        return int(self.checked().value)

    def __repr__(self) -> str:
        return f"Box({self.value!r})"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse("Assignment into an array", "Use np.where, np.stack or np.concatenate")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        newest_tape([self])  # one that was kept from an earlier call is told so
        refuse("np.asarray, np.array or assignment into an array", "Use it as it is, or np.stack or np.where")

    def __float__(self) -> NoReturn:
        refuse("float(), a function of math or assignment into an array", "Use NumPy's functions, such as np.stack")

    def __reduce__(self) -> Any:
        if self.tape.is_recording:
            refuse("The copy or pickle module", "Write x.copy()")
        return np.array, (self.value,)
