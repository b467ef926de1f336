"""Turning what a user passes into checked `Data`, and what a model remembers of its training data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import building, validation
from minidl.losses import Loss
from minidl.settings import real

if TYPE_CHECKING:
    from minidl.sequential import Sequential

Rows = slice | np.ndarray


@dataclass
class Data:
    """A user's arrays, checked but not copied. Rows are converted to `dtype` only as they are taken."""

    dtype: np.dtype
    x: np.ndarray
    x_range: validation.Range
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None

    def take(self, array: np.ndarray, rows: Rows) -> np.ndarray:
        """Some rows of `x` or `targets` as a plain array, which is read-only if it is the user's memory."""
        if isinstance(rows, slice):
            picked = array[rows]
            picked.setflags(write=False)
        else:  # take() is the quicker, but would first copy the whole of an array that is not plain
            picked = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        return np.ascontiguousarray(picked if picked.flags.aligned else picked.copy(), self.dtype)

    def subset(self, rows: np.ndarray) -> Data:
        """A copy of a few examples, unweighted."""
        assert self.targets is not None
        return Data(self.dtype, self.x[rows], self.x_range, self.targets[rows])

    def shares(self, batches: np.ndarray) -> np.ndarray:
        """Each row's share of its batch's loss, for row numbers of shape (batches, size)."""
        if self.weights is None:
            return np.full(batches.shape, 1 / batches.shape[1], self.dtype)
        weights = self.weights[batches]
        totals = weights.sum(axis=1, keepdims=True)
        return (weights / np.where(totals > 0, totals, 1)).astype(self.dtype)


@dataclass(frozen=True)
class Seen:
    """What a model remembers of its training data, to catch later mistakes. It is saved with the model."""

    columns: list[str] | None = None
    target_columns: list[str] | None = None
    x_range: validation.Range | None = None
    #: What fixes the validation split: a seed to shuffle by, or "tail".
    split: int | str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Seen:
        """From what `dataclasses.asdict` gave."""
        match fields:
            case {
                "columns": None | list() as columns,
                "target_columns": None | list() as target_columns,
                "x_range": None | [float(), float()] as x_range,
                "split": None | int() | "tail" as split,
            } if not isinstance(split, int) or split >= 0:
                return cls(columns, target_columns, x_range and (x_range[0], x_range[1]), split)
        raise ValueError("its record of the training data is damaged")

    def with_names(self, x: Any, y: Any) -> Seen:
        """Knowing these tables' column names, if no earlier ones are known."""
        if not hasattr(x, "columns") and not hasattr(y, "columns"):
            return self
        columns = self.columns or validation.column_names(x)
        target_columns = self.target_columns or validation.column_names(y)
        return dataclasses.replace(self, columns=columns, target_columns=target_columns)

    def with_range(self, data: Data) -> Seen:
        """Having also trained on these values."""
        both = (*data.x_range, *(self.x_range or ()))
        return dataclasses.replace(self, x_range=(min(both), max(both)))

    def with_split(self, shuffle: bool, rng: np.random.Generator) -> Seen:
        """With the validation split fixed, if it is not yet."""
        if self.split is not None:
            return self
        # From a jumped copy, so that a fit that is then refused has drawn nothing.
        seed = int(rng.bit_generator.jumped().random_raw()) if shuffle else "tail"  # type: ignore[attr-defined]
        return dataclasses.replace(self, split=seed)

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        order = (
            np.random.default_rng(self.split).permutation(count) if isinstance(self.split, int) else np.arange(count)
        )
        return np.sort(order[:-held]), np.sort(order[-held:])


def inputs(model: Sequential, x: Any, seen: Seen) -> Data:
    """Check `x`, and build the model for it if that is still to do."""
    x = validation.numeric_array("x", x, seen.columns)
    if model.input_shape is None:
        with building.undone_on_error(model):
            model.build_for(x.shape[1:])
            return inputs(model, x, seen)
    x_range = validation.finite_range("x", x, model.dtype)
    validation.check_row_shape(x, model.input_shape)
    for rows in validation.blocks(x) if x.size > validation.BLOCK_VALUES else [slice(None)]:
        model.check_input(x[rows])
    if seen.x_range is not None:
        validation.warn_if_rescaled(x_range, seen.x_range, x.size)
    return Data(model.dtype, x, x_range)


def examples(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, seen: Seen) -> Data:
    """Check `x`, and `y` as targets of this loss."""
    x = validation.numeric_array("x", x, seen.columns)
    y = validation.numeric_array("y", y, seen.target_columns if len(seen.target_columns or ()) > 1 else None)
    if model.input_shape is not None:
        validation.check_row_shape(x, model.input_shape)
    validation.check_same_length("y", y, len(x))
    validation.finite_range("y", y, model.dtype)
    data = inputs(model, x, seen)
    data.targets, data.weights = loss.checked(y, sample_weight, model.output_shape(x.shape[1:]))
    if data.weights is not None and not loss.by_rows:
        raise ValueError(f"{loss!r} cannot weight rows, because it overrides __call__. Write rows() instead.")
    return data


def hold_out(
    model: Sequential, data: Data, given: Any, fraction: float | None, loss: Loss, seen: Seen
) -> tuple[np.ndarray, tuple[Data, np.ndarray | None] | None]:
    """The rows of `data` to train on, and the validation data with its rows, if there is any."""
    if given is not None and fraction:
        raise ValueError("Give validation_data or validation_split, not both.")
    if fraction:
        rows, held = seen.split_rows(len(data.x), fraction)
        if data.weights is not None and not (data.weights[rows].any() and data.weights[held].any()):
            raise ValueError(f"validation_split={fraction} leaves one side with only rows of weight zero.")
        return rows, (data, held)
    if given is None:
        return np.arange(len(data.x)), None
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError("validation_data must be (x, y) or (x, y, sample_weight).")
    x, y, weights = [*given, None][:3]
    try:
        return np.arange(len(data.x)), (examples(model, x, y, weights, loss, seen.with_range(data)), None)
    except ValueError as error:
        raise ValueError(f"In validation_data: {error}") from None
