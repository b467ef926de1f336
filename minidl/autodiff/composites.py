"""NumPy's functions that can be written with its others, for any stand-in for arrays: a box, or a symbol."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl.autodiff.following import Array, Unsupported


def axes_of(x: Array, axis: Any) -> tuple[int, ...]:
    """The axes that a reduction's `axis` stands for."""
    if isinstance(axis, int):
        return (normalize_axis_index(axis, x.ndim),)
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def along(x: Array, axis: int, index: Any) -> Array:
    """`x`, indexed on this axis alone."""
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (index,)]


def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    rank = np.ndim(a)
    of_a, of_b = (range(rank - axes, rank), range(axes)) if isinstance(axes, int) else axes
    count = len(normalize_axis_tuple(of_a, rank))
    a, b = np.moveaxis(a, of_a, range(rank - count, rank)), np.moveaxis(b, of_b, range(count))
    left, shared, right = a.shape[: rank - count], b.shape[:count], b.shape[count:]
    if a.shape != left + shared:
        raise ValueError(f"Cannot sum over axes of sizes {a.shape[len(left) :]} and {shared}.")
    rows, depth, width = map(math.prod, (left, shared, right))
    return (a.reshape(rows, depth) @ b.reshape(depth, width)).reshape(left + right)


def dot(a: Array, b: Array) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return np.matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


def var(x: Array, axis: Any = None, *, ddof: float = 0, keepdims: bool = False, correction: Any = None) -> Array:
    if ddof and correction is not None:
        raise ValueError("ddof and correction are two names for one number. Give only one of them.")
    count = math.prod(x.shape[each] for each in axes_of(x, axis))
    freedom = max(count - (correction or ddof), 0)
    return np.square(x - x.mean(axis, keepdims=True)).sum(axis, keepdims=keepdims) / freedom


@functools.wraps(var, assigned=())  # so that it is seen to take the same arguments
def std(*args: Any, **options: Any) -> Array:
    return np.sqrt(var(*args, **options))


def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = x if x.dtype.kind == "f" else x * 1.0
    is_vector = len(axes_of(x, axis)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    if not is_vector or ord not in (1, np.inf):
        raise Unsupported(f"ord={ord!r}")
    reduce = abs(x).sum if ord == 1 else abs(x).max
    return reduce(axis, keepdims=keepdims)


def diff(x: Array, *, axis: int = -1) -> Array:
    differ = np.not_equal if x.dtype == bool else np.subtract
    return differ(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))


def _read(x: Array, positions: Any) -> Array:
    return x.reshape(-1)[positions]


def picking(function: Callable[..., Any], read: Callable[[Array, Any], Array] = _read) -> Callable[..., Array]:
    """The rule of a function that only picks values. Run on their positions, it tells where each comes from."""

    def pick(x: Array, *args: Any, **options: Any) -> Array:
        if options.get("out") is not None:
            raise Unsupported("out=")
        return read(x, function(np.arange(x.size).reshape(x.shape), *args, **options))

    return pick


def padding(surround: Callable[..., Array], pick: Callable[..., Array]) -> Callable[..., Array]:
    """The rule of `np.pad`, given its `picking` and `surround(x, widths, value)`, with two widths for each axis."""

    def pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
        if mode in ("edge", "reflect", "symmetric", "wrap"):
            return pick(x, pad_width, mode)
        if mode != "constant":
            raise Unsupported(f"mode={mode!r}")
        widths = np.zeros((x.ndim, 2), int)
        for axis, width in pad_width.items() if isinstance(pad_width, dict) else [(slice(None), pad_width)]:
            np.copyto(widths[axis], width)
        if (widths < 0).any():
            raise ValueError(f"Padding cannot be negative, but it is {pad_width}.")
        return surround(x, widths.tolist(), constant_values)

    return pad


#: The rule of each function. A stand-in that has a quicker way puts its own in that one's place.
COMPOSITES: dict[Any, Callable[..., Array]] = {
    np.dot: dot,
    np.tensordot: tensordot,
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.var: var,
    np.std: std,
    np.linalg.norm: norm,
    np.diff: diff,
    np.trace: lambda x, offset=0, axis1=0, axis2=1: np.diagonal(x, offset, axis1, axis2).sum(axis=-1),
    np.diag: lambda x: np.diagonal(x) if x.ndim == 2 else np.where(np.eye(len(x), dtype=bool), x, False),
    np.tril: lambda x, k=0: np.where(np.tril(np.ones(x.shape[-2:], bool), k), x, False),
    np.triu: lambda x, k=0: np.where(np.triu(np.ones(x.shape[-2:], bool), k), x, False),
    np.stack: lambda arrays, axis=0: np.concatenate([np.expand_dims(each, axis) for each in arrays], axis),
    np.hstack: lambda arrays: np.concatenate([*map(np.atleast_1d, arrays)], int(np.ndim(arrays[0]) > 1)),
    np.vstack: lambda arrays: np.concatenate([*map(np.atleast_2d, arrays)]),
    np.ndarray.flatten: lambda x: x.copy().reshape(-1),
}
