"""`Data`: a user's arrays once they are checked, and what a model has `Seen` of them."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.layers import Standardize
from minidl.support import Shape, real
from minidl.support.sparse import SparseRows
from minidl.support.validation import Range

Rows = slice | np.ndarray
#: Every model shuffles alike, so that one built on another's layers is not validated on rows that they trained on.
SPLIT_SEED = 20_250_101


@dataclass
class Data:
    """The arrays are not copied. Rows are converted to `dtype` only as they are taken."""

    dtype: np.dtype
    x: np.ndarray
    x_range: Range
    #: The first layer, if its mean must be taken off `x` before `x` is narrowed to `dtype`.
    centring: Standardize | None = None
    targets: Any = None
    weights: np.ndarray | None = None
    weight_unit: float = 1.0
    #: The shape of one row of the model's outputs, if there are targets.
    output_shape: Shape = ()
    #: The names of the targets' columns.
    columns: list[str] | None = None
    #: The numbers of the rows that count, or None for all.
    chosen: np.ndarray | None = None
    #: `(x, y, sample_weight)` as the user gave them.
    given: tuple[Any, ...] = ()
    #: What a model will have seen once it trains on this, but for `x_range`.
    seen: Seen | None = None

    def __len__(self) -> int:
        return len(self.x if self.chosen is None else self.chosen)

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the rows that count."""
        return np.arange(len(self.x)) if self.chosen is None else self.chosen

    @property
    def first(self) -> Data:
        """Like `pieces` and `checked_by`, this lets arrays stand wherever a `Stream` does."""
        return self

    def pieces(self) -> Iterator[Data]:
        """All of it, as one piece."""
        yield self

    def checked_by(self, check: Callable[..., Data]) -> Data:
        """The same rows for another model."""
        return check(*self.given).only(self.chosen)

    def only(self, rows: np.ndarray | None) -> Data:
        """The same arrays, of which these rows count."""
        return dataclasses.replace(self, chosen=rows)

    def take(self, array: np.ndarray, rows: Rows) -> np.ndarray:
        """Some rows of `x` or `targets` as a plain array, which is read-only if it is the user's memory."""
        if isinstance(array, SparseRows):
            picked = array.dense(rows, array.dtype if self.centring else self.dtype)
        elif isinstance(rows, slice):
            picked = array[rows]
            picked.setflags(write=False)
        else:  # take() is the quicker, but would first copy the whole of an array that is not plain
            picked = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        if self.centring and array is self.x:
            mean = self.centring.mean.value
            picked = (picked.reshape(-1, len(mean)) - mean).reshape(picked.shape)
        return np.ascontiguousarray(picked if picked.flags.aligned else picked.copy(), self.dtype)

    def for_layers(self, rows: Rows = slice(None)) -> np.ndarray:
        """Some rows of `x` for the layers themselves, of which the first may do its own narrowing."""
        return self.x[rows].astype(np.float64) if self.centring else self.take(self.x, rows)

    def weighed(self, unit: float | None = None) -> Data:
        """With the weights counted in this unit, which is by default the mean weight of the rows that count."""
        if self.weights is None and unit in (None, 1):
            return self
        weights = np.ones(len(self.x)) if self.weights is None else self.weights
        unit = unit or float(weights[self.rows].mean())
        return dataclasses.replace(self, weights=weights / unit, weight_unit=unit)

    def shares(self, batches: np.ndarray) -> np.ndarray:
        """Each row's share of its batch's loss, for row numbers of shape (batches, size).

        A batch's shares need not sum to 1. If they did, a small batch would lose what the weights say.
        """
        if self.weights is None:
            return np.full(batches.shape, 1 / batches.shape[1], self.dtype)
        return (self.weights[batches] / batches.shape[1]).astype(self.dtype)

    def weights_of(self, rows: Rows) -> np.ndarray | None:
        """These rows' weights as they were given, or None if all are 1."""
        return None if self.weights is None else self.weights[rows] * self.weight_unit


def mean_loss(losses: np.ndarray, weights: np.ndarray | None) -> float:
    """The weighted mean of some rows' losses."""
    if weights is None:
        return float(losses.sum(dtype=np.float64)) / len(losses)
    return float((weights * losses).sum() / (weights.sum() or 1))


@dataclass(frozen=True)
class Seen:
    """What a model remembers of its training data, to catch later mistakes. It is saved with the model."""

    columns: list[str] | None = None
    target_columns: list[str] | None = None
    x_range: Range | None = None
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

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        order = (
            np.random.default_rng(self.split).permutation(count) if isinstance(self.split, int) else np.arange(count)
        )
        return np.sort(order[:-held]), np.sort(order[-held:])
