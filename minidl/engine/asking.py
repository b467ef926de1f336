"""Checking a recording by asking the user's code again.

While the code is recorded, its arrays are spies, which pass each operation on to a symbol and list it with its
constants. To ask again is to run it on the same spies, which now only compare each operation with the list. So it
does not matter how the code came by a number. One that turns out to change becomes an input of the next recording.
"""

import math
import operator
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.fast import PerStep, Symbol, Tape, TraceError
from minidl.layers.calls import real_steps_in
from minidl.layers.scopes import Scope, current
from minidl.support import trees

#: Takes arrays in any nest of lists and dicts, and a function that draws random numbers.
type Code = Callable[[Any, Callable[..., Any]], Any]
_listener: ContextVar[_Listener] = ContextVar("listener")
_TAKES_ANY_NUMBER = np.where, np.clip, "clip"  # as every ufunc does


def _passed_on(name: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: _heard(name, function, args, options)


def _heard(name: Any, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if (listener := _listener.get(None)) is None:
        raise TraceError("an array that was kept from another call")
    return listener.operation(name, function, args, options)


def may_end(*arrays: Any) -> None:
    """Say that all that follows depends on these alone, and on no user's code."""
    _heard("end", lambda *_: None, arrays, {})
    if type(listener := _listener.get()) is _Asking and listener.answer == "same" and not listener.is_astray:
        raise _AllTheSame


class _AllTheSame(Exception):
    pass


class Spy(NDArrayOperatorsMixin):
    """Stands for a symbol, and tells the listener all that is done to it."""

    __slots__ = "dtype", "inner", "ndim", "shape", "size"

    def __init__(self, inner: Any) -> None:
        self.inner, is_array = inner, isinstance(inner, Symbol)
        self.shape: tuple[int, ...] = inner.shape if is_array else ()
        self.dtype: np.dtype = inner.dtype if is_array else np.dtype(float)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for each in inputs:
            if type(each) is not Spy and hasattr(each, "__array_ufunc__") and not isinstance(each, np.ndarray):
                return NotImplemented  # a box comes back with what it holds
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return _heard(function, function, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        is_ours_alone = all(issubclass(kind, Spy | np.ndarray) for kind in types)
        return _heard(function, function, args, options) if is_ours_alone else NotImplemented

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"An array has no attribute {name!r}.")
        if not callable(getattr(np.ndarray, name)):
            return _heard(name, operator.attrgetter(name), (self,), {})
        return lambda *args, **options: _heard(
            name, lambda x, *a, **o: getattr(x, name)(*a, **o), (self, *args), options
        )

    def __len__(self) -> int:
        return len(np.empty(self.shape, []))  # which takes no memory

    def __iter__(self) -> Iterator[Spy]:
        return (self[i] for i in range(len(self)))

    def __deepcopy__(self, memo: Any = None) -> Spy:
        return self.copy()

    __copy__ = __deepcopy__
    __getitem__, __setitem__ = _passed_on("get", operator.getitem), _passed_on("set", operator.setitem)
    # The symbol refuses these, and says why.
    __bool__, __float__, __int__ = _passed_on("bool", bool), _passed_on("float", float), _passed_on("int", int)
    __index__, __contains__ = _passed_on("int", operator.index), _passed_on("in", operator.contains)
    __array__, __format__ = _passed_on("array", np.asarray), _passed_on("format", format)


class Listing:
    """What some code did when it was recorded.

    Args:
        varying: The places, as (operation, argument), of numbers that have been seen to change. It is added to.
        sealed: The ids of layers that are watched by other means. Each of their passes counts as one operation.
    """

    def __init__(self, code: Code, varying: set[tuple[int, int]], sealed: Container[int], learners: Container[Any]):
        self.code, self.varying, self.sealed, self.learners = code, varying, sealed, learners
        #: Each operation's name, arguments, options and result.
        self.entries: list[tuple[Any, Any, Any, Any]] = []
        #: Whether the code reads an optimizer's count, and so must be asked before every step.
        self.reads_steps = False

    def record(self, tape: Tape, arrays: Any, uniform: Any) -> Any:
        """Run the code on these symbols, in the current scope, and give its results."""
        noting = _Noting(self, tape, current.get(), uniform)
        self.arrays = noting.wrapped(arrays)
        results = noting.unwrapped(noting.listen())
        for spy in noting.spies.values():
            spy.inner = None
        return results

    def ask(self) -> str:
        """Whether the code now does the `"same"`, has `"moved"` only numbers that the tape reads, or `"differs"`."""
        asking = _Asking(self)
        try:
            asking.listen()
        except _AllTheSame:
            return "same"
        except Exception:  # a new recording will meet the same error, if it is one
            asking.is_astray = True
        if asking.is_astray or asking.count != len(self.entries):
            self.varying.clear()
            return "differs"
        return asking.answer


class _Listener(Scope):
    """While it listens, reading a parameter, drawing numbers and running a sealed layer are operations too."""

    has_begun = has_values = False

    def __init__(self, listing: Listing, inner: Any = Scope(), uniform: Any = None) -> None:  # noqa: B008
        self.listing, self.inner, self.uniform = listing, inner, uniform

    def operation(self, name: Any, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def listen(self) -> Any:
        with current.set(self), _listener.set(self):
            results = self.listing.code(self.listing.arrays, _passed_on("uniform", self.uniform))
            self.operation("results", lambda _: None, (results,), {})
        return results

    def value(self, parameter: Any) -> Any:
        self.has_begun |= self.learns(parameter)
        return self.operation("value", lambda each, _: self.inner.value(each), (parameter, id(parameter.stored)), {})

    def grad(self, parameter: Any) -> Any:
        return self.operation("grad", self.inner.grad, (parameter,), {})

    def assign(self, parameter: Any, value: Any) -> None:
        self.operation("assign", self.inner.assign, (parameter, value), {})

    def assign_grad(self, parameter: Any, grad: Any) -> None:
        self.operation("assign_grad", self.inner.assign_grad, (parameter, grad), {})

    def learns(self, parameter: Any) -> bool:
        return parameter in self.listing.learners

    def note_step_read(self) -> None:
        self.listing.reads_steps = True

    def run(self, layer: Any, layer_pass: Callable[..., Any], x: Any, ctx: Any) -> Any:
        if id(layer) not in self.listing.sealed:
            return layer_pass(layer, x, ctx)

        shared = ctx._shared
        carried = shared.carried.after if shared.carried else []
        earlier = len(carried)

        def run_whole(*_: Any) -> tuple[Any, ...]:
            y = layer_pass(layer, x, ctx)
            others = [ctx.real_steps_of(each) for each in trees.leaves(y)[1:]]
            return y, ctx.real_steps, others, self.has_begun, [*shared.refused], carried[earlier:]

        given = layer, x, real_steps_in(x, ctx), ctx.training, ctx.frozen, ctx.needs_input_grad
        found = self.operation(layer_pass, run_whole, given, {})
        y, ctx.real_steps, others, self.has_begun, shared.refused, carried[earlier:] = found
        for array, real_steps in zip(trees.leaves(y)[1:], others, strict=True):
            ctx.note_real_steps(array, real_steps)
        return y


class _Noting(_Listener):
    def __init__(self, listing: Listing, tape: Tape, inner: Scope, uniform: Any) -> None:
        super().__init__(listing, inner, uniform)
        self.tape, self.depth = tape, 0
        self.spies: dict[int, Spy] = {}

    def operation(self, name: Any, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self.depth:  # within a sealed layer
            return self.wrapped(function(*self.unwrapped(args), **self.unwrapped(options)))
        entries, noted, given = self.listing.entries, [*_mapped(_copied, args)], [*self.unwrapped(args)]
        for place, value in enumerate(args):
            if (len(entries), place) in self.listing.varying:
                noted[place] = _Input(value)
                given[place] = noted[place].on(self.tape)
        self.depth += 1
        try:
            result = self.wrapped(function(*given, **self.unwrapped(options)))
        finally:
            self.depth -= 1
        entries.append((name, noted, _mapped(_copied, options), _mapped(lambda each: each, result)))
        return result

    def record_loop(self, step: Callable[..., Any], state: list[Any], sequences: Any, reverse: bool) -> Any:
        if not self.depth:  # a user's code is listed step by step, since it need not do the same at each
            return None

        def on_symbols(*given: Any) -> Any:
            return self.unwrapped(step(*self.wrapped(given)))

        return self.wrapped(self.inner.record_loop(on_symbols, *self.unwrapped((state, sequences)), reverse))

    def wrapped(self, value: Any) -> Any:
        return _mapped(self._spy_on, value)

    def _spy_on(self, value: Any) -> Any:
        return self.spies.setdefault(id(value), Spy(value)) if isinstance(value, Symbol | PerStep) else value

    def unwrapped(self, value: Any) -> Any:
        return _mapped(lambda each: each.inner if type(each) is Spy else each, value)


class _Asking(_Listener):
    count, answer, is_astray = 0, "same", False

    def operation(self, name: Any, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        noted_name, noted, noted_options, result = self.listing.entries[self.count]
        if (
            name != noted_name
            or len(args) != len(noted)
            or ((options or noted_options) and not _same(options, noted_options))
        ):
            self._give_up()
        for place, value in enumerate(args):
            if value is not noted[place] and not _same(value, noted[place]):
                self._follow(value, place)
        self.count += 1
        return result if type(result) is Spy else _mapped(lambda each: each, result)

    def _follow(self, value: Any, place: int) -> None:
        """A constant is not what it was."""
        name, noted, _, result = self.listing.entries[self.count]
        then = noted[place].values if type(noted[place]) is _Input else noted[place]
        takes_inputs = type(result) is Spy and (isinstance(name, np.ufunc) or name in _TAKES_ANY_NUMBER)
        if not (
            takes_inputs and result.dtype.kind in "fb" and _Input.kind_of(value) == _Input.kind_of(then) is not None
        ):
            self._give_up()
        if type(noted[place]) is not _Input:
            self.listing.varying.add((self.count, place))
            self.answer = "differs"
        elif noted[place].take(value) and self.answer == "same":
            self.answer = "moved"

    def _give_up(self) -> None:
        self.is_astray = True  # in case the code catches the error
        raise TraceError("other operations than before")


class _Input:
    """A number or an array that the tape reads afresh each time."""

    def __init__(self, value: Any) -> None:
        self.values, self.cell = np.array(value), np.array(value, np.float32, order="C")

    @staticmethod
    def kind_of(value: Any) -> tuple[Any, bool] | None:
        """Its shape and whether it holds booleans, if it is numbers at all."""
        array = np.asarray(value) if isinstance(value, int | float | np.ndarray | np.generic) else None
        return None if array is None or array.dtype.kind not in "biuf" else (array.shape, array.dtype == bool)

    def on(self, tape: Tape) -> Any:
        symbol = tape.existing(self.cell)
        return symbol != 0 if self.values.dtype == bool else symbol

    def take(self, value: Any) -> bool:
        """Give the tape this value, and say whether it is a new one."""
        before = self.cell.tobytes()
        self.cell[...] = value
        return self.cell.tobytes() != before


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of all that is in a nest of lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, item) for item in value])
    return {key: _mapped(function, item) for key, item in value.items()} if type(value) is dict else function(value)


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then) or type(now) is Spy:
        return now is then
    if isinstance(now, np.ndarray | np.generic):
        return (now.shape, now.dtype) == (then.shape, then.dtype) and now.tobytes() == then.tobytes()
    if isinstance(now, dict):
        return now.keys() == then.keys() and all(_same(item, then[key]) for key, item in now.items())
    if isinstance(now, list | tuple):
        return len(now) == len(then) and all(map(_same, now, then, strict=True))
    return bool(now == then or (now != now and then != then))
