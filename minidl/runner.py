"""Running a plan over many rows: in chunks that fit the cache, on several threads, on either back end."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import ops
from minidl.intake import Data, Rows
from minidl.layers import Context
from minidl.ops.draws import Draws
from minidl.ops.threads import keep_freed_memory
from minidl.optimizers import Optimizer
from minidl.plan import Plan
from minidl.settings import whole

# The activations of one chunk: few enough for the cache, and enough to hide Python's cost, if there is any.
CHUNK_VALUES, REPLAYED_CHUNK_VALUES = 600_000, 240_000
MOST_LANES = 8


class Results:
    """Arrays with an entry for each row, filled chunk by chunk."""

    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
        self.arrays: list[np.ndarray] = []

    def put(self, start: int, pieces: list[np.ndarray]) -> None:
        """Store one chunk's results."""
        if not self.arrays:
            with self.lock:
                self.arrays = self.arrays or [np.empty((self.count, *p.shape[1:]), p.dtype) for p in pieces]
        for array, piece in zip(self.arrays, pieces, strict=True):
            array[start : start + len(piece)] = piece


class Runner:
    """Runs one plan. It stays valid while the layers' attributes and the parameters' arrays are the same."""

    def __init__(self, plan: Plan, compiled: bool) -> None:
        keep_freed_memory()
        self.plan, self.compiled = plan, compiled and plan.recordable
        self.run = self._runnable(plan)
        self._lane_plans = [(self.run, plan.learners)]
        self._replay = ops.recorder().StepReplay(plan, Context) if self.compiled and plan.training else None
        # A chunk reads all the weights, so it must be worth that; and NumPy's images need long runs of rows.
        self._weights = sum(parameter.value.size for parameter in plan.state)
        self._largest = max((parameter.value.size for parameter in plan.state), default=0)
        run = 8 if self.compiled else min(64, 4_000_000 / plan.row_values)
        self._fewest_rows = max(4 * self._weights / plan.row_values, run)

    def _runnable(self, plan: Plan) -> Callable[..., list[np.ndarray]]:
        return ops.recorder().Recorded(plan, Context) if self.compiled else plan.run

    def _chunks(self, count: int, is_replayed: bool = False) -> list[slice]:
        values = REPLAYED_CHUNK_VALUES if is_replayed else CHUNK_VALUES
        ideal = max(values / self.plan.row_values, self._fewest_rows)
        if count < math.sqrt(2) * ideal or not self.plan.rowwise:
            return [slice(0, count)]
        pieces = 2 ** round(math.log2(count / ideal))  # a power of two shares out evenly
        return _slices(count, -(-count // (8 * pieces)) * 8)

    def _lanes(self, count: int, is_replayed: bool = False) -> list[list[slice]]:
        """A batch's chunks, dealt into lanes.

        Each lane sums the gradients of its own chunks, and the lanes are added in order, so the result does
        not depend on how many threads there are or on which was first.
        """
        chunks = self._chunks(count, is_replayed)
        return [chunks[lane::MOST_LANES] for lane in range(min(len(chunks), MOST_LANES))]

    def infer(self, data: Data, rows: np.ndarray | None = None, batch_size: int | None = None) -> list[np.ndarray]:
        """The plan's results for these rows, or for all, in new arrays."""
        count = len(data.x if rows is None else rows)
        is_one_piece = batch_size is None and not self.plan.rowwise
        if is_one_piece and count * self.plan.row_values > 8 * CHUNK_VALUES and (halves := self.plan.split()):
            # A layer that must see all the rows at once need not make its neighbours hold them all too.
            front, rest = (Runner(plan, ops.compiled(data.dtype)) for plan in halves)
            (between,) = front.infer(Data(data.dtype, data.x, data.x_range, centring=data.centring), rows)
            targets = data.targets if rows is None or data.targets is None else data.targets[rows]
            return rest.infer(Data(data.dtype, between, data.x_range, targets))
        chunks = self._chunks(count) if batch_size is None else _slices(count, whole("batch_size", batch_size))
        arrays = [data.x] if data.targets is None else [data.x, data.targets]
        if self.compiled and len(chunks) == 1:
            return self.run(None, *[data.take(array, chunks[0] if rows is None else rows) for array in arrays])
        results = Results(count)

        def infer_chunk(index: int) -> None:
            chunk = chunks[index]
            taken = [data.take(array, chunk if rows is None else rows[chunk]) for array in arrays]
            results.put(chunk.start, self.run(Context(rng=0), *taken))

        if self.plan.rowwise:
            with ops.single_threaded_blas:  # even for one chunk: BLAS rounds differently on more threads
                ops.in_parallel(infer_chunk, len(chunks))
        else:
            with ops.blas_threads_for(chunks[0].stop * self._largest):
                for index in range(len(chunks)):
                    infer_chunk(index)
        return results.arrays

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Take a step for each row of `batches`, and return the plan's results, row by row."""
        size = batches.shape[1]
        if self._replay and self._replay.suits(lanes := self._lanes(size, is_replayed=True), optimizer):
            return self._replay.train(data, batches, lanes, optimizer, rng)
        results, lanes = Results(batches.size), self._lanes(size)
        with ops.single_threaded_blas if len(lanes) > 1 else ops.blas_threads_for(size * self._largest):
            for step, shares in enumerate(data.shares(batches)):
                self.accumulate(data, batches[step], shares, rng, results, step * size, lanes)
                optimizer.step_packed()
        return results.arrays

    def accumulate(
        self,
        data: Data,
        rows: np.ndarray,
        shares: np.ndarray,
        rng: np.random.Generator,
        results: Results,
        start: int = 0,
        lanes: list[list[slice]] | None = None,
    ) -> None:
        """Add one batch's gradients to the learners', and put its results at `start`."""
        lanes = lanes or self._lanes(len(rows))

        def learn(run: Callable[..., list[np.ndarray]], chunk: slice, uniform: Any = None) -> None:
            assert data.targets is not None
            ctx, picked = Context(self.plan.training, rng, uniform), _as_slice(rows[chunk])
            x, targets = data.take(data.x, picked), data.take(data.targets, picked)
            results.put(start + chunk.start, run(ctx, x, targets, shares[chunk]))

        if len(lanes) == 1:
            return learn(self.run, lanes[0][0])
        while len(self._lane_plans) < len(lanes):
            plan = self.plan.with_arrays(lambda p: (p.value, np.zeros(p.grad.shape, p.grad.dtype)))
            self._lane_plans.append((self._runnable(plan), plan.learners))
        draws = Draws(Context(rng=rng).uniform, len(rows))

        def run_lane(lane: int) -> None:
            run, learners = self._lane_plans[lane]
            for parameter in learners if lane else ():
                parameter.grad[...] = 0
            for chunk in lanes[lane]:
                learn(run, chunk, draws.for_chunk(chunk))

        ops.in_parallel(run_lane, len(lanes))
        for _, learners in self._lane_plans[1 : len(lanes)]:
            for parameter, stand_in in zip(self.plan.learners, learners, strict=True):
                parameter.grad += stand_in.grad


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _as_slice(rows: np.ndarray) -> Rows:
    """Consecutive row numbers as a slice, which takes no copy."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all() else rows
