"""Running a plan step by step, with a batch's chunks shared among threads."""

from collections.abc import Sequence

import numpy as np

from minidl.engine import step
from minidl.engine.chunks import Cutter, Draws, Results, slices
from minidl.engine.data import Arrays, Data
from minidl.engine.plan import Plan
from minidl.layers import Context
from minidl.layers.scopes import Pass
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Layout
from minidl.support import threads, whole
from minidl.support.allocator import keep_freed_memory
from minidl.support.lanes import dealt

#: NumPy copies strided arrays through a buffer if their runs are shorter than it. Its default of 8192 halves the speed.
BUFFER_VALUES = 1024


class Lane(Pass):
    """The passes of one thread, which add to gradients of its own. Those of lane 0 get the total."""

    def __init__(self, layouts: Sequence[Layout], number: int) -> None:
        super().__init__({})
        self.layouts, self.flats = layouts, []
        for layout in layouts:
            flat, views = layout.gradients(number)
            self.flats.append(flat)
            self.grads |= views


class Eager:
    """Calls the layers each time, so they may do anything. `work` may be given to replay single chunks instead."""

    def __init__(self, plan: Plan, is_compiled: bool = False) -> None:
        keep_freed_memory()
        self.plan, self.obstacle, self.cutter = plan, plan.obstacle, Cutter(plan, is_compiled)

    @np.errstate()  # which puts the buffer's size back
    def infer(self, data: Data, batch_size: int | None = None, work: step.Work = step.infer) -> Arrays:
        """The plan's results for the rows that count, in new arrays."""
        np.setbufsize(BUFFER_VALUES)
        plan, count = self.plan, len(data)
        chunks = self.cutter.chunks(count) if batch_size is None else slices(count, whole("batch_size", batch_size))
        if len(chunks) == 1:
            with threads.single_threaded_blas, Pass({}):
                found = work(plan, Context(rng=0), data.chunk(chunks[0]))
                return {name: np.array(array, order="C") for name, array in found.items()}
        results, draws = Results(count), Draws(Context(rng=0).uniform, count)

        def infer_chunk(index: int) -> None:
            ctx = Context(rng=index, uniform=draws.for_chunk(chunks[index]) if plan.rowwise else None)
            with Pass({}):
                results.put(chunks[index].start, work(plan, ctx, data.chunk(chunks[index])))

        if plan.rowwise:
            threads.in_parallel(infer_chunk, len(chunks))
        else:
            with threads.single_threaded_blas:
                for index in range(len(chunks)):
                    infer_chunk(index)
        return results.arrays

    @np.errstate()  # which puts the buffer's size back
    def train(
        self,
        data: Data,
        batches: np.ndarray,
        layouts: Sequence[Layout],
        optimizer: Optimizer | None,
        rng: np.random.Generator,
        learn: step.Work = step.learn,
    ) -> Arrays:
        """Take a step for each row of `batches`, which holds row numbers, and return the results row by row.

        The `layouts` hold the plan's learners. With no `optimizer`, their gradients are left in them.
        """
        np.setbufsize(BUFFER_VALUES)
        plan, size, results = self.plan, batches.shape[1], Results(batches.size)
        lanes = {Lane(layouts, number): chunks for number, chunks in enumerate(dealt(self.cutter.chunks(size)))}
        (first_lane, *other_lanes), flats = lanes, [lane.flats for lane in lanes]
        with threads.single_threaded_blas:
            # --8<-- [start:steps]
            for number, (rows, shares) in enumerate(zip(batches, data.shares(batches), strict=True)):
                if other_lanes:
                    found = self._learn_in_lanes(learn, lanes, data, rows, shares, rng)
                else:
                    with first_lane:
                        found = learn(plan, Context(plan.task.training, rng), data.batch(rows) | {"shares": shares})
                results.put(number * size, found)
                step.total_gradients(flats, shares, found.get("counted"))
                if optimizer:
                    optimizer.step_packed(plan.task.keeps_gradients)
            # --8<-- [end:steps]
        return results.arrays

    def _learn_in_lanes(
        self,
        learn: step.Work,
        lanes: dict[Lane, list[slice]],
        data: Data,
        rows: np.ndarray,
        shares: np.ndarray,
        rng: np.random.Generator,
    ) -> Arrays:
        results, draws, in_order = Results(len(rows)), Draws(Context(rng=rng).uniform, len(rows)), [*lanes]

        def run_lane(number: int) -> None:
            lane = in_order[number]
            for flat in lane.flats if number else ():  # by the thread that will have it in its cache
                flat.fill(0)
            for chunk in lanes[lane]:
                ctx = Context(self.plan.task.training, rng, draws.for_chunk(chunk))
                with lane:
                    results.put(chunk.start, learn(self.plan, ctx, data.batch(rows[chunk]) | {"shares": shares[chunk]}))

        threads.in_parallel(run_lane, len(lanes))
        return results.arrays
