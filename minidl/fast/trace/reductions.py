"""Sums, maxima and their relatives over any axes of a symbol."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.composites import axes_of
from minidl.autodiff.following import Unsupported
from minidl.fast.kernels import moves
from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.loops import SUMMED_ROWS
from minidl.fast.passes.memory import FLOAT, offsets
from minidl.fast.trace.symbols import Symbol
from minidl.support.arguments import Shape

LONG_ROW = 4096  # a longer one is summed in pieces, as float32 would lose its last values


def _column_sums(x: Any) -> Any:
    """Groups of rows are summed, and then those sums. Narrow rows first go several abreast, to fill the vectors."""
    if x.shape[1] < LANES and len(x) > SUMMED_ROWS and (abreast := math.gcd(len(x), 4 * LANES)) > 1:
        x = _as_matrix(_column_sums(_as_matrix(x, len(x) // abreast)), abreast)
    width = x.shape[1]
    while len(x) > 1:
        sums = x.tape.new((-(-len(x) // SUMMED_ROWS), -(-x.shape[1] // LANES) * LANES))
        x.tape.reduce("column_sum", sums, x)
        x = sums
    return x[0, :width]


def _along_rows(x: Any, name: str) -> Any:
    rows, width = x.shape
    if width > LONG_ROW:
        whole = width - width % LONG_ROW
        pieces = _as_matrix(_along_rows(_as_matrix(x[:, :whole], rows * whole // LONG_ROW), name), rows)
        return _along_rows(np.concatenate([pieces, x[:, whole:]], axis=1), name)
    x.tape.reduce(name, result := x.tape.new((rows,)), x)
    return result


def _as_matrix(x: Symbol, rows: int) -> Symbol:
    return Symbol(x.tape, x.plain().place, (rows, x.size // rows))


def _offsets_along(x: Symbol, axes: Any) -> np.ndarray:
    return offsets(tuple(x.shape[axis] for axis in axes), tuple(x.strides[axis] for axis in axes))


def _by_kernel(x: Any, axes: Shape, is_max: bool) -> Symbol:
    """The sums or the maxima, in C order."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count, result = _count(x, axes), x.tape.new([x.shape[axis] for axis in kept])
    if is_max and not count:
        raise ValueError("An empty array has no maximum or minimum.")
    if count == 1 or not x.size:
        result[...] = _as_matrix(x, x.size).reshape(result.shape) if x.size else 0
    elif (channels := math.prod(x.shape[axes[-1] + 1 :])) == 1:
        return _along_rows(_as_matrix(x.transpose(*kept, *axes), result.size), "row_maximum" if is_max else "row_sum")
    elif not is_max and axes == tuple(range(len(axes))):
        return _column_sums(_as_matrix(x, count))
    else:
        x, before = x.plain(), [axis for axis in kept if axis < axes[-1]]
        starts, taps = _offsets_along(x, before), _offsets_along(x, axes)
        x.tape.call(
            moves.pool, x.size // 4,
            out=result, x=x, starts=starts, windows=len(starts), taps=taps, size=count, channels=channels,
            is_max=is_max,
        )  # fmt: skip
    return result


def _flattened(x: Any, axes: Shape) -> Any:
    """With these axes as one, which comes last."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return x.transpose(*kept, *axes).reshape(*[x.shape[axis] for axis in kept], _count(x, axes))


def _by_halves(ufunc: np.ufunc, x: Any, axes: Shape) -> Symbol:
    x = _flattened(x, axes)
    while (count := x.shape[-1]) != 1:
        if count % 2 or not count:
            x = np.concatenate([x, np.full_like(x, ufunc.identity, shape=(*x.shape[:-1], 1))], axis=-1)
        else:
            x = ufunc(x[..., : count // 2], x[..., count // 2 :])
    return x.copy()


def _reduction(reduce: Callable[[Any, Shape], Symbol], dtype_for: Callable[[Any], Any]) -> Callable[..., Any]:
    """The rule of a function that `reduce` works out in float32, and whose result has `dtype_for(x.dtype)`."""

    def rule(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        if dtype is not None and np.dtype(dtype) != FLOAT:
            raise Unsupported(f"dtype={np.dtype(dtype)}")
        axes = tuple(sorted(axes_of(x, axis)))
        shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes)
        values = reduce(x.as_dtype(FLOAT), axes).plain()
        result = Symbol(x.tape, values.place, shape, None, np.dtype(dtype or dtype_for(x.dtype)))
        result.is_scalar = not shape
        return result

    return rule


def _count(x: Any, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _first_largest(x: Any, axes: Shape) -> Any:
    rows = _flattened(x, axes)
    wins = (rows == rows.max(axis=-1, keepdims=True)) | np.isnan(rows)
    return np.where(wins, np.arange(rows.shape[-1]), np.inf).min(axis=-1)


def _running(ufunc: np.ufunc, x: Any, axis: int | None = None) -> Any:
    """After each round, a value has taken in twice as many of those before it."""
    result = (x.ravel() if axis is None else x).astype(x.dtype if ufunc.identity is None else _widened(x.dtype))
    along, reach = np.moveaxis(result, axis or 0, 0), 1
    while reach < len(along):
        ufunc(along[reach:], along[:-reach], out=along[reach:])
        reach *= 2
    return result


def _widened(dtype: np.dtype) -> Any:
    return FLOAT if dtype == FLOAT else int


def _of_ufunc(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's `reduce` goes along the first axis, unless it is told otherwise."""
    return lambda x, axis=0, *, keepdims=False: rule(x, axis, keepdims=keepdims)


_sum, _max = (functools.partial(_by_kernel, is_max=is_max) for is_max in (False, True))
_FOLDS = {
    np.add: _reduction(_sum, _widened),
    np.multiply: _reduction(functools.partial(_by_halves, np.multiply), _widened),
    np.maximum: _reduction(_max, np.dtype),
    np.minimum: _reduction(lambda x, axes: -_max(-x, axes), np.dtype),
}
RULES: dict[Any, Any] = {
    np.sum: _FOLDS[np.add],
    np.prod: _FOLDS[np.multiply],
    **dict.fromkeys([np.max, np.amax], _FOLDS[np.maximum]),
    **dict.fromkeys([np.min, np.amin], _FOLDS[np.minimum]),
    np.mean: _reduction(lambda x, axes: _sum(x, axes) / _count(x, axes), lambda _: FLOAT),
    np.any: _reduction(lambda x, axes: _sum(abs(x), axes) != 0, lambda _: bool),
    np.all: _reduction(lambda x, axes: _sum(x == 0, axes) == 0, lambda _: bool),
    np.count_nonzero: _reduction(lambda x, axes: _sum(x != 0, axes), lambda _: int),
    np.argmax: _reduction(_first_largest, lambda _: int),
    np.argmin: _reduction(lambda x, axes: _first_largest(-x, axes), lambda _: int),
    np.cumsum: functools.partial(_running, np.add),
    np.cumprod: functools.partial(_running, np.multiply),
    np.logaddexp.reduce: _of_ufunc(_reduction(functools.partial(_by_halves, np.logaddexp), lambda _: FLOAT)),
    **{ufunc.reduce: _of_ufunc(rule) for ufunc, rule in _FOLDS.items()},
    **{ufunc.accumulate: lambda x, axis=0, *, ufunc=ufunc: _running(ufunc, x, axis) for ufunc in _FOLDS},
}
