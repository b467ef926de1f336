"""Indexing symbols. Slices are views. Constant arrays of indices become tables of offsets."""

import math
import operator
from typing import Any

import numpy as np

from minidl.autodiff.following import Unsupported
from minidl.fast.kernels import moves
from minidl.fast.passes.memory import FLOAT, offsets
from minidl.fast.trace.symbols import PerStep, Symbol, TraceError, held_as
from minidl.fast.trace.ufuncs import choose

_BASIC = int, np.integer, slice, type(None), type(...)


def converted(x: Any, dtype: np.dtype) -> Symbol:
    """A symbol with these values as `dtype`. It may share their memory."""
    if dtype.kind == "b" and x.dtype.kind != "b":
        x = x != 0
    elif dtype.kind == "i" and x.dtype.kind == "f":
        x = np.trunc(x)
    return x.as_dtype(dtype)


def _entries(index: Any) -> tuple[tuple[Any, ...], bool]:
    """The index as a tuple, and whether it takes a view."""
    entries = index if isinstance(index, tuple) else (index,)
    if any(isinstance(each, Symbol | PerStep) for each in entries):
        raise TraceError("indexing by an array's values")
    return entries, all(isinstance(each, _BASIC) and not isinstance(each, bool) for each in entries)


def _view(x: Symbol, entries: tuple[Any, ...]) -> Symbol:
    return x.viewed(operator.itemgetter(entries if ... in entries else (*entries, ...)))


def _positions(x: Symbol, entries: tuple[Any, ...]) -> np.ndarray:
    """The offset of each value that the index picks."""
    grid = np.indices(x.shape, np.int32, sparse=True)
    parts = [np.broadcast_to(each * stride, x.shape)[entries] for each, stride in zip(grid, x.strides, strict=True)]
    return np.asarray(sum(parts, np.broadcast_to(np.int32(0), x.shape)[entries]))


def _runs(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Where each run of neighbours starts, among the positions and in a plain array, and the runs' length."""
    flat = positions.ravel().astype(np.int32)
    length = math.gcd(flat.size, int(np.gcd.reduce(np.flatnonzero(np.diff(flat) != 1) + 1))) or 1
    return flat[::length].copy(), offsets((flat.size // length,), (length,)), length


def gathered(x: Symbol, positions: np.ndarray) -> Symbol:
    """A new symbol with the values at these offsets from the start of `x`."""
    result, (starts, in_order, length) = x.tape.new(positions.shape, x.dtype), _runs(positions)
    x.tape.call(
        moves.copy, result.size // 4 + 4 * len(starts),
        out=result, out_starts=in_order, x=x, x_starts=starts, x_unit=1, runs=len(starts), length=length, adds=False,
    )  # fmt: skip
    result.is_scalar = not result.shape
    result.place.buffer.family_writes = [0]  # NumPy may put the indexed axes first in memory
    return result


def _scatter(x: Symbol, entries: tuple[Any, ...], values: Symbol, adds: bool) -> None:
    positions = _positions(x, entries)
    starts, in_order, length = _runs(positions)
    spread = x.tape.new(positions.shape, values.dtype)
    spread[...] = values
    x.tape.call(
        moves.copy, 0,  # too few cycles to be shared among threads, as positions may repeat
        out=x, out_starts=starts, x=spread, x_starts=in_order, x_unit=1, runs=len(starts), length=length, adds=adds,
    )  # fmt: skip


def _get(x: Symbol, index: Any) -> Symbol:
    entries, is_basic = _entries(index)
    if not is_basic:
        return gathered(x, _positions(x, entries))
    result = _view(x, entries)
    if not result.shape and ... not in entries:
        result = result.copy()
        result.is_scalar = True
    return result


def _set(x: Symbol, index: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError("A scalar does not support item assignment.")
    values = converted(x.tape.symbol(value), held_as(x.dtype))
    if isinstance(index, Symbol) and index.dtype == bool and index.shape == x.shape and not values.shape:
        index, values = ..., choose(index, values, x)
    entries, is_basic = ((), True) if index is ... else _entries(index)
    if not is_basic:
        return _scatter(x, entries, values, adds=False)
    target = _view(x, entries) if entries else x
    while values.ndim > target.ndim and len(values) == 1:
        values = values[0, ...]
    x.tape.operate("copy", target, [values])


def _add_at(x: Any, index: Any, values: Any) -> None:
    if not isinstance(x, Symbol) or x.dtype != FLOAT:
        raise Unsupported("a plain array, or one that is not of floats")
    _scatter(x, _entries(index)[0], x.tape.symbol(values), adds=True)


RULES: dict[Any, Any] = {operator.getitem: _get, operator.setitem: _set, np.add.at: _add_at}
