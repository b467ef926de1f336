"""Turning what a user passes into checked `Data`, and what a model remembers of its training data."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import building, validation
from minidl.layers import Conv2D, Dense, GlobalAvgPool2D, RandomShift, Standardize
from minidl.layers.windows import Windowed
from minidl.losses import Loss
from minidl.settings import real

if TYPE_CHECKING:
    from minidl.sequential import Sequential

Rows = slice | np.ndarray
#: Every model shuffles alike, so that one built on another's layers is not validated on rows that they trained on.
SPLIT_SEED = 20_250_101


@dataclass
class Data:
    """A user's arrays, checked but not copied. Rows are converted to `dtype` only as they are taken."""

    dtype: np.dtype
    x: np.ndarray
    x_range: validation.Range
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None
    #: The names of the targets' columns.
    columns: list[str] | None = None
    #: The first layer, if its mean must be taken off `x` before `x` is narrowed to `dtype`.
    centring: Standardize | None = None

    def take(self, array: np.ndarray, rows: Rows) -> np.ndarray:
        """Some rows of `x` or `targets` as a plain array, which is read-only if it is the user's memory."""
        if isinstance(rows, slice):
            picked = array[rows]
            picked.setflags(write=False)
        else:  # take() is the quicker, but would first copy the whole of an array that is not plain
            picked = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        if self.centring and array is self.x:
            mean = self.centring.mean.value
            picked = (picked.reshape(-1, len(mean)) - mean).reshape(picked.shape)
        return np.ascontiguousarray(picked if picked.flags.aligned else picked.copy(), self.dtype)

    def for_layers(self, rows: Rows) -> np.ndarray:
        """Some rows of `x` for the layers themselves, of which the first may do its own narrowing."""
        return self.x[rows].astype(np.float64) if self.centring else self.take(self.x, rows)

    def subset(self, rows: np.ndarray) -> Data:
        """A copy of a few examples, unweighted."""
        assert self.targets is not None
        return dataclasses.replace(self, x=self.x[rows], targets=self.targets[rows], weights=None)

    def weigh_against(self, rows: np.ndarray) -> None:
        """Scale the weights so that these rows, which are to be trained on, have a mean weight of 1."""
        if self.weights is not None:
            self.weights = self.weights / self.weights[rows].mean()

    def shares(self, batches: np.ndarray) -> np.ndarray:
        """Each row's share of its batch's loss, for row numbers of shape (batches, size).

        A batch's shares need not sum to 1. If they did, a small batch would lose what the weights say.
        """
        if self.weights is None:
            return np.full(batches.shape, 1 / batches.shape[1], self.dtype)
        return (self.weights[batches] / batches.shape[1]).astype(self.dtype)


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

    def with_names(self, x: Any, y: Any, model: Sequential) -> Seen:
        """Knowing these tables' column names, if no earlier ones are known."""
        if not hasattr(x, "columns") and not hasattr(y, "columns"):
            return self
        columns = _columns(model, self) or validation.column_names(x)
        target_columns = self.target_columns or validation.column_names(y)
        return dataclasses.replace(self, columns=columns, target_columns=target_columns)

    def of_inputs(self) -> Seen:
        """What also holds for another model that starts with the same layers."""
        return dataclasses.replace(self, target_columns=None)

    def with_range(self, data: Data) -> Seen:
        """Having also trained on these values."""
        both = (*data.x_range, *(self.x_range or ()))
        return dataclasses.replace(self, x_range=(min(both), max(both)))

    def with_split(self, shuffle: bool) -> Seen:
        """With the validation split fixed, if it is not yet."""
        return self if self.split is not None else dataclasses.replace(self, split=SPLIT_SEED if shuffle else "tail")

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        order = (
            np.random.default_rng(self.split).permutation(count) if isinstance(self.split, int) else np.arange(count)
        )
        return np.sort(order[:-held]), np.sort(order[-held:])


def _columns(model: Sequential, seen: Seen) -> list[str] | None:
    first = model.leading()
    adapted_to = first.columns if isinstance(first, Standardize) else None
    if seen.columns and adapted_to and adapted_to != seen.columns:
        raise ValueError(f"The model takes the columns {seen.columns}, but Standardize was adapted to {adapted_to}.")
    return seen.columns or adapted_to


def _table(model: Sequential, x: Any, seen: Seen) -> Any:
    return validation.in_order("x", x, _columns(model, seen)) if hasattr(x, "columns") else x


def _build(model: Sequential, x: np.ndarray) -> None:
    first = next((layer for layer in model.in_turn() if not isinstance(layer, Standardize)), None)
    takes_images = isinstance(first, Windowed | RandomShift | GlobalAvgPool2D)
    if takes_images and x.ndim == 4 and x.shape[1] in (1, 3, 4) and min(x.shape[2:]) > 4:
        raise ValueError(
            f"x has shape {x.shape}, which would mean {x.shape[3]} channels. {validation.CHANNELS_LAST} "
            f"If there really are so many, give the model input_shape={x.shape[1:]}."
        )
    model.build_for(x.shape[1:])


def inputs(model: Sequential, x: Any, seen: Seen) -> Data:
    """Check `x`, and build the model for it if that is still to do."""
    source = _table(model, x, seen)
    return _inputs(model, validation.numeric_array("x", source), source, seen)


def _inputs(model: Sequential, x: np.ndarray, source: Any, seen: Seen) -> Data:
    if model.input_shape is None:
        with building.undone_on_error(model):
            _build(model, x)
            return _inputs(model, x, source, seen)
    x_range = validation.finite_range("x", x, model.dtype, source)
    validation.check_row_shape(x, model.input_shape)
    for rows in validation.blocks(x) if x.size > validation.BLOCK_VALUES else [slice(None)]:
        model.check_input(x[rows])
    if seen.x_range is not None:
        validation.warn_if_rescaled(x_range, seen.x_range, x.size)
    first = None if x.dtype == model.dtype or np.can_cast(x.dtype, model.dtype) else model.leading()
    return Data(model.dtype, x, x_range, centring=first if type(first) is Standardize else None)


def examples(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, seen: Seen) -> Data:
    """Check `x`, and `y` as targets of this loss."""
    validation.check_same_order(x=x, y=y, sample_weight=sample_weight)
    x = _table(model, x, seen)
    y = validation.in_order("y", y, seen.target_columns if len(seen.target_columns or ()) > 1 else None)
    rows, targets = validation.numeric_array("x", x), validation.numeric_array("y", y)
    if model.input_shape is not None:
        validation.check_row_shape(rows, model.input_shape)
    validation.check_same_length("y", targets, len(rows))
    validation.finite_range("y", targets, model.dtype, y)
    data = _inputs(model, rows, x, seen)
    data.columns = validation.column_names(y) or seen.target_columns
    checked = loss.for_columns(data.columns).checked(targets, sample_weight, model.output_shape(rows.shape[1:]))
    data.targets, data.weights = checked
    if data.weights is not None and not loss.by_rows:
        raise ValueError(f"{loss!r} cannot weight rows, because it overrides __call__. Write rows() instead.")
    return data


def check_fit_to_learn(model: Sequential, data: Data, seen: Seen) -> None:
    """Catch training inputs that are valid, but on a scale from which this model would learn little."""
    if max(map(abs, data.x_range)) > 1e4 and not data.centring and not np.can_cast(data.x.dtype, data.dtype):
        validation.check_digits_survive(data.x)
    if seen.x_range is None:
        first = next((layer for layer in model.in_turn() if layer.state() or not layer.built_in), None)
        if isinstance(first, Dense | Conv2D):
            validation.warn_if_unscaled_pixels(data.x_range, math.prod(data.x.shape[1:]))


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
