"""Recording the work on one chunk, or a whole training step, and feeding the tape real arrays."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.engine.chunks import Draws, Lanes, Results
from minidl.engine.data import Data
from minidl.engine.plan import Plan
from minidl.engine.step import Work, training_step
from minidl.fast import PerStep, Symbol, Tape, TraceError, gather
from minidl.layers import Context, Parameter
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Pack
from minidl.support import Shape

AHEAD_VALUES = 2_000_000  # the most that is converted or drawn ahead of the steps that use it


class _NoGenerator(np.random.Generator):
    """Stands for `ctx.rng` in a recording, which would otherwise replay one draw for ever."""

    def __getattribute__(self, name: str) -> Any:
        raise TraceError("ctx.rng, in place of ctx.uniform or ctx.normal")


def _context(plan: Plan, draws: Draws, chunk: slice) -> Context:
    return Context(plan.task.training, _NoGenerator(np.random.PCG64(0)), draws.for_chunk(chunk))


def _on_tape(plan: Plan, tape: Tape, grads: dict[Parameter, Any]) -> Plan:
    """The plan with symbols for parameters. Gradients other than `grads` are never read, so never computed."""
    return plan.with_arrays(lambda p: (tape.existing(p.value), grads[p] if p in grads else tape.new(p.grad.shape)))


def _views(packs: Sequence[Pack], flats: Sequence[Any]) -> dict[Parameter, Any]:
    return {p: view for pack, flat in zip(packs, flats, strict=True) for p, view in pack.views_of(flat).items()}


class ChunkTape:
    """Some work on arrays of these shapes.

    Its tape takes those arrays, the gradients of any `packs`, the random draws and the results. With no packs, it
    adds to the learners' own gradients.
    """

    def __init__(self, work: Work, plan: Plan, shapes: list[Shape], packs: Sequence[Pack] = ()) -> None:
        self.tape = tape = Tape()
        draws, symbols = Draws(tape.argument, shapes[0][0]), [tape.argument(shape) for shape in shapes]
        flats = [tape.argument((pack.size,)) for pack in packs]
        grads = _views(packs, flats) if packs else {p: tape.existing(p.grad) for p in plan.learners}
        results: list[Any] = work(_on_tape(plan, tape, grads), _context(plan, draws, slice(0, draws.rows)), *symbols)
        self.draws, self.results = [draw.shape for draw in draws.made], [tape.result(each) for each in results]
        tape.finish()

    def run(self, ctx: Context | None, arrays: Sequence[np.ndarray], missing: int = 0) -> list[np.ndarray]:
        """The work's results, in new arrays. The tape may be for more rows, of which these are `missing`."""
        rows, results = len(arrays[0]), [np.empty(shape, np.float32) for shape in self.results]
        if self.draws:
            uniform = (ctx or Context(rng=0)).uniform
            arrays = [*arrays, *(uniform((rows, *shape[1:]) if missing else shape) for shape in self.draws)]
        if missing:
            arrays = [np.concatenate([array, array[:missing]]) for array in arrays]
        self.tape.run([*arrays, *results])
        return [result[:rows].copy() for result in results] if missing else results


class _SymbolicBatch:
    """A `Batch` of symbols. Its tape takes x, targets, row numbers, shares, draws, results and per-step scalars."""

    def __init__(self, plan: Plan, optimizer: Optimizer, targets_shape: Shape, lanes: Lanes) -> None:
        self.plan, self.optimizer, self.lanes, size = plan, optimizer, lanes, targets_shape[0]
        self.tape = tape = Tape()
        self.sources = [(tape.argument(()), shape) for shape in (plan.task.input_shape, targets_shape[1:])]
        *self.numbers, self.shares = (tape.argument((size,)) for _ in range(3))
        self.draws, self.results = Draws(tape.argument, size), Results(size, lambda shape, _: tape.argument(shape))

    def in_chunks(self, learn: Work) -> None:
        tape, packs = self.tape, self.optimizer.packs
        totals = [tape.existing(pack.flat[1]) for pack in packs]
        if len(self.lanes) == 1:  # then threads share each large call
            plan, chunk = _on_tape(self.plan, tape, _views(packs, totals)), self.lanes[0][0]
            return self.results.put(0, learn(plan, _context(plan, self.draws, chunk), *self._arrays(chunk)))
        # Each lane adds up gradients of its own. The first has the real ones.
        names = [("replayed", lane) for lane in range(1, len(self.lanes))]  # `Eager` expects its own to be zeros
        spares = [[tape.existing(pack.spare(name)) for pack in packs] for name in names]
        recording = functools.cache(lambda *shapes: ChunkTape(learn, self.plan, [*shapes], packs))
        for tape.lane, (chunks, flats) in enumerate(zip(self.lanes, [totals, *spares], strict=True)):
            for flat in flats if tape.lane else ():  # by the thread that will have it in its cache
                flat[...] = 0
            for chunk in chunks:
                arrays = self._arrays(chunk)
                recorded = recording(*[array.shape for array in arrays])
                draws = [*map(self.draws.for_chunk(chunk), recorded.draws)]
                results = [tape.new(shape) for shape in recorded.results]
                tape.include(recorded.tape, [*arrays, *flats, *draws, *results])
                self.results.put(chunk.start, results)
        tape.lane = None
        for total, *others in zip(totals, *spares, strict=True):
            for other in others:
                total += other

    def _arrays(self, chunk: slice) -> list[Any]:
        x, targets = (
            gather(source, numbers[chunk], (chunk.stop - chunk.start, *shape))
            for (source, shape), numbers in zip(self.sources, self.numbers, strict=True)
        )
        return [x, targets, self.shares[chunk]]

    def update(self) -> None:
        for pack in self.optimizer.packs if self.plan.task.keeps_gradients else ():
            self.tape.existing(pack.kept_gradients)[...] = self.tape.existing(pack.flat[1])
        groups: list[Any] = [self._group(pack) for pack in self.optimizer.packs]
        self.optimizer.apply(groups)

    def _group(self, pack: Pack) -> tuple[list[list[Symbol]], PerStep, PerStep]:
        rate = PerStep(lambda ahead: ahead[0] * pack.lr_scale)
        step = PerStep(lambda ahead: ahead[1] + pack.memories[0].steps)
        return [[self.tape.existing(row) for row in pack.flat]], rate, step


def _is_readable(rows: Any) -> bool:
    """Whether the kernels can gather from it as it is."""
    is_plain = isinstance(rows, np.ndarray) and rows.flags.c_contiguous and rows.flags.aligned
    return is_plain and rows.dtype == np.float32 and len(rows) < 2**31


class StepTape:
    """A whole step, from gathering the rows to the update, for batches whose targets have this shape."""

    def __init__(self, plan: Plan, optimizer: Optimizer, targets_shape: Shape, lanes: Lanes) -> None:
        batch = _SymbolicBatch(plan, optimizer, targets_shape, lanes)
        training_step(batch)
        self.tape, self.results = batch.tape, [result.shape for result in batch.results.arrays]
        *self.draw_starts, self.drawn = itertools.accumulate([0, *(draw.size for draw in batch.draws.made)])
        self.tape.finish()

    def run(self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator) -> list[np.ndarray]:
        """As `Executor.train`."""
        results = [np.empty((len(batches), *shape), np.float32) for shape in self.results]
        converted = sum(each.size // len(each) for each in (data.x, data.targets) if not _is_readable(each))
        values = self.drawn + batches.shape[1] * (converted + 1)
        for first in range(0, len(batches), at_once := max(1, AHEAD_VALUES // values)):
            some = batches[first : first + at_once]
            count, rows = len(some), some.ravel()
            sources = [
                (each, rows) if _is_readable(each) else (data.take(each, rows), np.arange(len(rows)))
                for each in (data.x, data.targets)
            ]
            draws = rng.random((count, self.drawn), np.float32)
            moving = [
                *(numbers.astype(np.int32).reshape(count, -1) for _, numbers in sources),
                data.shares(some),
                *(draws[:, start:] for start in self.draw_starts),
                *(result[first:] for result in results),
            ]
            if self.tape.per_step:
                ahead = np.array(optimizer.rates(count)), np.arange(1, count + 1)
                scalars = np.array([each.evaluate(ahead) for each in self.tape.per_step], np.float32)
                moving.append(scalars.T.copy())
            strides, done = [0, 0, *(array.strides[0] for array in moving)], 0
            while steps := optimizer.until_flush(count - done):
                self.tape.run([*(each for each, _ in sources), *(each[done:] for each in moving)], steps, strides)
                optimizer.advance(steps)
                done += steps
        return [result.reshape(-1, *result.shape[2:]) for result in results]
