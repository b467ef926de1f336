"""Running a plan in NumPy, step by step, with a batch's chunks shared among threads."""

import functools
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.engine import chunks
from minidl.engine.chunks import Cutter, Draws, Lanes, Results
from minidl.engine.data import Data, Rows
from minidl.engine.plan import Plan
from minidl.engine.step import Work, inference, training_step
from minidl.layers import Context, Parameter
from minidl.layers.recurrent import Recurrent
from minidl.layers.windows import Windowed, Windowed1D
from minidl.optimizers import Optimizer
from minidl.support import threads, whole
from minidl.support.allocator import keep_freed_memory

#: NumPy copies strided arrays through a buffer if their runs are shorter than it. Its default of 8192 halves the speed.
BUFFER_VALUES = 1024


class Eager:
    """An `Executor` that calls the layers each time, so they may do anything."""

    def __init__(self, plan: Plan) -> None:
        keep_freed_memory()
        self.plan, self.lane_plans, self.obstacle = plan, [plan], plan.obstacle
        self.cutter = Cutter(plan, _fewest_rows(plan))
        self.largest = max((parameter.value.size for parameter in plan.state), default=0)

    def call(self, work: Work, plan: Plan, ctx: Context, *arrays: np.ndarray) -> list[np.ndarray]:
        """Do some work on one chunk."""
        return work(plan, ctx, *arrays)

    def for_part(self, plan: Plan) -> Eager:
        """An executor for some of this one's layers."""
        return Eager(plan)

    @np.errstate()  # which puts the buffer's size back
    def infer(self, data: Data, batch_size: int | None = None) -> list[np.ndarray]:
        np.setbufsize(BUFFER_VALUES)
        count = len(data)
        is_large = count * self.plan.row_values > 8 * chunks.CHUNK_VALUES
        if batch_size is None and not self.plan.rowwise and is_large and (halves := self.plan.split()):
            # A layer that must see all the rows at once need not make its neighbours hold them all too.
            front, rest = map(self.for_part, halves)
            between, *added = front.infer(Data(data.dtype, data.x, data.x_range, data.centring, chosen=data.chosen))
            targets = data.targets if data.targets is None or data.chosen is None else data.targets[data.chosen]
            first, *others = rest.infer(Data(data.dtype, between, data.x_range, targets=targets))
            return [first] if targets is None else [sum(added, first), *others]
        cut = self.cutter.chunks(count) if batch_size is None else chunks.slices(count, whole("batch_size", batch_size))
        results, draws = Results(count), Draws(Context(rng=0).uniform, count)

        def infer_chunk(index: int) -> None:
            ctx = Context(rng=index, uniform=draws.for_chunk(cut[index]) if self.plan.rowwise else None)
            results.put(cut[index].start, self.call(inference, self.plan, ctx, *taken(data, cut[index])))

        if self.plan.rowwise:
            with threads.single_threaded_blas:  # even for one chunk: BLAS rounds differently on more threads
                threads.in_parallel(infer_chunk, len(cut))
        else:
            with threads.blas_threads_for(cut[0].stop * self.largest):
                for index in range(len(cut)):
                    infer_chunk(index)
        return results.arrays

    @np.errstate()  # which puts the buffer's size back
    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        np.setbufsize(BUFFER_VALUES)
        size = batches.shape[1]
        results, lanes = Results(batches.size), self.cutter.lanes(size)
        while len(self.lane_plans) < len(lanes):
            spares = [pack.views_of(pack.spare(len(self.lane_plans))) for pack in optimizer.packs]
            self.lane_plans.append(self.plan.with_arrays(functools.partial(_arrays_in_lane, ChainMap(*spares))))
        with threads.single_threaded_blas if len(lanes) > 1 else threads.blas_threads_for(size * self.largest):
            for step, shares in enumerate(data.shares(batches)):
                training_step(_Batch(self, data, batches[step], shares, lanes, optimizer, rng, results, step * size))
        return results.arrays


def _fewest_rows(plan: Plan) -> float:
    """How many rows a chunk needs to be quick in NumPy, as far as memory allows."""
    # Images need long runs of rows. A recurrent step needs large arrays, or threads only fight over Python's lock.
    for_steps = [32_000 / (part.blocks * part.units) for part in plan.parts if isinstance(part, Recurrent)]
    for_images = 64 * any(isinstance(part, Windowed | Windowed1D) for part in plan.parts)
    return max(min(for_images, 4e6 / plan.row_values), min(max(for_steps, default=0), 32e6 / plan.row_values))


@dataclass
class _Batch:
    """A `Batch` of arrays, whose results go at `start`."""

    executor: Eager
    data: Data
    rows: np.ndarray
    shares: np.ndarray
    lanes: Lanes
    optimizer: Optimizer
    rng: Any  # a dataclass would import the generators just to read their name
    results: Results
    start: int

    def in_chunks(self, learn: Work) -> None:
        plans = self.executor.lane_plans[: len(self.lanes)]
        if len(plans) == 1:
            return self._run(learn, plans[0], self.lanes[0][0], None)
        draws = Draws(Context(rng=self.rng).uniform, len(self.rows))

        def run_lane(lane: int) -> None:
            for chunk in self.lanes[lane]:
                self._run(learn, plans[lane], chunk, draws)

        threads.in_parallel(run_lane, len(plans))
        for plan in plans[1:]:
            for parameter, stand_in in zip(plans[0].learners, plan.learners, strict=True):
                parameter.grad += stand_in.grad
                stand_in.grad[...] = 0

    def _run(self, learn: Work, plan: Plan, chunk: slice, draws: Draws | None) -> None:
        ctx = Context(plan.task.training, self.rng, draws.for_chunk(chunk) if draws else None)
        data, rows = self.data, _as_slice(self.rows[chunk])
        arrays = data.take(data.x, rows), data.take(data.targets, rows), self.shares[chunk]
        self.results.put(self.start + chunk.start, self.executor.call(learn, plan, ctx, *arrays))

    def update(self) -> None:
        for pack in self.optimizer.packs if self.executor.plan.task.keeps_gradients else ():
            pack.kept_gradients[...] = pack.flat[1]
        self.optimizer.step_packed()


def _arrays_in_lane(grads: Mapping[Parameter, np.ndarray], parameter: Parameter) -> tuple[np.ndarray, np.ndarray]:
    return parameter.value, grads[parameter] if parameter in grads else np.zeros_like(parameter.grad)


def taken(data: Data, chunk: slice) -> list[np.ndarray]:
    """The inputs, and the targets if there are any, for a chunk of the rows that count."""
    rows = chunk if data.chosen is None else data.chosen[chunk]
    return (
        [data.take(data.x, rows)]
        if data.targets is None
        else [data.take(each, rows) for each in (data.x, data.targets)]
    )


def _as_slice(rows: np.ndarray) -> Rows:
    """Consecutive row numbers as a slice, which takes no copy."""
    first, last = int(rows[0]), int(rows[-1])
    return slice(first, last + 1) if last - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all() else rows
