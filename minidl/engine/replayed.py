"""Running a plan on the compiled kernels: once on symbols, which records a tape, and then from the tape."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.engine.chunks import Cutter
from minidl.engine.data import Data
from minidl.engine.eager import Eager, taken
from minidl.engine.fingerprints import Fingerprint, contents
from minidl.engine.plan import Plan
from minidl.engine.step import Work, inference
from minidl.engine.tapes import ChunkTape, StepTape
from minidl.layers import Context
from minidl.optimizers import Optimizer
from minidl.support import Configurable, Shape, is_ours, threads

MOST_CHUNKS = 64  # a batch with more gains nothing from one tape, and is replayed chunk by chunk
KEPT_CHUNK_TAPES, KEPT_STEP_BYTES = 256, 100_000_000
#: What an optimizer changes at every step, or gives the tape anew.
_COUNTS = ("steps", "position", "steps_per_epoch", "memory", "packs", "_packed", "_lr")


class Replayed(Eager):
    """An `Executor` that replays whole steps with no Python in between or, where it cannot, single chunks.

    What cannot be recorded at all runs in NumPy, and `report` is told why.
    """

    def __init__(self, plan: Plan, report: Callable[[str], None], fingerprint: Fingerprint) -> None:
        super().__init__(plan)
        self.cutter, self.report, self.fingerprint = Cutter(plan), report, fingerprint
        #: A recording that failed is kept as its cause.
        self.chunk_tapes: dict[tuple[Any, ...], ChunkTape | str] = {}
        self.step_tapes: dict[Shape, StepTape | str] = {}
        self.recorded_for: Any = None

    def for_part(self, plan: Plan) -> Eager:
        return Replayed(plan, self.report, self.fingerprint)

    def call(self, work: Work, plan: Plan, ctx: Context | None, *arrays: np.ndarray) -> list[np.ndarray]:
        rows = len(arrays[0])
        # Sizes are rounded up to three significant bits, so that a server meets few of them.
        missing = -rows % (1 << rows.bit_length() - 3) if work is inference and rows > 8 and plan.rowwise else 0
        key = plan, rows + missing, arrays[1:] and arrays[1].shape[1:]
        if (tape := self.chunk_tapes.get(key)) is None:
            if len(self.chunk_tapes) > KEPT_CHUNK_TAPES:
                self.chunk_tapes = {}
            shapes = [(rows + missing, *array.shape[1:]) for array in arrays]
            tape = self.chunk_tapes[key] = _recording(ChunkTape, work, plan, shapes)
            self.fingerprint.excuse()
        if not isinstance(tape, str):
            return tape.run(ctx, arrays, missing)
        with threads.single_threaded_blas if ctx is None else contextlib.nullcontext():
            results = work(plan, ctx or Context(rng=0), *arrays)  # if the fault is not the tracer's, this raises
        self._fell_back(tape)
        return [np.array(result) for result in results]

    def infer(self, data: Data, batch_size: int | None = None) -> list[np.ndarray]:
        if batch_size is None and self.plan.rowwise and len(chunks := self.cutter.chunks(len(data))) == 1:
            return self.call(inference, self.plan, None, *taken(data, chunks[0]))  # as a server's requests are
        return super().infer(data, batch_size)

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        tape = self._step_tape(optimizer, (batches.shape[1], *data.targets.shape[1:]))
        if isinstance(tape, StepTape):
            return tape.run(data, batches, optimizer, rng)
        results = super().train(data, batches, optimizer, rng)
        if tape:
            self._fell_back(tape)
        return results

    def _step_tape(self, optimizer: Optimizer, shape: Shape) -> StepTape | str | None:
        if not optimizer.traceable:
            return None
        settings = [value for name, value in vars(optimizer).items() if name not in _COUNTS]
        wanted = optimizer.packs, settings if is_ours(type(optimizer)) else contents(settings)
        if self.recorded_for is None or wanted != self.recorded_for[0] or not self.recorded_for[1].matches():
            self.recorded_for, self.step_tapes = (wanted, Fingerprint([], [optimizer])), {}
        if shape not in self.step_tapes:
            lanes = self.cutter.lanes(shape[0], is_replayed=True)
            if sum(map(len, lanes)) > MOST_CHUNKS:
                return None
            # A stream may bring batches of any size. A tape takes about a byte for each value that it handles.
            if sum(size * self.plan.row_values + 50_000 for size, *_ in self.step_tapes) > KEPT_STEP_BYTES:
                self.step_tapes = {}
            self.step_tapes[shape] = _recording(StepTape, self.plan, optimizer, shape, lanes)
            self.fingerprint.excuse()
            self.recorded_for[1].excuse()
        return self.step_tapes[shape]

    def _fell_back(self, cause: str) -> None:
        self.obstacle = cause
        self.report(cause)


def trial_obstacle(plan: Plan) -> str | None:
    """What keeps the layers' two passes from being recorded, found with no data."""

    def both_passes(plan: Plan, ctx: Context, x: np.ndarray) -> list[np.ndarray]:
        plan.backward(outputs := plan.forward(x, ctx), ctx)
        return [outputs]

    tape = _recording(ChunkTape, both_passes, plan, [(2, *plan.task.input_shape)])
    return tape if isinstance(tape, str) else None


def _recording[Recording](kind: Callable[..., Recording], *arguments: Any) -> Recording | str:
    """A tape, or whose code kept it from being recorded."""
    try:
        return kind(*arguments)
    except Exception as error:  # code that is given symbols may fail in any way
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [frame.f_locals.get(name) for frame in frames for name in frame.f_code.co_varnames[:1]]
        parts = [type(owner) for owner in owners if issubclass(type(owner), Configurable)]
        culprit = ([part for part in parts if not is_ours(part)] or parts or [Plan])[-1].__name__
        return f"{culprit} uses what cannot be recorded ({' '.join(str(error).split()) or repr(error)})"
