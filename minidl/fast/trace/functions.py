"""NumPy's functions that make, move and join arrays, on symbols."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from minidl.autodiff.composites import padding, picking
from minidl.autodiff.following import Unsupported
from minidl.fast.passes.memory import FLOAT
from minidl.fast.trace.indexing import converted, gathered
from minidl.fast.trace.symbols import Symbol, TraceError, held_as, tape_of
from minidl.fast.trace.ufuncs import choose, kind_of


def _with_constants(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule that must know all its arguments but the first while it is recorded."""

    def checked(x: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(each, Symbol) for each in (*args, *options.values())):
            raise Unsupported("an argument that depends on an array's values")
        return rule(x, *args, **options)

    return checked


def _viewing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule of a function that takes a view, or several."""
    return _with_constants(lambda x, *args, **options: x.viewed(lambda array: function(array, *args, **options)))


def _picking(function: Callable[..., Any]) -> Callable[..., Any]:
    return _with_constants(picking(function, lambda x, positions: gathered(x.plain(), np.asarray(positions))))


def _reshape(x: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if order != "C":
        raise Unsupported(f"order={order!r}")
    x, shape = x.copy() if copy else x, np.empty(x.shape, []).reshape(shape).shape
    is_in_doubt = x.place.buffer.family_writes and [n for n in shape if n != 1] != [n for n in x.shape if n != 1]
    if not is_in_doubt and x.is_plain and not x.is_scalar:
        return Symbol(x.tape, x.place, shape, None, x.dtype, x.writable)
    view = None if is_in_doubt else x.viewed(lambda array: array.reshape(shape))
    if view is None and copy is False:
        raise Unsupported("copy=False, where it may need a copy")
    return _flat_copy(x, shape) if view is None else view


def _reshape_method(x: Any, *sizes: Any, order: str = "C", copy: bool | None = None) -> Any:
    return _reshape(x, sizes[0] if len(sizes) == 1 else sizes, order, copy=copy)


def _flat_copy(x: Any, shape: Any) -> Symbol:
    """A copy. If NumPy might have made a view, writing to one of the two puts the other out of use."""
    original, copy = x.place.buffer, x.copy().place
    copy.buffer.family_writes, copy.buffer.writes_seen = original.family_writes, original.writes_seen
    return Symbol(x.tape, copy, shape, None, x.dtype)


def _ravel(x: Any) -> Any:
    return _reshape(x, -1) if x.is_plain else _flat_copy(x, (x.size,))


def _stored(dtype: Any) -> np.dtype:
    """A dtype that is asked for by name, and so is meant."""
    if held_as(dtype) != np.dtype(dtype):
        raise TraceError(f"an array of {np.dtype(dtype)}")
    return np.dtype(dtype)


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if not copy and x.dtype == dtype:
        return x
    result = converted(x, _stored(dtype)).copy()
    result.is_scalar = x.is_scalar
    return result


def _copy(x: Any, order: str = "K") -> Any:
    if order not in "CK":
        raise Unsupported(f"order={order!r}")
    result = x.copy()
    result.is_scalar = False
    return result


def _full_like(x: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Symbol:
    shape = x.shape if shape is None else np.empty(shape, []).shape
    result = x.tape.new(shape, _stored(x.dtype if dtype is None else dtype))
    result[...] = fill_value
    return result


def _filling(value: float) -> Callable[..., Symbol]:
    return lambda x, dtype=None, *, shape=None: _full_like(x, value, dtype, shape=shape)


def _result_type(*values: Any) -> np.dtype:
    return np.result_type(*[each.dtype if isinstance(each, Symbol) else each for each in values])


def _common_dtype(*values: Any) -> np.dtype:
    return held_as(np.result_type(*[kind(0) if isinstance(kind, type) else kind for kind in map(kind_of, values)]))


def _where(test: Any, x: Any, y: Any) -> Symbol:
    return choose(tape_of(test, x, y).symbol(test), x, y).as_dtype(_common_dtype(x, y))


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, out: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    raised = np.maximum(x, x if low is None else low)
    return np.minimum(raised, raised if high is None else high, out=out)


def _concatenate(arrays: Any, axis: int | None = 0) -> Any:
    tape, dtype = tape_of(*arrays), _common_dtype(*arrays)
    parts: list[Any] = [tape.symbol(each).ravel() if axis is None else tape.symbol(each) for each in arrays]
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"Arrays of shapes {[part.shape for part in parts]} cannot be joined along axis {axis}.")
    shape, start = parts[0].shape, 0
    result = tape.new((*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), dtype)
    for part in parts:
        place = result.place._replace(offset=start * result.strides[axis])
        tape.operate("copy", Symbol(tape, place, part.shape, result.strides), [part])
        start += part.shape[axis]
    return result


def _surround(x: Any, widths: list[list[int]], value: Any) -> Any:
    if np.ndim(value):
        raise Unsupported("several constant_values=")
    result = x.tape.new(tuple(size + sum(both) for size, both in zip(x.shape, widths, strict=True)), x.dtype)
    middle = [slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)]
    result[(*middle,)] = x  # first, so that it joins the formula that made x
    for axis, kept in enumerate(middle):
        for margin in slice(kept.start), slice(kept.stop, None):
            result[(*middle[:axis], margin)] = value
    return result


def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Any:
    if not isinstance(repeats, int) or axis is None:
        return _picking(np.repeat)(x, repeats, axis)
    after = normalize_axis_index(axis, x.ndim) + 1
    spread: Any = np.broadcast_to(np.expand_dims(x, after), (*x.shape[:after], repeats, *x.shape[after:]))
    return spread.copy().reshape(*x.shape[: after - 1], x.shape[axis] * repeats, *x.shape[after:])


def _round(x: Any, decimals: int = 0) -> Any:
    if x.dtype != FLOAT or decimals < 0:
        raise Unsupported(f"decimals={decimals} on an array of {x.dtype}")
    return np.rint(x * 10**decimals) / 10**decimals


_VIEWS: list[Any] = [
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.expand_dims, np.squeeze, np.broadcast_to),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.atleast_1d, np.atleast_2d, np.fliplr, np.flipud, np.rot90),
    *(np.diagonal, sliding_window_view),
]
_PICKS: list[Any] = [np.take, np.take_along_axis, np.tile, np.roll, np.delete]

RULES: dict[Any, Any] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
    np.result_type: _result_type,
    **{function: _viewing(function) for function in _VIEWS},
    **{function: _picking(function) for function in _PICKS},
    np.flip: lambda x, axis=None: _viewing(np.flip)(x, axis) if x.ndim else x[()],
    np.reshape: _reshape,
    np.ravel: _ravel,
    np.astype: _astype,
    np.copy: _copy,
    np.full_like: _full_like,
    np.ones_like: _filling(1),
    np.zeros_like: _filling(0),
    np.empty_like: _filling(0),
    np.concatenate: _concatenate,
    np.pad: padding(_surround, _picking(np.pad)),
    np.repeat: _repeat,
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.ndarray.reshape: _reshape_method,
    np.ndarray.transpose: _viewing(np.ndarray.transpose),
    np.ndarray.fill: lambda x, value: x.__setitem__(..., value),
}
