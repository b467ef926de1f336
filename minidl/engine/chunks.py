"""Cutting a batch into chunks that fit the cache, in such a way that no result depends on the threads."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.engine.plan import Plan
from minidl.layers.recurrent import Recurrent
from minidl.support import Shape

# The activations of one chunk: few enough for the cache, and enough to hide Python's cost, if there is any.
CHUNK_VALUES, REPLAYED_CHUNK_VALUES = 600_000, 140_000
MOST_CHUNK_VALUES, LARGE_ROW, MOST_LANES = 16_000_000, 200_000, 8
#: Chunks dealt into lanes. Each lane sums the gradients of its own chunks, and the lanes are added in order.
Lanes = list[list[slice]]


class Cutter:
    """Cuts batches for one plan, into chunks of at least `fewest_rows`."""

    def __init__(self, plan: Plan, fewest_rows: float = 1) -> None:
        weights = sum(parameter.value.size for parameter in plan.state)
        self.plan = plan
        # Products like eight rows or more, unless one row of the batch is many of theirs, as a long sequence is.
        for_products = 8 if plan.row_values < LARGE_ROW else 1
        if any(isinstance(part, Recurrent) for part in plan.parts):
            for_products = 16  # it reads its weights again at every step
        # A chunk reads all the weights, so it must be worth that.
        self.fewest_rows = max(min(4 * weights, MOST_CHUNK_VALUES) / plan.row_values, fewest_rows, for_products)

    def chunks(self, count: int, is_replayed: bool = False) -> list[slice]:
        """The chunks of `count` rows."""
        ideal = max((REPLAYED_CHUNK_VALUES if is_replayed else CHUNK_VALUES) / self.plan.row_values, self.fewest_rows)
        if count < math.sqrt(2) * ideal or not self.plan.rowwise:
            return [slice(0, count)]
        size = -(-count // 2 ** round(math.log2(count / ideal)))  # a power of two shares out evenly
        # Whole tiles of rows are quickest, so long as the last chunk is not left much shorter than the others.
        return slices(count, next(size + extra for unit in (8, 4, 2, 1) if (extra := -size % unit) <= size // 16))

    def lanes(self, count: int, is_replayed: bool = False) -> Lanes:
        """Those chunks, dealt into lanes."""
        chunks = self.chunks(count, is_replayed)
        return [chunks[lane::MOST_LANES] for lane in range(min(len(chunks), MOST_LANES))]


def slices(count: int, size: int) -> list[slice]:
    """`count` rows, `size` at a time."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Results:
    """Arrays with an entry for each of `count` rows, made by `new(shape, dtype)` and filled chunk by chunk."""

    def __init__(self, count: int, new: Callable[[Shape, Any], Any] = np.empty) -> None:
        self.count, self.new, self.lock = count, new, threading.Lock()
        self.arrays: list[Any] = []

    def put(self, start: int, pieces: list[Any]) -> None:
        """Store one chunk's results."""
        if not self.arrays:
            with self.lock:
                self.arrays = self.arrays or [self.new((self.count, *p.shape[1:]), p.dtype) for p in pieces]
        for array, piece in zip(self.arrays, pieces, strict=True):
            array[start : start + len(piece)][...] = piece


class Draws:
    """One batch's random numbers. Each is made once by `draw(shape)` for all its rows, whichever chunk asks first."""

    def __init__(self, draw: Callable[[Shape], Any], rows: int) -> None:
        self.draw, self.rows, self.lock = draw, rows, threading.Lock()
        self.made: list[Any] = []

    def for_chunk(self, chunk: slice) -> Callable[[Shape], Any]:
        """The `uniform` function of this chunk's context."""
        numbers, is_all = itertools.count(), chunk == slice(0, self.rows)

        def uniform(shape: Shape) -> Any:
            number = next(numbers)
            with self.lock:
                if number == len(self.made):
                    self.made.append(self.draw(shape if is_all else (self.rows, *shape[1:])))
            return self.made[number] if is_all else self.made[number][chunk]

        return uniform
