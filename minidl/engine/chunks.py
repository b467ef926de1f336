"""Cutting a batch into chunks that fit the cache, in such a way that no result depends on the threads."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.engine.data import Arrays
from minidl.engine.plan import Plan
from minidl.layers import Layer
from minidl.support import Shape

# The activations of one chunk: few enough for the cache, and enough to hide Python's cost, if there is any.
CHUNK_VALUES, REPLAYED_CHUNK_VALUES = 600_000, 140_000
MOST_CHUNK_VALUES, LARGE_ROW = 16_000_000, 200_000


class Cutter:
    """Cuts batches for one plan."""

    def __init__(self, plan: Plan, is_compiled: bool) -> None:
        self.plan = plan
        if plan.rowwise:
            values, weights = plan.row_values, sum(parameter.stored.size for parameter in plan.state)
            self.fewest_rows = max(
                min(4 * weights, MOST_CHUNK_VALUES) / values,  # a chunk reads all the weights, so must be worth that
                8 if values < LARGE_ROW else 1,  # products like eight rows, unless one of ours is many of theirs
                *(part.fewest_rows(values, is_compiled) for part in plan.parts if isinstance(part, Layer)),
            )

    def chunks(self, count: int, is_replayed: bool = False) -> list[slice]:
        """The chunks of `count` rows."""
        if count == 1 or not self.plan.rowwise:
            return [slice(0, count)]
        ideal = max((REPLAYED_CHUNK_VALUES if is_replayed else CHUNK_VALUES) / self.plan.row_values, self.fewest_rows)
        if count < math.sqrt(2) * ideal:
            return [slice(0, count)]
        size = -(-count // 2 ** round(math.log2(count / ideal)))  # a power of two shares out evenly
        # Whole tiles of rows are quickest, so long as the last chunk is not left much shorter than the others.
        extra = next(-size % tile for tile in (8, 4, 2, 1) if -size % tile <= size // 16)
        return slices(count, size + extra)


def slices(count: int, size: int) -> list[slice]:
    """`count` rows, `size` at a time."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


class Results:
    """Named arrays with an entry for each of `count` rows, made by `new(shape, dtype)` and filled chunk by chunk."""

    def __init__(self, count: int, new: Callable[[Shape, Any], Any] = np.empty) -> None:
        self.count, self.new, self.lock = count, new, threading.Lock()
        self.arrays: Arrays = {}

    def put(self, start: int, pieces: Arrays) -> None:
        """Store one chunk's results."""
        for name, piece in pieces.items():
            with self.lock:
                if name not in self.arrays:
                    self.arrays[name] = self.new((self.count, *piece.shape[1:]), piece.dtype)
            self.arrays[name][start : start + len(piece)][...] = piece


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
