"""How an epoch is dealt into batches, and those into bursts of about a quarter of a second.

Within a burst Python has little to do. Between bursts `fit` shows progress and lets a Ctrl-C through.
"""

import dataclasses
import time
import weakref
from collections.abc import Iterator

import numpy as np

from minidl.engine.data import Data
from minidl.engine.plan import Plan
from minidl.engine.streams import Stream
from minidl.support import whole

BURST_SECONDS = 0.25
#: Data, and some equal batches of it as row numbers, (steps, size).
type Bursts = Iterator[tuple[Data, np.ndarray]]
#: How many steps fill a burst, for each plan and batch size. A later `fit` need not find that out again.
_lengths: weakref.WeakKeyDictionary[Plan, dict[int, int]] = weakref.WeakKeyDictionary()


class Batches:
    """Full batches of `size` rows, then what is left. If the plan mixes rows, that is never a single row."""

    def __init__(self, data: Data, size: int | None, shuffle: bool, plan: Plan) -> None:
        self.data, self.lengths = data.weighed(), _lengths.setdefault(plan, {})
        self.size = len(data) if size is None else min(whole("batch_size", size), len(data))
        full, left = divmod(len(data), self.size)
        self.full = full - (left == 1 and plan.mixes_rows)
        self.steps: int | None = self.full + bool(left)
        self.shuffle = shuffle and self.size < len(data) and self.steps != 1

    def epoch(self, rng: np.random.Generator) -> Bursts:
        """One pass over the rows."""
        order, end = rng.permutation(self.data.rows) if self.shuffle else self.data.rows, self.full * self.size
        waiting = order[:end].reshape(-1, self.size)
        while len(waiting):
            count, began = min(self.lengths.get(self.size, 1), len(waiting)), time.perf_counter()
            yield self.data, waiting[:count]
            self.lengths[self.size] = max(1, int(count * BURST_SECONDS / (time.perf_counter() - began + 1e-6)))
            waiting = waiting[count:]
        if end < len(order):
            yield self.data, order[None, end:]


class StreamedBatches:
    """A stream's own batches. Their weights are scaled by the mean weight of all the rows so far."""

    def __init__(self, stream: Stream, must_count: bool, plan: Plan) -> None:
        self.stream, self.lone_row_joins = stream, plan.mixes_rows
        self.size, self.steps = len(stream.first), stream.length()
        self.weight, self.rows = 0.0, 0
        if self.steps is None and must_count:
            stream.needs_restart("the count of its batches", "Or give steps_per_epoch=, or the schedule steps=.")
            self.steps = sum(1 for _ in stream.pieces())

    def epoch(self, rng: np.random.Generator) -> Bursts:
        """One pass over the stream."""
        for data in _with_lone_rows_joined(self.stream.pieces()) if self.lone_row_joins else self.stream.pieces():
            self.weight += len(data) if data.weights is None else data.weights.sum()
            self.rows += len(data)
            yield data.weighed(self.weight / self.rows), data.rows[None]


def _with_lone_rows_joined(pieces: Iterator[Data]) -> Iterator[Data]:
    held = None
    for data in map(Data.copy, pieces):
        if held and 1 in (len(held), len(data)) and _row_shapes(held) == _row_shapes(data):
            data = _joined(held, data)
        elif held:
            yield held
        held = data
    if held:
        yield held


def _row_shapes(data: Data) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in data.arrays.items()}


def _joined(first: Data, second: Data) -> Data:
    def weights(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray:
        return np.concatenate(
            [np.ones(len(first)) if one is None else one, np.ones(len(second)) if other is None else other]
        )

    arrays = {name: np.concatenate([array[:], second.arrays[name][:]]) for name, array in first.arrays.items()}
    outputs = {
        key: own._replace(of_rows=weights(own.of_rows, second.outputs[key].of_rows))
        for key, own in first.outputs.items()
    }
    return dataclasses.replace(first, arrays=arrays, weights=weights(first.weights, second.weights), outputs=outputs)
