"""Stand-ins for arrays. Ordinary NumPy code runs on them, and what it does is written onto a tape.

Each operation gives what NumPy would, or raises `TraceError`. All values are held as float32, so NumPy's float64
results have that precision, whole numbers are exact up to 2**24, and a zero may have the other sign.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.autodiff.following import follow, method_in, name_of
from minidl.fast.kernels import moves
from minidl.fast.passes.memory import FLOAT, Place, layout, offsets
from minidl.ops.forms import Primitive
from minidl.support.arguments import Shape


class TraceError(Exception):
    """The code did something that cannot be recorded. The message names it, as in "np.sort"."""


class Recorder(Protocol):
    """What symbols and their rules ask of a `Tape`."""

    #: What runs in place of each function of NumPy, or method of an array, that meets a symbol.
    rules: dict[Any, Callable[..., Any]]

    def new(self, shape: Shape, dtype: np.dtype = FLOAT) -> Symbol: ...
    def symbol(self, value: Any) -> Symbol: ...
    def call(self, kernel: Any, cycles: int, out: Symbol, **arguments: Any) -> None: ...
    def operate(self, name: str, out: Symbol, inputs: Sequence[Symbol]) -> None: ...
    def reduce(self, name: str, out: Symbol, x: Symbol) -> None: ...
    def picks_rows(self, numbers: Symbol, source: Symbol, length: int) -> None: ...


def held_as(dtype: Any) -> np.dtype:
    """The dtype of the symbol that stands for an array of this one."""
    dtype = np.dtype(dtype)
    if dtype.kind != "f" and dtype not in (np.bool, np.int32, np.int64):
        raise TraceError(f"an array of {dtype}")
    return FLOAT if dtype.kind == "f" else dtype


def _refuse(what: str) -> NoReturn:
    raise TraceError(what)


def _refusal(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: _refuse(what)


class _Unknown(NDArrayOperatorsMixin):
    """Values that are not known yet."""

    __slots__ = ()
    __bool__ = _refusal("bool(), as in `if`, on an array's values")
    __float__ = __complex__ = _refusal("float(), or a function of math, on an array's values")
    __int__ = __index__ = __round__ = __trunc__ = _refusal("int() on an array's values")
    __array__ = _refusal("np.asarray, or indexing or assigning into a plain array")
    __contains__ = _refusal("`in` on an array's values")
    __reduce__ = _refusal("pickling an array")

    def __format__(self, spec: str) -> str:
        return _refuse("formatting an array's values") if spec else repr(self)


class PerStep(_Unknown):
    """A scalar that changes from step to step, such as the rate. It is worked out ahead, in float64."""

    def __init__(self, evaluate: Callable[[Any], np.ndarray]) -> None:
        self.evaluate = evaluate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if any(isinstance(each, Symbol) for each in (*inputs, *(out or ()))):
            return NotImplemented
        if method != "__call__" or options or any(np.ndim(x) for x in inputs if not isinstance(x, PerStep)):
            raise TraceError(f"np.{ufunc.__name__} of the rate or the step and a plain array")
        return PerStep(lambda steps: ufunc(*[x.evaluate(steps) if isinstance(x, PerStep) else x for x in inputs]))


class Symbol(_Unknown):
    """An array that will exist when the tape is replayed. Strides count values, not bytes."""

    __slots__ = "dtype", "is_plain", "is_scalar", "ndim", "place", "shape", "size", "strides", "tape", "writable"

    def __init__(
        self, tape: Recorder, place: Place, shape: Shape, strides: Shape | None = None, dtype: np.dtype = FLOAT,
        writable: bool = True,
    ) -> None:  # fmt: skip
        self.tape, self.shape, self.ndim, self.dtype, self.writable = tape, shape, len(shape), dtype, writable
        self.size, self.strides, axes = layout(shape, strides)
        self.place = place if place.axes == axes else Place(place.buffer, place.offset, axes)
        self.is_plain = axes == ((self.size, 1),)
        #: Whether NumPy would have a scalar here, which has no views and never changes.
        self.is_scalar = False

    def __repr__(self) -> str:
        return f"Symbol(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        return len(np.empty(self.shape, []))  # which takes no memory

    def __iter__(self) -> Iterator[Symbol]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Symbol:
        return self.tape.rules[operator.getitem](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tape.rules[operator.setitem](self, index, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for each in inputs:
            if not isinstance(each, _ARRAYS) and hasattr(each, "__array_ufunc__") and not isinstance(each, PerStep):
                return NotImplemented  # such as a box of autodiff, which comes back with what it holds
        if method != "__call__":
            return self._follow(getattr(ufunc, method), inputs, options)
        return _with_order_of(inputs, self.tape.rules[np.ufunc](self.tape, ufunc, inputs, **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, _ARRAYS) for kind in types):
            return NotImplemented
        if isinstance(function, Primitive):
            return self.tape.rules[Primitive](self.tape, function.__name__, args)
        return self._follow(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return self.viewed(operator.attrgetter(name))
        if (function := method_in(self.tape.rules, name)) is None:
            raise TraceError(f"an array's .{name}")
        return lambda *args, **options: self._follow(function, (self, *args), options)

    def _follow(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        if function not in self.tape.rules:
            raise TraceError(name_of(function))
        return _with_order_of(args, follow(self.tape.rules[function], function, args, options, _refuse))

    def as_dtype(self, dtype: np.dtype) -> Symbol:
        """The same memory, taken for another dtype."""
        if dtype == self.dtype:
            return self
        return Symbol(self.tape, self.place, self.shape, self.strides, dtype, self.writable)

    def viewed(self, function: Callable[[np.ndarray], Any]) -> Any:
        """The view, or list of views, that `function` would take of an array; or None where it would copy.

        NumPy works it out on an array with a byte for each value, which is never written to.
        """
        source = self.copy() if self.is_scalar else self
        buffer, offset, _ = source.place
        memory = np.empty(max(buffer.size, offset) + 1, np.uint8)
        array = np.ndarray(self.shape, np.uint8, memory, offset, source.strides)
        array.flags.writeable, origin = source.writable, memory.ctypes.data

        def as_symbol(view: np.ndarray) -> Symbol | None:
            start, is_read_only = view.__array_interface__["data"]
            if view.size and not 0 <= start - origin < len(memory):
                return None
            place = Place(buffer, start - origin if view.size else 0)
            return Symbol(self.tape, place, view.shape, view.strides, self.dtype, not is_read_only)

        views = function(array)
        return [*map(as_symbol, views)] if isinstance(views, (list, tuple)) else as_symbol(views)

    def place_as(self, shape: Shape) -> Place:
        """Where an operation finds these values, broadcast to this shape."""
        source = self.plain() if not self.is_plain and self._transposes() else self
        if shape == self.shape:
            return source.place
        return Place(source.place.buffer, source.place.offset, _broadcast(self.shape, source.strides, shape))

    def _transposes(self) -> bool:
        """Whether these are transposed matrices, for which there is a quicker kernel than reading value by value."""
        axes = self.place.axes
        return len(axes) > 1 and axes[-2][1] == 1 and axes[-1][1] != 0 and min(axes[-2][0], axes[-1][0]) > 2

    def plain(self) -> Symbol:
        """These values in C order: this symbol itself, or a copy."""
        return self if self.is_plain else self.copy()

    def copy(self, order: str = "C") -> Symbol:
        if order != "C":
            return np.copy(self, order)  # type: ignore[call-overload]
        result = self.tape.new(self.shape, self.dtype)
        result.is_scalar = self.is_scalar
        if self._transposes():
            *stack, (columns, _), (rows, pitch) = self.place.axes
            starts = offsets(*zip(*stack or [(1, 0)], strict=True))
            self.tape.call(
                moves.transpose, self.size // 2,
                out=result, x=self, starts=starts, matrices=len(starts), rows=rows, columns=columns, pitch=pitch,
            )  # fmt: skip
        else:
            self.tape.operate("copy", result, [self])
        return result

    def __copy__(self, memo: Any = None) -> Symbol:
        return self.copy("K")

    __deepcopy__ = __copy__


_ARRAYS = Symbol, np.ndarray


@functools.lru_cache(1024)
def _broadcast(shape: Shape, strides: Shape, wanted: Shape) -> Any:
    if np.broadcast_shapes(shape, wanted) != wanted:
        raise ValueError(f"An array of shape {shape} does not fit one of shape {wanted}.")
    moving = [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    return layout(wanted, (*[0] * (len(wanted) - len(shape)), *moving))[2]


def _with_order_of(args: Any, result: Any) -> Any:
    """NumPy orders a new array's axes in memory as its inputs' are. A symbol is in C order, so note any doubt."""
    if isinstance(result, Symbol) and result.ndim > 1 and any(map(_may_be_permuted, args)):
        buffer = result.place.buffer
        if not (buffer.family_writes or (isinstance(args[0], Symbol) and args[0].place.buffer is buffer)):
            buffer.family_writes = [0]
    return result


def _may_be_permuted(x: Any) -> bool:
    if isinstance(x, Symbol) and (x.is_plain or x.place.buffer.family_writes):
        return x.ndim > 1 and bool(x.place.buffer.family_writes)
    if not isinstance(x, _ARRAYS):
        return isinstance(x, (list, tuple)) and any(map(_may_be_permuted, x))
    strides = [abs(stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    return any(map(operator.le, strides, strides[1:], strict=False))


def tape_of(*values: Any) -> Recorder:
    """The tape of the first symbol among these."""
    return next(each.tape for each in values if isinstance(each, Symbol))
