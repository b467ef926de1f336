"""Whole training steps, from gathering the rows to the update, replayed with no Python in between."""

import itertools
from typing import Any

import numpy as np

from minidl.fast import primitives
from minidl.fast.recording import on_tape
from minidl.fast.symbols import PerStep, Symbol
from minidl.fast.tape import Tape
from minidl.fast.vectors import LANES
from minidl.ops.draws import Draws
from minidl.settings import Shape

MOST_CHUNKS = 32  # each is recorded separately, so a batch with more is left to the runner's loop
KEPT_BYTES = 100_000_000
AHEAD_VALUES = 2_000_000  # the most that is converted or drawn ahead of the steps that use it


class _Step:
    """One step on a tape, which takes: x, row numbers, targets, shares, draws, results, per-step scalars."""

    def __init__(
        self, plan: Any, context: type, optimizer: Any, targets_shape: Shape, lanes: list[list[slice]]
    ) -> None:
        self.tape, self.size = Tape(), targets_shape[0]
        self.draws = Draws(self.tape.argument, self.size)
        self.results: list[Symbol] = []
        tape, packs = self.tape, optimizer.packs
        x, rows, targets, shares = map(tape.argument, [(), (self.size,), targets_shape, (self.size,)])
        # Each lane adds up gradients of its own. The first has the real ones.
        lane_grads = [[pack.flat[1] if lane == 0 else pack.zeros(1)[0] for pack in packs] for lane in range(len(lanes))]
        for lane, (chunks, flats) in enumerate(zip(lanes, lane_grads, strict=True)):
            tape.lane = lane if len(lanes) > 1 else None
            grads = {p: g for pack, flat in zip(packs, flats, strict=True) for p, g in pack.views_of(flat).items()}
            symbolic = on_tape(plan, tape, grads)
            for chunk in chunks:
                taken = primitives.gather(x, rows[chunk], (chunk.stop - chunk.start, *plan.input_shape))
                ctx = context(True, None, self.draws.for_chunk(chunk))
                self._store(chunk, symbolic.run(ctx, taken, targets[chunk], shares[chunk]))
        tape.lane = None
        for total, *others in zip(*[map(tape.existing, flats) for flats in lane_grads], strict=True):
            for other in others:
                total += other
                other[...] = 0
        optimizer.apply([self._group(pack) for pack in packs])
        tape.finish()

    def _store(self, chunk: slice, pieces: list[Symbol]) -> None:
        self.results = self.results or [self.tape.argument((self.size, *piece.shape[1:])) for piece in pieces]
        for result, piece in zip(self.results, pieces, strict=True):
            result[chunk][...] = piece

    def _group(self, pack: Any) -> tuple[list[list[Symbol]], PerStep, PerStep]:
        rate = PerStep(lambda ahead: ahead[0] * pack.lr_scale)
        step = PerStep(lambda ahead: ahead[1] + pack.memories[0].steps)
        return [[self.tape.existing(row) for row in pack.flat]], rate, step


class StepReplay:
    """Trains one plan. It records a step for each batch size, and again when the optimizer changes."""

    def __init__(self, plan: Any, context: type) -> None:
        self.plan, self.context = plan, context
        self.recorded_for: Any = None
        self.steps: dict[Shape, _Step] = {}

    def suits(self, lanes: list[list[slice]], optimizer: Any) -> bool:
        """Whether steps on batches that are split like this can be replayed."""
        return optimizer.built_in and sum(map(len, lanes)) <= MOST_CHUNKS

    def _step(self, optimizer: Any, targets_shape: Shape, lanes: list[list[slice]]) -> _Step:
        wanted = type(optimizer), optimizer.settings() | {"lr": None}, optimizer.packs
        if wanted != self.recorded_for:
            self.recorded_for, self.steps = wanted, {}
        if targets_shape not in self.steps:
            # A stream may bring batches of any size. A tape takes about a byte for each value that it handles.
            if sum(step.size * self.plan.row_values + 50_000 for step in self.steps.values()) > KEPT_BYTES:
                self.steps = {}
            self.steps[targets_shape] = _Step(self.plan, self.context, optimizer, targets_shape, lanes)
        return self.steps[targets_shape]

    def train(
        self, data: Any, batches: np.ndarray, lanes: list[list[slice]], optimizer: Any, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """As `Runner.train`."""
        size, x = batches.shape[1], data.x
        step = self._step(optimizer, (size, *data.targets.shape[1:]), lanes)
        results = [np.empty((len(batches), *result.shape), np.float32) for result in step.results]
        in_place = x.dtype == np.float32 and x.flags.c_contiguous and x.flags.aligned and len(x) < 2**31
        *draw_starts, drawn = itertools.accumulate([0, *(draw.size for draw in step.draws.made)])
        at_once = max(1, AHEAD_VALUES // (drawn + size * (data.targets[0].size + (0 if in_place else x[0].size))))
        for first in range(0, len(batches), at_once):
            some = batches[first : first + at_once]
            count, rows = len(some), some.ravel()
            source, numbers = (x, rows) if in_place else (data.take(x, rows), np.arange(len(rows)))
            draws = rng.random((count, drawn), np.float32)
            moving = [
                numbers.astype(np.int32).reshape(count, -1),
                data.take(data.targets, rows).reshape(count, -1),
                data.shares(some),
                *(draws[:, start:] for start in draw_starts),
                *(result[first:] for result in results),
            ]
            if step.tape.per_step:
                ahead = np.array(optimizer.rates(count)), np.arange(1, count + 1)
                scalars = np.array([each.evaluate(ahead) for each in step.tape.per_step], np.float32)
                moving.append(scalars.T.repeat(LANES, axis=1))
            step.tape.run([source, *moving], count, [0, *(array.strides[0] for array in moving)])
            optimizer.advance(count)
        return [result.reshape(-1, *result.shape[2:]) for result in results]
