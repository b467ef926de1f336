"""NumPy's functions as users call them, each written with the operations of `rules`. There are no derivatives here."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from minidl.autodiff import rules
from minidl.autodiff.boxes import Box, primitive, refuse, stop_gradient
from minidl.autodiff.composites import COMPOSITES, along, axes_of, padding, picking
from minidl.autodiff.following import Array, Unsupported

FLAT = """equal not_equal less less_equal greater greater_equal logical_and logical_or logical_not logical_xor isclose
    allclose array_equal isnan isinf isfinite signbit sign floor ceil trunc rint round around floor_divide any all
    argmax argmin argsort argpartition nonzero count_nonzero searchsorted digitize shape ndim size result_type
    zeros_like ones_like empty_like full_like"""


def _opened(x: Any) -> Any:
    return x.checked().value if isinstance(x, Box) else x


def _flat(function: Any, x: Any, *args: Any, **options: Any) -> Any:
    """A function that is constant between its jumps, or looks only at the shape, gives a plain array."""
    if function is np.full_like and isinstance(options.get("fill_value", args[0] if args else None), Box):
        refuse("np.full_like", "Write np.zeros_like(x) + value")
    return function(*map(_opened, (x, *args)), **{name: _opened(each) for name, each in options.items()})


def clip(x: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Array:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else np.where(x < low, low, x)
    return x if high is None else np.where(x > high, high, x)


def matmul(a: Array, b: Array) -> Array:
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    if a.ndim > 2 and b.ndim == 2:  # one tall product, rather than a stack of gradients for b
        return rules.matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return rules.matmul(a, b)


def _over_axes(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis=None, *, keepdims=False: reduce(x, axes_of(x, axis), keepdims)


def log_sum_exp(x: Array, axis: Any = 0, keepdims: bool = False) -> Array:
    top = stop_gradient(x.max(axis, keepdims=True))
    total = np.log(np.exp(x - top).sum(axis, keepdims=keepdims))
    return total + top.reshape(total.shape)


def astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    if np.dtype(dtype).kind in "biu":
        return x.checked().value.astype(dtype)
    if np.dtype(dtype).kind != "f":
        refuse(f"astype({np.dtype(dtype)})", "Keep to real numbers")
    return rules.convert(x, dtype) if copy or x.dtype != dtype else x


def _reshaping(function: Any) -> Callable[..., Array]:
    """NumPy works out the new shape on an array that takes no memory."""
    return lambda x, *args, **options: rules.reshape(x, function(np.empty(x.shape, []), *args, **options).shape)


def _transposing(function: Any) -> Callable[..., Array]:
    """On an array whose sizes are 0, 1, 2, ..., the new shape is the new order of the axes."""
    return lambda x, *args, **options: rules.transpose(x, function(np.empty(range(x.ndim)), *args, **options).shape)


def concatenate(arrays: Any, axis: int | None = 0) -> Array:
    if axis is None:
        return concatenate([np.ravel(each) for each in arrays])
    return rules.concatenate(list(arrays), normalize_axis_index(axis, np.ndim(arrays[0])))


def _splitting(function: Any) -> Callable[..., list[Array]]:
    def split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
        runs = function(np.arange(x.shape[axis]), indices_or_sections)
        return [along(x, axis, slice(int(run[0]), int(run[-1]) + 1) if len(run) else slice(0)) for run in runs]

    return split


def _surround(x: Array, widths: Any, value: Any) -> Array:
    if isinstance(value, Box):
        raise Unsupported("constant_values= that have a gradient")
    return rules.pad(x, widths, value)


def reshape(x: Array, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    if order != "C":
        raise Unsupported(f"order={order!r}")
    return rules.reshape(x.copy() if copy else x, shape)


def _reshape_method(x: Array, *sizes: Any, order: str = "C", copy: bool | None = None) -> Array:
    return reshape(x, sizes[0] if len(sizes) == 1 else sizes, order, copy=copy)


def sort(x: Array, axis: int | None = -1, kind: Any = None, *, stable: Any = None, descending: bool = False) -> Array:
    order = np.argsort(x, axis, kind, stable=stable, descending=descending)
    return np.take_along_axis(x, order, axis)


def _each(make: Any, *functions: Any) -> dict[Any, Any]:
    return {function: make(function) for function in functions}


FUNCTIONS: dict[Any, Any] = {
    **COMPOSITES,
    **{ufunc: primitive(ufunc, *its_rules) for ufunc, its_rules in rules.ELEMENTWISE.items()},
    **_each(lambda function: functools.partial(_flat, function), *(getattr(np, name) for name in FLAT.split())),
    np.sum: _over_axes(rules.total),
    np.mean: _over_axes(rules.mean),
    np.prod: _over_axes(rules.product),
    **_each(lambda _: _over_axes(rules.largest), np.max, np.amax),
    **_each(lambda _: _over_axes(rules.smallest), np.min, np.amin),
    np.logaddexp.reduce: log_sum_exp,
    np.cumsum: lambda x, axis=None: rules.cumsum(x.reshape(-1), 0) if axis is None else rules.cumsum(x, axis),
    np.where: lambda test, a, b: rules.where(a, b, test != 0 if isinstance(test, Box) else test),
    np.clip: clip,
    np.matmul: matmul,
    np.einsum: rules.einsum,
    np.sort: sort,
    operator.getitem: rules.index,
    np.reshape: reshape,
    np.ravel: lambda x: rules.reshape(x, -1),
    **_each(_reshaping, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d),
    **_each(_transposing, np.transpose, np.swapaxes, np.moveaxis),
    **_each(picking, np.take, np.take_along_axis, np.repeat, np.tile, np.diagonal, np.delete, np.rot90),
    **_each(_splitting, np.split, np.array_split),
    sliding_window_view: picking(sliding_window_view),
    np.broadcast_to: lambda x, shape: rules.broadcast(x, shape),
    np.flip: lambda x, axis=None: rules.flip(x, axis),
    np.roll: lambda x, shift, axis=None: rules.roll(x, shift, axis),
    np.concatenate: concatenate,
    np.pad: padding(_surround, picking(np.pad)),
    np.astype: astype,
    np.copy: lambda x: rules.convert(x, x.dtype),
    np.ndarray.reshape: _reshape_method,
    np.ndarray.transpose: lambda x, *axes: np.transpose(x, axes[0] if len(axes) == 1 else axes or None),
}
