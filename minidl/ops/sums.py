"""Sums down the rows and across the features, both of which NumPy's own reductions are slow at."""

import functools

import numpy as np

from minidl.ops.images import is_by_pixel

LONG, BLOCK = 8192, 1024  # more rows than LONG are summed in blocks, as float32 would lose the last of them
SHORT = 256  # along a last axis up to this long, NumPy spends most of its time between the rows
_ones = functools.lru_cache(16)(np.ones)


def feature_sums(x: np.ndarray) -> np.ndarray:
    """Sum over every axis but the last."""
    if not isinstance(x, np.ndarray):
        return x.sum(axis=tuple(range(x.ndim - 1)))
    is_long = x.size > LONG * x.shape[-1]
    if not x.flags.c_contiguous:
        if is_by_pixel(x):
            pixels = x.transpose(*range(1, x.ndim), 0)
            return feature_sums(pixels.reshape(-1, x.shape[-1] * len(x))).reshape(-1, len(x)).sum(axis=1)
        return x.sum(axis=tuple(range(x.ndim - 1)), dtype=np.float64 if is_long else None).astype(x.dtype, copy=False)
    # A product with ones is several times faster than NumPy's sum down a column, and rounds less.
    rows = x.reshape(-1, x.shape[-1])
    if not is_long:
        return np.dot(_ones(len(rows), x.dtype), rows)
    blocks, rest = np.split(rows, [len(rows) - len(rows) % BLOCK])
    sums = _ones(BLOCK, x.dtype) @ blocks.reshape(-1, BLOCK, x.shape[-1])
    return (sums.sum(axis=0, dtype=np.float64) + feature_sums(rest)).astype(x.dtype)


def _has_short_rows(x: np.ndarray) -> bool:
    return type(x) is np.ndarray and x.flags.c_contiguous and x.dtype.kind == "f" and 0 < x.shape[-1] <= SHORT


def sum_across(x: np.ndarray) -> np.ndarray:
    """The sum along the last axis, which is kept."""
    if not _has_short_rows(x):
        return x.sum(axis=-1, keepdims=True)
    return np.dot(x.reshape(-1, x.shape[-1]), _ones(x.shape[-1], x.dtype)).reshape(*x.shape[:-1], 1)


def mean_across(x: np.ndarray) -> np.ndarray:
    """The mean along the last axis, which is kept."""
    return sum_across(x) / x.shape[-1]


def max_across(x: np.ndarray) -> np.ndarray:
    """The maximum along the last axis, which is kept."""
    if not _has_short_rows(x):
        return x.max(axis=-1, keepdims=True)
    return np.maximum.reduceat(x.ravel(), np.arange(0, x.size, x.shape[-1])).reshape(*x.shape[:-1], 1)
