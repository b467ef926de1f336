"""Running a plan on the compiled kernels: once on symbols, which records a tape, and then from the tape."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidl.engine.chunks import Cutter
from minidl.engine.data import Data
from minidl.engine.eager import Eager, taken
from minidl.engine.plan import Plan
from minidl.engine.step import Work, inference
from minidl.engine.tapes import ChunkTape, StepTape
from minidl.layers import Context
from minidl.optimizers import Optimizer
from minidl.support import Shape

MOST_CHUNKS = 32  # each is recorded separately, so a batch with more is replayed chunk by chunk
KEPT_CHUNK_TAPES, KEPT_STEP_BYTES = 256, 100_000_000


class Replayed(Eager):
    """An `Executor` that replays whole steps with no Python in between or, where it cannot, single chunks."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.cutter = Cutter(plan, 8)
        self.chunk_tapes: dict[tuple[Any, ...], ChunkTape] = {}
        self.step_tapes: dict[Shape, StepTape] = {}
        self.recorded_for: Any = None

    def for_part(self, plan: Plan) -> Eager:
        return Replayed(plan)

    def call(self, work: Work, plan: Plan, ctx: Context | None, *arrays: np.ndarray) -> list[np.ndarray]:
        rows = len(arrays[0])
        # Sizes are rounded up to three significant bits, so that a server meets few of them.
        if work is inference and rows > 8 and (missing := -rows % (1 << rows.bit_length() - 3)):
            padded = [np.concatenate([array, array[:missing]]) for array in arrays]
            return [result[:rows].copy() for result in self.call(work, plan, ctx, *padded)]
        key = plan, arrays[0].shape, arrays[1:] and arrays[1].shape
        if (tape := self.chunk_tapes.get(key)) is None:
            if len(self.chunk_tapes) > KEPT_CHUNK_TAPES:
                self.chunk_tapes = {}
            tape = self.chunk_tapes[key] = ChunkTape(work, plan, [array.shape for array in arrays])
        return tape.run(ctx, arrays)

    def infer(self, data: Data, batch_size: int | None = None) -> list[np.ndarray]:
        if batch_size is None and len(chunks := self.cutter.chunks(len(data))) == 1:  # as a server's requests are
            return self.call(inference, self.plan, None, *taken(data, chunks[0]))
        return super().infer(data, batch_size)

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        shape = (batches.shape[1], *data.targets.shape[1:])
        lanes = self.cutter.lanes(shape[0], is_replayed=True)
        if not optimizer.traceable or sum(map(len, lanes)) > MOST_CHUNKS:
            return super().train(data, batches, optimizer, rng)
        wanted = type(optimizer), optimizer.settings() | {"lr": None}, optimizer.packs
        if wanted != self.recorded_for:
            self.recorded_for, self.step_tapes = wanted, {}
        if shape not in self.step_tapes:
            # A stream may bring batches of any size. A tape takes about a byte for each value that it handles.
            if sum(size * self.plan.row_values + 50_000 for size, *_ in self.step_tapes) > KEPT_STEP_BYTES:
                self.step_tapes = {}
            self.step_tapes[shape] = StepTape(self.plan, optimizer, shape, lanes)
        return self.step_tapes[shape].run(data, batches, optimizer, rng)
