"""Stand-ins for arrays and their sizes. Ordinary NumPy code runs on them, and what it does is added to a graph."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.autodiff.boxes import Box
from minidl.autodiff.following import follow, method_in, name_of
from minidl.layers.scopes import current
from minidl.ops.forms import Primitive

#: The axis of the rows, among the names of the free axes.
BATCH = "batch"
#: These compare sizes only to check their callers' arguments, or to file things under them. No result depends on it.
_BOOKKEEPERS = {
    f"minidl.{name}"
    for name in ("layers.calls", "layers.deriving", "support.trees", "autodiff.composites", "ops.tables")
}


def _refusal(what: str) -> Callable[..., Any]:
    return lambda self, *_, **__: self.graph.lacks(what)


@dataclass(eq=False, repr=False)
class Value(NDArrayOperatorsMixin):
    """An array that will exist when the file runs. Its shape has a `Size` for each axis that is free until then."""

    graph: Any
    name: str
    dtype: np.dtype
    shape: tuple[Any, ...]
    #: An array and its views share one list of the changes made in place. Each has seen only its own and earlier ones.
    changes: list[str] = field(default_factory=list)
    changes_seen: int = 0

    __bool__ = _refusal("bool(), as in `if`, on an array's values")
    __float__ = __int__ = __index__ = __round__ = _refusal(
        "int() or float() of an array, or indexing a plain array with it,"
    )
    __array__ = _refusal("np.asarray, or assigning into a plain array,")

    __setitem__ = _refusal("assignment into an array, for which np.where or np.concatenate may serve,")

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(np.transpose)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        if isinstance(self.shape[0], Size) and BATCH in self.shape[0].axes:
            self.graph.refuse("a loop over the rows would fix the batch size")
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Value:
        return self._follow(operator.getitem, (self, index), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if any(isinstance(each, Box) for each in (*inputs, *(out or ()))):
            return NotImplemented  # it comes back with what it holds
        if method != "__call__":
            return self._follow(getattr(ufunc, method), inputs, options | ({"out": out} if out else {}))
        result = self._follow(ufunc, inputs, options)
        if out is None or np.ndim(out[0]) == 0:  # a scalar never changes in place
            return result
        if not isinstance(out[0], Value):
            self.graph.refuse("changing a plain array in place has no ONNX form. Write a = a + b for a += b")
        (changed,) = out
        changed.name = self.graph.value(np.broadcast_to(result, changed.shape), changed.dtype).name
        changed.changes.append(changed.name)
        changed.changes_seen = len(changed.changes)
        return changed

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if Box in types:
            return NotImplemented
        return self._follow(function.__name__ if isinstance(function, Primitive) else function, args, options)

    def __getattr__(self, name: str) -> Any:
        if (function := method_in(self.graph.rules, name)) is None:
            self.graph.lacks(f"an array's .{name}")
        return lambda *args, **options: self._follow(function, (self, *args), options)

    def _follow(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        if function not in self.graph.rules:
            self.graph.lacks(f"ops.{function}" if isinstance(function, str) else name_of(function))
        return follow(self.graph.rules[function], function, args, options, self.graph.lacks)

    def viewing(self, other: Value) -> Value:
        """This value, marked as a view of the other."""
        self.changes, self.changes_seen = other.changes, other.changes_seen
        return self

    def current_name(self) -> str:
        if self.changes_seen < len(self.changes):
            self.graph.refuse("it reads an array after changing a view of it in place. Write a = a + b for a += b")
        return self.name

    def __copy__(self, memo: Any = None) -> Value:
        return Value(self.graph, self.current_name(), self.dtype, self.shape)

    __deepcopy__ = __copy__


@dataclass(eq=False, repr=False)
class Size(Value):
    """A number that depends only on the lengths of the input's free `axes`, such as `x.shape[1]` or half of it.

    Arithmetic keeps it free. Code that needs a plain number gets the `example`, and the graph hears of that.
    """

    example: Any = 0
    axes: frozenset[str] = frozenset()
    #: What it is the product of, if it is one. A reshape cancels these to find what -1 stands for.
    factors: tuple[Any, ...] = ()

    # So that `isinstance(x.shape[1], int)` holds, as it does of an array.
    __class__ = property(lambda self: type(self.example))

    def plain(self) -> Any:
        if not current.get().recalls_shapes:  # as when a layer that `forward` has made is built
            self.graph.fix(self.axes - {BATCH})
        return self.example

    def __bool__(self) -> bool:
        if _asker() in _BOOKKEEPERS:
            return bool(self.example)
        if BATCH in self.axes and not _asker().startswith("numpy."):  # which checks the shapes that it is given
            self.graph.refuse("what it does depends on the batch size, which must stay free")
        return bool(self.plain())

    def __hash__(self) -> int:
        return hash(self.name if _asker() in _BOOKKEEPERS else self.plain())

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, Value | np.ndarray | numbers.Number):
            return NotImplemented
        other = self.graph.size(other)
        if _asker() == "minidl.layers.calls":  # it tells sequences apart by their lengths, which may agree by chance
            return isinstance(other, Size) and self.example == other.example and bool(self.axes & other.axes)
        return True if isinstance(other, Size) and other.name == self.name else np.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        is_equal = self == other
        return ~is_equal if isinstance(is_equal, Value) else not is_equal

    def __index__(self) -> int:
        return operator.index(self.plain())

    def __int__(self) -> int:
        return int(self.plain())

    def __float__(self) -> float:
        return float(self.plain())

    def __round__(self, digits: Any = None) -> Any:
        return round(self.plain(), digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.plain(), dtype)

    def __repr__(self) -> str:
        return self.name if _asker() in _BOOKKEEPERS else repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)


def _asker() -> str:
    """The module whose code called the method that calls this."""
    return str(sys._getframe(2).f_globals.get("__name__"))


def example_of(size: Any) -> Any:
    """A size as it is for the input that is being traced."""
    return size.example if isinstance(size, Size) else size


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes are known to be equal for any input."""
    return getattr(a, "name", a) == getattr(b, "name", b)


def factors_of(*sizes: Any) -> tuple[Any, ...]:
    """The numbers and the simplest free sizes whose product is that of these."""
    return tuple(factor for size in sizes for factor in getattr(size, "factors", ()) or (size,))
