"""Reading rows of a table, and adding to them."""

import numpy as np

from minidl.ops.forms import primitive


@primitive
def take_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`table[indices]`, for whole numbers that are in range, held as floats."""
    return table.take(indices.astype(np.intp), axis=0)


@primitive
def add_to_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`table[indices] += rows` in place, where an index counts each time that it appears."""
    width = table.shape[1]
    cells = indices.astype(np.intp).reshape(-1, 1) * width + np.arange(width)
    np.add.at(table.reshape(-1), cells.ravel(), rows.ravel())  # far faster on one axis than on two
    return table
