"""`Data`: a user's arrays once they are checked."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.engine.seen import Seen
from minidl.layers import Standardize
from minidl.support.validation import Range

Rows = slice | np.ndarray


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
    #: The names of the targets' columns.
    columns: list[str] | None = None
    #: The numbers of the rows that count, or None for all.
    chosen: np.ndarray | None = None
    #: `(x, y, sample_weight)` as the user gave them.
    given: tuple[Any, ...] = ()
    #: What a model will have seen once it trains on this.
    seen: Seen | None = None

    def __len__(self) -> int:
        return len(self.x if self.chosen is None else self.chosen)

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the rows that count."""
        return np.arange(len(self.x)) if self.chosen is None else self.chosen

    def only(self, rows: np.ndarray | None) -> Data:
        """The same arrays, of which these rows count."""
        return dataclasses.replace(self, chosen=rows)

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

    def for_layers(self, rows: Rows = slice(None)) -> np.ndarray:
        """Some rows of `x` for the layers themselves, of which the first may do its own narrowing."""
        return self.x[rows].astype(np.float64) if self.centring else self.take(self.x, rows)

    def weighed(self) -> Data:
        """With the weights scaled so that the rows that count have a mean weight of 1."""
        if self.weights is None:
            return self
        return dataclasses.replace(self, weights=self.weights / self.weights[self.rows].mean())

    def shares(self, batches: np.ndarray) -> np.ndarray:
        """Each row's share of its batch's loss, for row numbers of shape (batches, size).

        A batch's shares need not sum to 1. If they did, a small batch would lose what the weights say.
        """
        if self.weights is None:
            return np.full(batches.shape, 1 / batches.shape[1], self.dtype)
        return (self.weights[batches] / batches.shape[1]).astype(self.dtype)

    def mean_loss(self, rows: Rows, losses: np.ndarray) -> float:
        """The weighted mean of these rows' losses."""
        if self.weights is None:
            return float(losses.mean(dtype=np.float64))
        weights = self.weights[rows]
        return float((weights * losses).sum() / (weights.sum() or 1))
