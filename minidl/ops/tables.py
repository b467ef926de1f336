"""Reading rows of a table, and adding to them."""

import math
from typing import Any

import numpy as np

from minidl.ops.forms import checking, derivatives, primitive
from minidl.support import whole


def names_no_row(ids: np.ndarray, count: int) -> np.ndarray:
    """Whether each id is anything but a whole number from 0 to `count - 1`."""
    return (ids < 0) | (ids >= count) | (ids != np.floor(ids))


def _checked_ids(name: str, ids: Any, count: int) -> np.ndarray:
    ids = np.asarray(ids)
    takes = f"{name} takes ids that are whole numbers from 0 to {count - 1}"
    if ids.dtype.kind not in "iuf":
        raise ValueError(f"{takes}, but these are {ids.dtype}.")
    if (wrong := names_no_row(ids, count)).any():
        raise ValueError(f"{takes}, but got {ids[wrong][0]}.")
    return ids


@checking(lambda x, ids: (np.asarray(x), _checked_ids("take_rows", ids, len(x))))
@derivatives(lambda g, y, x, ids: segment_sum(g, ids, len(x)), None)
@primitive
def take_rows(x: np.ndarray, ids: np.ndarray, /) -> np.ndarray:
    """`x[ids]`, in the form that is compiled even if `ids` is an input. They may be integers or whole floats.

    Examples:
        >>> from minidl import ops
        >>> ops.take_rows([[1, 2], [3, 4]], [1, 1, 0]).tolist()
        [[3, 4], [3, 4], [1, 2]]
    """
    return x.take(ids.astype(np.intp), axis=0)


def segment_sum(x: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """`count` rows, of which row `i` is the sum of the rows of `x` whose id is `i`, or zeros if there are none.

    Args:
        x: The rows.
        ids: An integer or a whole float for each row, from 0 to `count - 1` and in any order. With several axes,
            they go with as many of the first axes of `x`.
        count: The number of rows in the result.

    Examples:
        >>> from minidl import ops
        >>> ops.segment_sum([1.0, 2.0, 4.0], [2, 0, 2], 3).tolist()
        [2.0, 0.0, 5.0]
    """
    x, ids = (each if hasattr(each, "dtype") else np.asarray(each) for each in (x, ids))
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"segment_sum takes an id for each row, but x has shape {x.shape} and ids {ids.shape}.")
    return sum_rows(x * 1 if x.dtype == bool else x, ids, whole("count", count))


@checking(lambda x, ids, count: (x, _checked_ids("segment_sum", ids, count), count))
@derivatives(lambda g, y, x, ids, count: take_rows(g, ids), None)
@primitive
def sum_rows(x: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """`segment_sum`, once its shapes are known to fit."""
    return add_to_rows(np.zeros((count, *x.shape[ids.ndim :]), x.dtype), ids, x)


@primitive
def add_to_rows(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`table[indices] += rows` in place, where an index counts each time that it appears."""
    width = math.prod(table.shape[1:])
    cells = indices.astype(np.intp).reshape(-1, 1) * width + np.arange(width)
    np.add.at(table.reshape(-1), cells.ravel(), rows.ravel())  # far faster on one axis than on two
    return table
