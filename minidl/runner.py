"""Running a plan over many rows: in chunks that fit the cache, on several threads, on either back end."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from minidl import ops
from minidl.intake import Data, Rows
from minidl.layers import Context
from minidl.ops.threads import keep_freed_memory
from minidl.optimizers import Optimizer
from minidl.plan import Plan
from minidl.settings import Shape, whole

CHUNK_VALUES = 600_000  # the activations of one chunk: enough to hide Python's cost, few enough for the cache
MOST_LANES = 8


class Draws:
    """One batch's random numbers. Each draw is made once for all its rows, whichever chunk asks first."""

    def __init__(self, rng: Generator, rows: int) -> None:
        self.rng, self.rows, self.lock = rng, rows, threading.Lock()
        self.made: list[np.ndarray] = []

    def for_chunk(self, chunk: slice) -> Callable[[Shape], np.ndarray]:
        """The `uniform` function of this chunk's context."""
        numbers = itertools.count()

        def uniform(shape: Shape) -> np.ndarray:
            number = next(numbers)
            with self.lock:
                if number == len(self.made):
                    self.made.append(self.rng.random((self.rows, *shape[1:]), np.float32))
            return self.made[number][chunk]

        return uniform


class Runner:
    """Runs one plan. It stays valid while the layers' attributes and the parameters' arrays are the same."""

    def __init__(self, plan: Plan, compiled: bool) -> None:
        keep_freed_memory()
        self.plan, self.compiled = plan, compiled and plan.recordable
        self.run = self._runnable(plan)
        self._lanes = [(self.run, plan.learners)]
        self._replay = ops.recorder().StepReplay(plan, Context) if self.compiled and plan.training else None
        # Each chunk reads all the weights, so it must be large enough to be worth that.
        weights = sum(parameter.value.size for parameter in plan.state)
        self._chunk_rows = max(16, max(CHUNK_VALUES, 4 * weights) // plan.row_values)

    def _runnable(self, plan: Plan) -> Callable[..., list[np.ndarray]]:
        return ops.recorder().Recorded(plan, Context) if self.compiled else plan.run

    def _chunks(self, count: int, size: int | None = None) -> list[slice]:
        if size is None:
            if count <= self._chunk_rows or not self.plan.rowwise:
                return [slice(0, count)]
            pieces = 2 * -(-count // (2 * self._chunk_rows))  # an even number shares out better
            size = -(-count // (8 * pieces)) * 8
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def infer(
        self, data: Data, rows: np.ndarray | None = None, batch_size: int | None = None
    ) -> list[np.ndarray]:
        """The plan's results for these rows, or for all, in new arrays."""
        count = len(data.x if rows is None else rows)
        chunks = self._chunks(count, None if batch_size is None else whole("batch_size", batch_size))
        arrays = [data.x] if data.targets is None else [data.x, data.targets]
        if self.compiled and len(chunks) == 1:
            return self.run(
                None, *[data.take(array, chunks[0] if rows is None else rows) for array in arrays]
            )
        results = Results(count)

        def infer_chunk(index: int) -> None:
            chunk = chunks[index]
            taken = [data.take(array, chunk if rows is None else rows[chunk]) for array in arrays]
            results.put(chunk, self.run(Context(rng=0), *taken))

        if self.plan.rowwise:
            # Always held, since BLAS may round differently on another number of threads.
            with ops.single_threaded_blas:
                ops.in_parallel(infer_chunk, len(chunks))
        else:
            for index in range(len(chunks)):
                infer_chunk(index)
        return results.arrays

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: Generator
    ) -> list[np.ndarray]:
        """Take a step for each row of `batches`, and return the plan's results, row by row."""
        steps, size = batches.shape
        if self._replay is not None and self._replay.suits(size, optimizer):
            return self._replay.train(data, batches, optimizer, rng)
        results, chunks = Results(batches.size), self._chunks(size)
        with ops.single_threaded_blas if len(chunks) > 1 else contextlib.nullcontext():
            for start, rows, shares in zip(
                range(0, steps * size, size), batches, data.shares(batches), strict=True
            ):
                self.accumulate(data, rows, shares, rng, results, start, chunks)
                optimizer.step(self.plan.learners)
        return results.arrays

    def accumulate(
        self,
        data: Data,
        rows: np.ndarray,
        shares: np.ndarray,
        rng: Generator,
        results: "Results",
        start: int = 0,
        chunks: list[slice] | None = None,
    ) -> None:
        """Add one batch's gradients to the learners', and put its results at `start`."""
        chunks = chunks or self._chunks(len(rows))

        def learn(run: Callable[..., list[np.ndarray]], chunk: slice, uniform: Any = None) -> None:
            assert data.targets is not None
            ctx, picked = Context(self.plan.training, rng, uniform), _as_slice(rows[chunk])
            arrays = run(ctx, data.take(data.x, picked), data.take(data.targets, picked), shares[chunk])
            results.put(slice(start + chunk.start, start + chunk.stop), arrays)

        if len(chunks) == 1:
            return learn(self.run, chunks[0])
        # Each lane sums the gradients of its own chunks, and the lanes are added in order,
        # so the result does not depend on how many threads there are or which was first.
        lanes, draws = self._first_lanes(min(len(chunks), MOST_LANES)), Draws(rng, len(rows))

        def run_lane(lane: int) -> None:
            run, learners = lanes[lane]
            for parameter in learners if lane else ():
                parameter.grad[...] = 0
            for chunk in chunks[lane :: len(lanes)]:
                learn(run, chunk, draws.for_chunk(chunk))

        ops.in_parallel(run_lane, len(lanes))
        for _, learners in lanes[1:]:
            for parameter, stand_in in zip(self.plan.learners, learners, strict=True):
                parameter.grad += stand_in.grad

    def _first_lanes(self, count: int) -> list[Any]:
        while len(self._lanes) < count:
            plan = self.plan.with_arrays(lambda p: (p.value, np.zeros(p.grad.shape, p.grad.dtype)))
            self._lanes.append((self._runnable(plan), plan.learners))
        return self._lanes[:count]


class Results:
    """Arrays with an entry for each row, filled chunk by chunk."""

    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
        self.arrays: list[np.ndarray] = []

    def put(self, rows: slice, pieces: list[np.ndarray]) -> None:
        """Store one chunk's results."""
        with self.lock:
            self.arrays = self.arrays or [np.empty((self.count, *p.shape[1:]), p.dtype) for p in pieces]
        for array, piece in zip(self.arrays, pieces, strict=True):
            array[rows] = piece


def _as_slice(rows: np.ndarray) -> Rows:
    """Consecutive row numbers as a slice, which takes no copy."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all() else rows
