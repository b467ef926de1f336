"""How much each row and each position counts, from `sample_weight` and from a loss's own weights for classes."""

import math
from typing import Any, NamedTuple

import numpy as np

from minidl.losses.measuring import is_by_position, row_sums
from minidl.support import Shape, validation


class NothingToMeasureError(ValueError):
    """Every row has a weight of zero."""


class Weights(NamedTuple):
    """Either kind is None if all are alike."""

    of_rows: np.ndarray | None = None
    #: Within a row.
    of_positions: np.ndarray | None = None
    #: What a row of weight 1 counts for beside the rows of other batches, which may have more positions or fewer.
    unit: int = 1


def checked(loss: Any, targets: np.ndarray, sample_weight: Any, output_shape: Shape) -> Weights:
    """The weights for these checked targets."""
    of_rows, of_positions = loss.class_weights(targets), None
    is_mean = len(output_shape) > 1 and is_by_position(loss) and not loss.sums_positions
    unit = math.prod(output_shape[:-1]) if is_mean and of_rows is None else 1
    given = None if sample_weight is None else _given(loss, sample_weight, (len(targets), *output_shape))
    if given is not None and given.ndim == 1:
        of_rows = given if of_rows is None else of_rows * given
    elif given is not None:
        of_rows, of_positions = _of_rows(loss, targets, given, has_class_weights=of_rows is not None), given
    if of_rows is None:
        return Weights(unit=unit)
    of_rows = usable(of_rows)
    if of_positions is not None and not loss.sums_positions:
        of_positions = of_positions / of_positions.max()  # so that they fit the model's dtype
    return Weights(of_rows, of_positions, unit)


def usable(of_rows: np.ndarray) -> np.ndarray:
    """Rows' weights on a scale at which no sum overflows, provided that any is above 0."""
    if not of_rows.any():
        raise NothingToMeasureError("Every row has a weight of zero or is ignored, so there is no loss to measure.")
    return of_rows if 1e-100 < of_rows.max() < 1e100 else of_rows / of_rows.max()


def _of_rows(loss: Any, targets: np.ndarray, of_positions: np.ndarray, has_class_weights: bool) -> np.ndarray:
    if loss.sums_positions:
        return (row_sums(of_positions) > 0).astype(np.float64)
    if not has_class_weights:
        return of_positions.reshape(len(targets), -1).mean(axis=1)
    each_as_a_row = targets.reshape(of_positions.size, *targets.shape[of_positions.ndim :])
    return row_sums(loss.class_weights(each_as_a_row).reshape(of_positions.shape) * of_positions)


def _given(loss: Any, sample_weight: Any, outputs: Shape) -> np.ndarray:
    """In float64, with a weight for each row or for each position along the outputs' first axes."""
    weights = validation.sample_weights(sample_weight, outputs[0], by_position=True)
    if weights.ndim > 1 and not is_by_position(loss):
        raise ValueError(
            f"{loss!r} gives one loss a row, so sample_weight must have one number a row, but its shape is "
            f"{weights.shape}. For a weight at each position, write at_each_position in place of rows."
        )
    positions = (outputs[0], *loss.position_shape(outputs[1:]))
    if weights.shape != positions[: weights.ndim]:
        raise ValueError(
            f"sample_weight must have one number a row, or one for each position of {positions}, but its shape is "
            f"{weights.shape}."
        )
    return weights
