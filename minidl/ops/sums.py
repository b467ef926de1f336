"""The sum behind every bias gradient and batch statistic."""

import numpy as np


def feature_sums(x: np.ndarray) -> np.ndarray:
    """Sum over every axis but the last."""
    if isinstance(x, np.ndarray) and x.flags.c_contiguous:
        # A product with ones is several times faster than NumPy's sum down a column, and rounds less.
        rows = x.reshape(-1, x.shape[-1])
        return np.ones(len(rows), x.dtype) @ rows
    return x.sum(axis=tuple(range(x.ndim - 1)))
