"""NumPy's functions as users call them, each written with the operations of `rules`. There are no derivatives here."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from minidl.autodiff import rules
from minidl.autodiff.boxes import OPERATIONS, Array, Box, primitive, refuse, stop_gradient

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


def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    pair = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = normalize_axis_tuple(pair[0], a.ndim), normalize_axis_tuple(pair[1], b.ndim)
    count = len(of_a)
    a, b = np.moveaxis(a, of_a, range(a.ndim - count, a.ndim)), np.moveaxis(b, of_b, range(count))
    depth = math.prod(b.shape[:count])
    return (a.reshape(-1, depth) @ b.reshape(depth, -1)).reshape(a.shape[: a.ndim - count] + b.shape[count:])


def dot(a: Array, b: Array) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def _over_axes(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def reduction(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        if isinstance(axis, int):
            return reduce(x, (normalize_axis_index(axis, x.ndim),), keepdims)
        return reduce(x, normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim), keepdims)

    return reduction


def var(x: Array, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Array:
    mean = x.mean(axis, keepdims=True)
    return np.square(x - mean).sum(axis, keepdims=keepdims) / (x.size // mean.size - ddof)


def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    is_vector = x.ndim == 1 or (axis is not None and np.size(axis) == 1)
    if ord in (None, "fro") or (is_vector and ord == 2):
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    if not is_vector or ord not in (1, np.inf):
        refuse(f"np.linalg.norm with ord={ord}", "Write its formula")
    return (np.sum if ord == 1 else np.max)(abs(x), axis, keepdims=keepdims)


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


def _picking(function: Any) -> Callable[..., Array]:
    """Run on the elements' positions, such a function tells where each of its results comes from."""

    def pick(x: Array, *args: Any, **options: Any) -> Array:
        return x.reshape(-1)[function(np.arange(x.size).reshape(x.shape), *args, **options)]

    return pick


def _along(x: Array, axis: int, index: Any) -> Array:
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (index,)]


def concatenate(arrays: Any, axis: int | None = 0) -> Array:
    if axis is None:
        return concatenate([np.ravel(each) for each in arrays])
    return rules.concatenate(list(arrays), normalize_axis_index(axis, np.ndim(arrays[0])))


def _splitting(function: Any) -> Callable[..., list[Array]]:
    def split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
        runs = function(np.arange(x.shape[axis]), indices_or_sections)
        return [_along(x, axis, slice(int(run[0]), int(run[-1]) + 1) if len(run) else slice(0)) for run in runs]

    return split


def pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _picking(np.pad)(x, pad_width, mode)
    if mode != "constant" or isinstance(constant_values, Box):
        refuse(f"np.pad with mode={mode!r} and these values", "Use np.concatenate")
    return rules.pad(x, np.broadcast_to(pad_width, (x.ndim, 2)).tolist(), constant_values)


def _method(function: Any) -> Callable[[Box], Any]:
    """As in `x.reshape(2, 3)`, which also takes the sizes as one tuple."""
    return lambda x: lambda *sizes, **options: function(x, sizes[0] if len(sizes) == 1 else sizes or None, **options)


def reshape(x: Array, shape: Any, order: str = "C") -> Array:
    if order != "C":
        refuse(f"reshape with order={order!r}", "Transpose the array instead")
    return rules.reshape(x, shape)


def _each(make: Any, *functions: Any) -> dict[Any, Any]:
    return {function: make(function) for function in functions}


FUNCTIONS: dict[Any, Any] = {
    **{ufunc: primitive(ufunc, *its_rules) for ufunc, its_rules in rules.ELEMENTWISE.items()},
    **_each(lambda function: functools.partial(_flat, function), *(getattr(np, name) for name in FLAT.split())),
    np.sum: _over_axes(rules.total),
    np.mean: _over_axes(rules.mean),
    np.prod: _over_axes(rules.product),
    **_each(lambda _: _over_axes(rules.largest), np.max, np.amax),
    **_each(lambda _: _over_axes(rules.smallest), np.min, np.amin),
    np.logaddexp.reduce: log_sum_exp,
    np.var: var,
    np.std: lambda *args, **options: np.sqrt(var(*args, **options)),
    np.linalg.norm: norm,
    np.cumsum: lambda x, axis=None: rules.cumsum(x.reshape(-1), 0) if axis is None else rules.cumsum(x, axis),
    np.diff: lambda x, *, axis=-1: _along(x, axis, slice(1, None)) - _along(x, axis, slice(-1)),
    np.where: lambda test, a, b: rules.where(a, b, test != 0 if isinstance(test, Box) else test),
    np.clip: clip,
    np.tril: lambda x, k=0: np.where(np.tri(x.shape[-2], x.shape[-1], k, bool), x, 0),
    np.triu: lambda x, k=0: np.where(np.tri(x.shape[-2], x.shape[-1], k - 1, bool), 0, x),
    np.matmul: matmul,
    np.dot: dot,
    np.tensordot: tensordot,
    np.einsum: rules.einsum,
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.trace: lambda x, *args, **options: np.diagonal(x, *args, **options).sum(axis=-1),
    np.diag: lambda x: np.diagonal(x) if x.ndim == 2 else np.where(np.eye(len(x), dtype=bool), x, 0),
    np.sort: lambda x, axis=-1: np.take_along_axis(x, np.argsort(x, axis), axis),
    operator.getitem: rules.index,
    np.reshape: reshape,
    np.ravel: lambda x: rules.reshape(x, -1),
    **_each(_reshaping, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d),
    **_each(_transposing, np.transpose, np.swapaxes, np.moveaxis),
    **_each(_picking, np.take, np.take_along_axis, np.repeat, np.tile, np.diagonal, np.delete, np.rot90),
    **_each(_splitting, np.split, np.array_split),
    sliding_window_view: _picking(sliding_window_view),
    np.broadcast_to: lambda x, shape: rules.broadcast(x, shape),
    np.flip: lambda x, axis=None: rules.flip(x, axis),
    np.roll: lambda x, shift, axis=None: rules.roll(x, shift, axis),
    np.concatenate: concatenate,
    np.stack: lambda arrays, axis=0: concatenate([np.expand_dims(each, axis) for each in arrays], axis),
    np.hstack: lambda arrays: concatenate([*map(np.atleast_1d, arrays)], int(np.ndim(arrays[0]) > 1)),
    np.vstack: lambda arrays: concatenate([*map(np.atleast_2d, arrays)]),
    np.pad: pad,
    np.astype: astype,
    np.copy: lambda x: rules.convert(x, x.dtype),
    "T": np.transpose,
    "mT": lambda x: np.swapaxes(x, -1, -2),
    "reshape": _method(np.reshape),
    "transpose": _method(np.transpose),
    "flatten": lambda x: lambda: x.reshape(-1).copy(),
    "astype": lambda x: functools.partial(astype, x),
}
OPERATIONS.update(FUNCTIONS)
