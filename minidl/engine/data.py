"""`Data`: a user's arrays once they are checked, and what a model has `Seen` of them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.layers import Standardize
from minidl.losses.weighting import Weights
from minidl.support import real, trees
from minidl.support.sparse import SparseRows
from minidl.support.trees import Tree
from minidl.support.validation import BLOCK_VALUES, Range

Rows = slice | np.ndarray
#: By name, arrays or symbols with an entry for each row.
type Arrays = dict[str, Any]
#: Every model shuffles alike, so that one built on another's layers is not validated on rows that they trained on.
SPLIT_SEED = 20_250_101


@dataclass(slots=True)
class Data:
    """The arrays are not copied. Rows are converted to `dtype` only as they are taken."""

    dtype: np.dtype
    #: All that a step takes rows from: `x`, `targets` and `weights`, or the members of trees of them.
    arrays: Arrays
    input_shape: Tree
    x_range: Range
    #: How many values `x` has.
    size: int = 0
    #: The range of the inputs that the model has been trained on.
    trained_range: Range | None = None
    #: The first layer, if its mean must be taken off `x` before `x` is narrowed to `dtype`.
    centring: Standardize | None = None
    #: Those of the rows in the loss as a whole, and those in the figures of each output.
    weights: np.ndarray | None = None
    outputs: dict[str, Weights] = dataclasses.field(default_factory=dict)
    #: The shape of one row of the model's outputs, if there are targets. With an objective, that of the targets.
    output_shape: Tree = ()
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
    #: How many steps the user's sequences have, if `rounding` has added more.
    real_length: int | None = None

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())) if self.chosen is None else self.chosen)

    @property
    def x(self) -> Tree:
        """The inputs, in their own form."""
        return trees.gathered("x", self.input_shape, self.arrays)

    @property
    def x_shape(self) -> Tree:
        """With the rows, for messages."""
        return trees.mapped(lambda array: array.shape, self.x)

    @property
    def filled(self) -> int:
        """If the model takes `x` as `SparseRows.entries`, about how many a row has."""
        return getattr(self.arrays.get("x"), "filled", 0)

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the rows that count."""
        return np.arange(len(self)) if self.chosen is None else self.chosen

    def blocks(self, fewest: int = 1) -> Iterator[slice]:
        """Runs of the rows that count, small enough to work on however many there are."""
        step = max(fewest, BLOCK_VALUES // trees.size(self.input_shape))
        return (slice(start, start + step) for start in range(0, len(self), step))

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

    def with_inputs(self, x: Tree) -> Data:
        """The targets of the rows that count, for other inputs."""
        rest = {name: array[self.rows] for name, array in self.arrays.items() if not name.startswith("x")}
        arrays, shapes = trees.named("x", x) | rest, trees.row_shapes(x)
        return dataclasses.replace(self, arrays=arrays, input_shape=shapes, centring=None, chosen=None)

    def copy(self) -> Data:
        """With arrays of its own, since a stream may fill the same ones again."""
        return dataclasses.replace(self, arrays=copy.deepcopy(self.arrays))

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
            if array.filled:
                return array.entries(rows, self.dtype)
            picked = array.dense(rows, array.dtype if self.centring else self.dtype)
        elif isinstance(rows, slice):
            picked = array[rows]
            picked.setflags(write=False)
        else:  # take() is the quicker, but would first copy the whole of an array that is not plain
            picked = array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
        if self.centring and array is self.arrays["x"]:
            mean = self.centring.mean.stored
            picked = (picked.reshape(-1, len(mean)) - mean).reshape(picked.shape)
        return np.ascontiguousarray(picked if picked.flags.aligned else picked.copy(), self.dtype)

    def in_turn(self, batches: np.ndarray, chunks: list[slice]) -> tuple[Data, np.ndarray]:
        """The rows of these batches, with `x` as the entries of each of their chunks, and the batches' new numbers."""
        rows, numbers = batches.ravel(), np.arange(batches.size).reshape(batches.shape)
        x = self.arrays["x"].entries(rows, self.dtype, numbers[:, [chunk.start for chunk in chunks]].ravel())
        arrays = {name: x if name == "x" else self.take(array, rows) for name, array in self.arrays.items()}
        weights = None if self.weights is None else self.weights[rows]
        return dataclasses.replace(self, arrays=arrays, weights=weights, chosen=None), numbers

    def for_layers(self, rows: Rows = slice(None)) -> Tree:
        """Some rows of `x` for the layers themselves, of which the first may do its own narrowing."""
        if self.centring or self.filled:
            return self.x[rows].astype(np.float64 if self.centring else self.dtype)
        return trees.mapped(lambda array: self.take(array, rows), self.x)

    def weighed(self, unit: float | None = None) -> Data:
        """With the weights counted in this unit, which is by default the mean weight of the rows that count."""
        if self.weights is None and unit in (None, 1):
            return self
        weights = np.ones(len(self)) if self.weights is None else self.weights
        return dataclasses.replace(self, weights=weights / (unit or float(weights[self.rows].mean())))

    def shares(self, batches: np.ndarray) -> np.ndarray:
        """Each row's share of its batch's loss, for row numbers of shape (batches, size).

        A batch's shares need not sum to 1. If they did, a small batch would lose what the weights say.
        """
        if self.weights is None:
            return np.full(batches.shape, 1 / batches.shape[1], self.dtype)
        return (self.weights[batches] / batches.shape[1]).astype(self.dtype)

    def weights_of(self, rows: Rows, results: Arrays, key: str = "") -> np.ndarray | None:
        """These rows' weights in the figures of one output, less any part that is padding; or None if all are 1."""
        weights, counted = (
            self.outputs[key].of_rows if key in self.outputs else self.weights,
            results.get("counted" + key),
        )
        if counted is None:
            return None if weights is None else weights[rows]
        return counted.astype(np.float64) if weights is None else weights[rows] * counted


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
    #: The columns of the tables in a tuple or a dict, under names such as `x['facts']`.
    of_members: dict[str, list[str]] | None = None

    def columns_of(self, member: str) -> list[str] | None:
        """Those that this member was trained with, if it was a table."""
        return (self.of_members or {}).get(member)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Seen:
        """From what `_asdict` gave."""
        match {"of_members": None} | fields:
            case {
                "columns": None | list() as columns,
                "target_columns": None | list() as target_columns,
                "x_range": None | [float(), float()] as x_range,
                "split": None | int() | "tail" as split,
                "of_members": None | dict() as of_members,
            } if not isinstance(split, int) or split >= 0:
                return cls(columns, target_columns, x_range and (x_range[0], x_range[1]), split, of_members)
        raise ValueError("its record of the training data is damaged")

    def after(self, data: Data) -> Seen:
        """What a model that has seen this will have seen once it trains on `data`."""
        seen, ends = data.seen or self, (*data.x_range, *(self.x_range or ()))
        return Seen(seen.columns, seen.target_columns, (min(ends), max(ends)), seen.split, seen.of_members)

    def split_rows(self, count: int, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the training rows and of the validation rows."""
        held = round(count * real("validation_split", fraction, below=1))
        if not 0 < held < count:
            raise ValueError(f"validation_split={fraction} of {count} rows leaves one side with no rows.")
        is_shuffled = isinstance(self.split, int)
        order = np.random.default_rng(int(self.split or 0)).permutation(count) if is_shuffled else np.arange(count)
        return np.sort(order[:-held]), np.sort(order[-held:])
