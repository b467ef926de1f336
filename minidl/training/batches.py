"""How an epoch is dealt into batches. Each kind yields runs of equal batches, as row numbers (steps, size)."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from minidl.engine.data import Data
from minidl.engine.streams import Stream
from minidl.support import whole

Runs = Iterator[tuple[Data, np.ndarray]]


class Batches:
    """Full batches of `size` rows, then what is left. With `lone_row_joins`, that is never a single row."""

    def __init__(self, data: Data, size: int | None, shuffle: bool, lone_row_joins: bool) -> None:
        self.data = data.weighed()
        self.size = len(data) if size is None else min(whole("batch_size", size), len(data))
        full, left = divmod(len(data), self.size)
        self.full = full - (left == 1 and lone_row_joins)
        self.steps: int | None = self.full + bool(left)
        self.shuffle = shuffle and self.size < len(data) and self.steps != 1

    def epoch(self, rng: np.random.Generator) -> Runs:
        """One pass over the rows."""
        order, end = rng.permutation(self.data.rows) if self.shuffle else self.data.rows, self.full * self.size
        return ((self.data, run) for run in (order[:end].reshape(-1, self.size), order[None, end:]) if run.size)


class StreamedBatches:
    """A stream's own batches. Their weights are scaled by the mean weight of all the rows so far."""

    def __init__(self, stream: Stream, must_count: bool, lone_row_joins: bool) -> None:
        self.stream, self.lone_row_joins = stream, lone_row_joins
        self.size, self.steps = len(stream.first), stream.length()
        self.weight, self.rows = 0.0, 0
        if self.steps is None and must_count:
            stream.needs_restart("the count of its batches", "Or give the schedule steps= in place of epochs=.")
            self.steps = sum(1 for _ in stream.pieces())

    def epoch(self, rng: np.random.Generator) -> Runs:
        """One pass over the stream."""
        for data in _with_lone_rows_joined(self.stream.pieces()) if self.lone_row_joins else self.stream.pieces():
            self.weight += len(data) if data.weights is None else data.weights.sum()
            self.rows += len(data)
            yield data.weighed(self.weight / self.rows), data.rows[None]


def _with_lone_rows_joined(pieces: Iterator[Data]) -> Iterator[Data]:
    held = _joined(next(pieces))  # a copy, since a stream may fill the same arrays again
    for data in pieces:
        if 1 in (len(held), len(data)) and held.x.shape[1:] == data.x.shape[1:]:
            held = _joined(held, data)
        else:
            data = _joined(data)
            yield held
            held = data
    yield held


def _joined(*pieces: Data) -> Data:
    x, targets = np.concatenate([each.x[:] for each in pieces]), np.concatenate([each.targets for each in pieces])
    weights = [np.ones(len(each)) if each.weights is None else each.weights for each in pieces]
    return dataclasses.replace(pieces[0], x=x, targets=targets, weights=np.concatenate(weights))
