"""SciPy's sparse matrices, as rows that are taken a few at a time: made dense, or as a list of their entries."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

DENSEST = 1 / 32  # in rows that are any fuller, a product with all their zeros is the quicker
MOST_COLUMNS = 2**24  # that float32 tells apart


def is_sparse(values: Any) -> bool:
    """Whether this is one of SciPy's sparse matrices or arrays."""
    return hasattr(values, "tocsr")


def without_duplicates(values: Any) -> Any:
    """A sparse matrix as CSR that stores each cell once, with the value of `toarray()`. Anything else as it is."""
    if not is_sparse(values):
        return values
    matrix = values.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()  # it may be the user's own
        matrix.sum_duplicates()
    return matrix


class SparseRows:
    """Has the shape and the row indexing of the dense array that it stands for."""

    #: If the model takes `entries`, about how many a row has.
    filled = 0

    def __init__(self, matrix: Any) -> None:
        self.shape, self.ndim, self.dtype = matrix.shape, len(matrix.shape), matrix.dtype
        if self.ndim != 2:
            raise ValueError(f"Sparse input must be (rows, features), but its shape is {self.shape}.")
        self.matrix, self.size = without_duplicates(matrix), self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.dense(rows, self.dtype)

    def dense(self, rows: slice | np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Some rows, converted while they are still sparse."""
        is_all = isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1)  # SciPy is slow to slice
        return (self.matrix if is_all else self.matrix[rows]).astype(dtype, copy=False).toarray()

    def prefer_entries(self) -> None:
        """Set `filled`, if so few are that it pays."""
        if self.matrix.nnz <= DENSEST * self.size and self.shape[1] <= MOST_COLUMNS:
            self.filled = _rounded_up(self.matrix.nnz / len(self))

    def entries(self, rows: slice | np.ndarray, dtype: DTypeLike, starts: ArrayLike = (0,)) -> np.ndarray:
        """The row, the column and the value of each entry in some rows, as an array of `(rows, room, 3)`.

        Each group of rows, from one of `starts` to the next, counts its rows from 0 and shares their room, so that one
        long row costs no more than its entries. Room that is left over has zeros.
        """
        matrix, starts = self.matrix[rows], np.asarray(starts)
        count = matrix.shape[0]
        heights, sizes = np.diff(starts, append=count), np.diff(matrix.indptr[starts], append=matrix.nnz)
        room = _rounded_up((sizes / heights).max())
        row_numbers = np.repeat(np.arange(count) - np.repeat(starts, heights), np.diff(matrix.indptr))
        places = np.arange(matrix.nnz) + np.repeat(starts * room - matrix.indptr[starts], sizes)
        entries = np.zeros((count * room, 3), dtype)
        entries[places, 0], entries[places, 1], entries[places, 2] = row_numbers, matrix.indices, matrix.data
        return entries.reshape(count, room, 3)

    def position(self, stored: int) -> tuple[int, int]:
        """The row and the column of one of the stored values."""
        return int(np.searchsorted(self.matrix.indptr, stored, "right")) - 1, int(self.matrix.indices[stored])


def _rounded_up(count: float) -> int:
    """To a power of two, so that few recordings serve all batches."""
    return 1 << (max(math.ceil(count), 1) - 1).bit_length()
