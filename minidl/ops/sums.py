"""The sum behind every bias gradient and batch statistic."""

import functools

import numpy as np

_ones = functools.lru_cache(16)(np.ones)


def feature_sums(x: np.ndarray) -> np.ndarray:
    """Sum over every axis but the last."""
    if isinstance(x, np.ndarray) and x.flags.c_contiguous:
        # A product with ones is several times faster than NumPy's sum down a column, and rounds less.
        rows = x.reshape(-1, x.shape[-1])
        return np.dot(_ones(len(rows), x.dtype), rows)
    return x.sum(axis=tuple(range(x.ndim - 1)))
