"""Checks on users' arrays. They run once at the door, never per step, and copy nothing large."""

import inspect
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl import ops
from minidl.settings import Shape

Range = tuple[float, float]
BLOCK_VALUES = 1 << 17  # few enough to stay in cache between two passes
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def column_names(table: Any) -> list[str] | None:
    """A DataFrame's column names, or None for anything else."""
    return [str(name) for name in table.columns] if hasattr(table, "columns") else None


def numeric_array(name: str, values: Any, columns: list[str] | None = None) -> np.ndarray:
    """`values` as an array of numbers with at least one row. A DataFrame is put in the order of `columns`."""
    given = None if type(values) is np.ndarray else column_names(values)
    if given is not None and columns is not None and given != columns:
        if missing := [column for column in columns if column not in given]:
            raise ValueError(f"{name} lacks the columns {missing} that the model was trained with; it has {given}.")
        if len(set(given)) < len(given) or len(set(columns)) < len(columns):
            raise ValueError(f"{name} cannot be matched by name, because column names repeat: {given}.")
        values = values[[values.columns[given.index(column)] for column in columns]]
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
            # Such as a DataFrame that mixes booleans and numbers, or has pandas.NA in it.
            array = np.where(values.isna() if hasattr(values, "isna") else False, np.nan, array).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers with no gaps, in rows of one length: {error}") from None
    if array.dtype.kind not in "biuf":
        example = next((item for item in array.flat if isinstance(item, str | bytes)), array.dtype)
        raise ValueError(
            f"{name} must hold real numbers, but it holds {str(example)!r}. "
            "To number text labels or categories, use np.unique(labels, return_inverse=True)."
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} has no rows, or they are empty: its shape is {array.shape}.")
    return array


def blocks(array: np.ndarray) -> Iterator[slice]:
    """Runs of rows that are small enough to work on, however large the array."""
    step = max(1, BLOCK_VALUES * len(array) // array.size)
    return (slice(start, start + step) for start in range(0, len(array), step))


def finite_range(name: str, array: np.ndarray, dtype: DTypeLike = np.float64) -> Range:
    """The least and the greatest value, provided that all are finite in `dtype`."""
    if array.size <= BLOCK_VALUES:
        low, high = float(array.item(array.argmin())), float(array.item(array.argmax()))  # quicker than min()
    else:
        # In memory order, so that a Fortran-ordered array is read once too.
        ordered = array.T if array.flags.f_contiguous else array
        pieces = [ordered[rows] for rows in blocks(ordered)]
        ends = np.empty((len(pieces), 2))

        def measure(index: int) -> None:
            ends[index] = pieces[index].min(), pieces[index].max()

        ops.in_parallel(measure, len(pieces))
        low, high = float(ends.min()), float(ends.max())
    limit = _LARGEST_FLOAT32 if dtype == np.float32 else sys.float_info.max
    if not -limit <= low <= high <= limit:
        for rows in blocks(array):
            for row, *rest in np.argwhere(~(np.abs(array[rows], dtype=np.float64) <= limit))[:1].tolist():
                position = (rows.start + row, *rest)
                raise ValueError(
                    f"{name}{list(position)} is {array[position]}, but every value must be finite in "
                    f"{np.dtype(dtype)}: no NaN or infinity. Drop such rows, or fill them in."
                )
    return low, high


def check_row_shape(x: np.ndarray, expected: Shape) -> None:
    """Refuse an `x` whose rows are not what the model was built for."""
    if x.shape[1:] == expected:
        return
    if x.shape == expected:
        fix = "For one sample, add the batch axis: x[None]."
    elif math.prod(x.shape[1:]) == math.prod(expected):
        fix = f"If its values are in the right order, pass x.reshape{(-1, *expected)}."
    elif x.size == math.prod(expected):
        fix = f"For one sample, add the batch axis: x[None], or x.reshape{(1, *expected)}."
    else:
        fix = "The first axis counts the rows."
    raise ValueError(f"The model takes rows of shape {expected}, but x has shape {x.shape}. {fix}")


def check_same_length(name: str, array: np.ndarray, rows: int) -> None:
    """Refuse an array that does not have one entry for each row of `x`."""
    if len(array) != rows:
        raise ValueError(
            f"x has {rows} rows but {name} has {len(array)}; they must match. (For one sample, pass x[None].)"
        )


def sample_weights(values: Any, rows: int) -> np.ndarray:
    """One weight for each row, in float64."""
    weights = numeric_array("sample_weight", values)
    check_same_length("sample_weight", weights, rows)
    if weights.size != rows:
        raise ValueError(f"sample_weight must have one number a row, but its shape is {weights.shape}.")
    if finite_range("sample_weight", weights)[0] < 0:
        first = int(np.argmax(weights < 0))
        raise ValueError(f"Weights cannot be negative, but sample_weight[{first}] is {weights.flat[first]}.")
    return weights.astype(np.float64).ravel()


def warn_if_rescaled(given: Range, trained: Range, values: int) -> None:
    """Warn of inputs on quite another scale than the training data, such as pixels not divided by 255."""
    if trained[0] <= given[0] <= given[1] <= trained[1] != 255:
        return
    reach, trained_reach = max(-given[0], given[1]), max(-trained[0], trained[1])
    divided = trained == (0, 255) and given[0] >= 0 and 0 < reach <= 1 and values > 100
    if divided or reach > 20 * trained_reach > 0:
        message = (
            f"x ranges from {given[0]:g} to {given[1]:g}, but the model was trained on values from "
            f"{trained[0]:g} to {trained[1]:g}. Scale it as the training data was."
        )
        warnings.warn(message, stacklevel=_first_outside_frame())


def _first_outside_frame() -> int:
    """The `stacklevel` at which a warning from the caller points at the user's own line."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("minidl."):
        level, frame = level + 1, frame.f_back
    return level
