"""`Data`: a user's arrays once they are checked, and what a model has `Seen` of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.layers import Standardize
from minidl.support import Shape, real
from minidl.support.sparse import SparseRows
from minidl.support.validation import Range

Rows = slice | np.ndarray
#: By name, arrays or symbols with an entry for each row.
type Arrays = dict[str, Any]
#: Every model shuffles alike, so that one built on another's layers is not validated on rows that they trained on.
SPLIT_SEED = 20_250_101


@dataclass(slots=True)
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
    #: The weights of the positions within each row, and how many positions a row of weight 1 stands for.
    position_weights: np.ndarray | None = None
    positions: int = 1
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
    #: False if only running the model can show whether its layers take rows of this shape.
    shape_is_checked: bool = True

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

    def with_arrays(self, arrays: Arrays) -> Data:
        """With these in the place of its `arrays`."""
        x, targets, weights = arrays["x"], arrays.get("targets"), arrays.get("weights")
        return dataclasses.replace(self, x=x, targets=targets, position_weights=weights)

    def with_inputs(self, x: np.ndarray) -> Data:
        """The targets of the rows that count, for other inputs."""
        rest = {name: array[self.rows] for name, array in self.arrays.items() if name != "x"}
        return dataclasses.replace(self.with_arrays(rest | {"x": x}), centring=None, chosen=None)

    def copy(self) -> Data:
        """With arrays of its own, since a stream may fill the same ones again."""
        return self.with_arrays(copy.deepcopy(self.arrays))

    @property
    def arrays(self) -> Arrays:
        """All that a step takes rows from."""
        if self.targets is None:
            return {"x": self.x}
        weights = {} if self.position_weights is None else {"weights": self.position_weights}
        return {"x": self.x, "targets": self.targets} | weights

    def chunk(self, chunk: slice) -> Arrays:
        """Some of the rows that count."""
        rows = chunk if self.chosen is None else self.chosen[chunk]
        return {name: self.take(array, rows) for name, array in self.arrays.items()}

    def batch(self, rows: np.ndarray) -> Arrays:
        """The rows that have these numbers. Consecutive ones take no copy."""
        first, last = int(rows[0]), int(rows[-1])
        is_run = last - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all()
        return {
            name: self.take(array, slice(first, last + 1) if is_run else rows) for name, array in self.arrays.items()
        }

    def take(self, array: np.ndarray, rows: Rows) -> np.ndarray:
        """Some rows of one of `arrays` as a plain array, which is read-only if it is the user's memory."""
        if isinstance(array, SparseRows):
            picked = array.dense(rows, array.dtype if self.centring else self.dtype)
        elif isinstance(rows, slice):
            picked = array[rows]
            picked.setflags(write=False)
        else:  # take() is the quicker, but would first copy the whole of an array that is not plain
            picked = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        if self.centring and array is self.x:
            mean = self.centring.mean.stored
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

    def weights_of(self, rows: Rows, results: Arrays) -> np.ndarray | None:
        """These rows' weights as they were given, less any part that is padding; or None if all are 1."""
        weights, counted = (
            None if self.weights is None else self.weights[rows] * self.weight_unit,
            results.get("counted"),
        )
        if counted is None:
            return weights
        return counted.astype(np.float64) if weights is None else weights * counted


def mean_loss(losses: np.ndarray, weights: np.ndarray | None) -> float:
    """The weighted mean of some rows' losses."""
    if weights is None:
        return float(losses.sum(dtype=np.float64)) / len(losses)
    return float((weights * losses).sum() / (weights.sum() or 1))


class Seen(NamedTuple):
    """What a model remembers of its training data, to catch later mistakes. It is saved with the model."""

    columns: list[str] | None = None
    target_columns: list[str] | None = None
    x_range: Range | None = None
    #: What fixes the validation split: a seed to shuffle by, or "tail".
    split: int | str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Seen:
        """From what `_asdict` gave."""
        match fields:
            case {
                "columns": None | list() as columns,
                "target_columns": None | list() as target_columns,
                "x_range": None | [float(), float()] as x_range,
                "split": None | int() | "tail" as split,
            } if not isinstance(split, int) or split >= 0:
                return cls(columns, target_columns, x_range and (x_range[0], x_range[1]), split)
        raise ValueError("its record of the training data is damaged")

    def after(self, data: Data) -> Seen:
        """What a model that has seen this will have seen once it trains on `data`."""
        seen, ends = data.seen or self, (*data.x_range, *(self.x_range or ()))
        return Seen(seen.columns, seen.target_columns, (min(ends), max(ends)), seen.split)

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        is_shuffled = isinstance(self.split, int)
        order = np.random.default_rng(int(self.split or 0)).permutation(count) if is_shuffled else np.arange(count)
        return np.sort(order[:-held]), np.sort(order[-held:])
