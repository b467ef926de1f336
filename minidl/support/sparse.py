"""SciPy's sparse matrices, as rows that are made dense only a few at a time."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike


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

    def position(self, stored: int) -> tuple[int, int]:
        """The row and the column of one of the stored values."""
        return int(np.searchsorted(self.matrix.indptr, stored, "right")) - 1, int(self.matrix.indices[stored])
