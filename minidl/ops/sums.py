"""The sum behind every bias gradient and batch statistic."""

import functools

import numpy as np

LONG, BLOCK = 8192, 1024  # more rows than LONG are summed in blocks, as float32 would lose the last of them
_ones = functools.lru_cache(16)(np.ones)


def feature_sums(x: np.ndarray) -> np.ndarray:
    """Sum over every axis but the last."""
    leading = tuple(range(x.ndim - 1))
    if not isinstance(x, np.ndarray):
        return x.sum(axis=leading)
    is_long = x.size > LONG * x.shape[-1]
    if not x.flags.c_contiguous:
        if is_long and len(x) <= BLOCK:
            return feature_sums(np.ascontiguousarray(x.sum(axis=0)))
        return x.sum(axis=leading, dtype=np.float64 if is_long else None).astype(x.dtype, copy=False)
    # A product with ones is several times faster than NumPy's sum down a column, and rounds less.
    rows = x.reshape(-1, x.shape[-1])
    if not is_long:
        return np.dot(_ones(len(rows), x.dtype), rows)
    blocks, rest = np.split(rows, [len(rows) - len(rows) % BLOCK])
    sums = _ones(BLOCK, x.dtype) @ blocks.reshape(-1, BLOCK, x.shape[-1])
    return (sums.sum(axis=0, dtype=np.float64) + feature_sums(rest)).astype(x.dtype)
