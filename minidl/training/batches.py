"""How an epoch's rows are dealt into batches."""

from collections.abc import Iterator

import numpy as np

from minidl.engine.data import Data
from minidl.support import whole


class Batches:
    """Full batches of `size` rows, then what is left. With `lone_row_joins`, that is never a single row."""

    def __init__(self, data: Data, size: int | None, shuffle: bool, lone_row_joins: bool) -> None:
        self.data = data.weighed()
        self.size = len(data) if size is None else min(whole("batch_size", size), len(data))
        full, left = divmod(len(data), self.size)
        self.full = full - (left == 1 and lone_row_joins)
        self.steps = self.full + bool(left)
        self.shuffle = shuffle and self.steps > 1

    def epoch(self, rng: np.random.Generator) -> Iterator[tuple[Data, np.ndarray]]:
        """Runs of equal batches, as row numbers of shape (steps, size)."""
        order, end = rng.permutation(self.data.rows) if self.shuffle else self.data.rows, self.full * self.size
        return ((self.data, run) for run in (order[:end].reshape(-1, self.size), order[None, end:]) if run.size)
