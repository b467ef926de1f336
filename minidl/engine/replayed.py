"""Running a plan on the compiled kernels: once on symbols, which records a tape, and then from the tape."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.engine import step
from minidl.engine.data import Arrays, Data
from minidl.engine.eager import Eager
from minidl.engine.plan import Plan
from minidl.engine.tapes import ChangesItselfError, ChunkTape, Recorder, Shapes, StepTape, shapes_of
from minidl.layers import Context
from minidl.layers.scopes import current
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Layout
from minidl.support import Configurable, is_ours, trees
from minidl.support.lanes import dealt

MOST_CHUNKS = 64  # a batch with more gains nothing from one tape, and is replayed chunk by chunk
MOST_ROUNDED = 512  # rows. A larger batch takes about as long as its own recording.
KEPT_CHUNK_TAPES, KEPT_STEP_BYTES = 256, 100_000_000


class Replayed:
    """Has `Eager`'s methods. It replays whole steps with no Python in between or, where it cannot, single chunks.

    What cannot be recorded at all runs in NumPy, and `report` is told why.
    """

    def __init__(self, plan: Plan, report: Callable[[str], None]) -> None:
        self.plan, self.report, self.obstacle = plan, report, plan.obstacle
        self.eager, self.recorder, self.lock = Eager(plan, is_compiled=True), Recorder(plan), threading.RLock()
        #: A recording that failed is kept as its cause.
        self.chunk_tapes: dict[Any, ChunkTape | str] = {}
        self.step_tapes: dict[Shapes, StepTape | str] = {}
        #: By the number of rows, those that need no asking and serve a whole `predict`.
        self.whole: dict[int, tuple[ChunkTape, int]] = {}
        self.recorded_for: Any = None

    def infer(self, data: Data, batch_size: int | None = None) -> Arrays:
        count = len(data)
        if batch_size is None and (count in self.whole or len(self.eager.cutter.chunks(count)) == 1):
            batch = data.chunk(slice(count))  # as a server's requests are
            tape, missing = self.whole.get(count) or self._chunk_tape(step.infer, batch, (), {})
            if not isinstance(tape, str):
                if not (tape.listings or self.plan.loss or data.filled):
                    self.whole[count] = tape, missing
                if not _has_refused(results := tape.run(None, batch, (), missing)):
                    return results
        return self.eager.infer(data, batch_size, self._by_chunks(step.infer))

    def train(
        self,
        data: Data,
        batches: np.ndarray,
        layouts: Sequence[Layout],
        optimizer: Optimizer | None,
        rng: np.random.Generator,
    ) -> Arrays:
        tape, size, whole = None, batches.shape[1], (data, batches)
        if optimizer and optimizer.traceable:
            if data.filled:
                whole = data.in_turn(batches, self.eager.cutter.chunks(size, is_replayed=True))
            elif size == len(data) <= MOST_ROUNDED:  # as in `train_step` or a stream, whose next may be any size
                size += self._missing(size)
            tape = self._step_tape(optimizer, whole[0], size)
        if not (optimizer and isinstance(tape, StepTape)):
            results = self.eager.train(data, batches, layouts, optimizer, rng, self._by_chunks(step.learn, layouts))
            self._fell_back(tape)
            return results
        if len(batches) == 1 or not _reads_steps(tape):
            return tape.run(*whole, optimizer, rng)
        steps = [self.train(data, rows[None], layouts, optimizer, rng) for rows in batches]
        return {name: np.concatenate([each[name] for each in steps]) for name in steps[0]}

    def _by_chunks(self, work: step.Work, layouts: Sequence[Layout] = ()) -> step.Work:
        """`work`, replayed if it can be. It serves one call, in which the user's code is asked once."""
        asked: dict[Any, ChunkTape | str] = {}

        def replay(plan: Plan, ctx: Context, batch: Arrays) -> Arrays:
            tape, missing = self._chunk_tape(work, batch, layouts, asked)
            if not isinstance(tape, str):
                results = tape.run(ctx, batch, getattr(current.get(), "flats", ()), missing)
                if not _has_refused(results):
                    return results
            results = work(plan, ctx, batch)  # if the fault is not the tracer's, this raises
            self._fell_back(tape)
            return results

        return replay

    def _missing(self, rows: int) -> int:
        """How many rows to add for nothing, so that there are few sizes to record: those of three significant bits."""
        may_add = rows > 8 and self.plan.rowwise and not self.plan.task.filled
        return -rows % (1 << rows.bit_length() - 3) if may_add else 0

    def _chunk_tape(
        self, work: step.Work, batch: Arrays, layouts: Sequence[Layout], asked: dict[Any, ChunkTape | str]
    ) -> tuple[ChunkTape | str, int]:
        """A recording, and how many more rows it has than the batch."""
        shapes = shapes_of(batch)
        rows = shapes[0][1][0]
        if missing := self._missing(rows) if work is step.infer else 0:
            shapes = tuple((name, (rows + missing, *shape[1:])) for name, shape in shapes)
        key = (shapes, *[layout.parameters for layout in layouts]) if layouts else shapes
        if key in asked:
            return asked[key], missing
        if not _is_current(tape := self.chunk_tapes.get(key)):
            if len(self.chunk_tapes) > KEPT_CHUNK_TAPES:
                self.chunk_tapes, self.whole = {}, {}
            tape = self.chunk_tapes[key] = self._recorded(ChunkTape, work, shapes, layouts)
        assert tape is not None
        if isinstance(tape, str) or not _reads_steps(tape):
            asked[key] = tape
        return tape, missing

    def _step_tape(self, optimizer: Optimizer, data: Data, size: int) -> StepTape | str | None:
        # A user's optimizer is asked again. A built-in one is known by its settings, but for the rate.
        settings = vars(optimizer) | {"_lr": None, "steps_per_epoch": None} if is_ours(type(optimizer)) else None
        if (wanted := (optimizer, optimizer._minidl.packs, settings)) != self.recorded_for:
            self.recorded_for, self.step_tapes = wanted, {}
        shapes = tuple([(name, (size, *array.shape[1:])) for name, array in data.arrays.items()])
        if not _is_current(self.step_tapes.get(shapes)):
            chunks = self.eager.cutter.chunks(size, is_replayed=True)
            if len(chunks) > MOST_CHUNKS:
                return None
            # A stream may bring batches of any size. A tape takes about a byte for each value that it handles.
            if sum(kept[0][1][0] * self.plan.row_values + 50_000 for kept in self.step_tapes) > KEPT_STEP_BYTES:
                self.step_tapes = {}
            self.step_tapes[shapes] = self._recorded(StepTape, optimizer, shapes, dealt(chunks))
        return self.step_tapes[shapes]

    def _recorded[Recording](self, kind: Callable[..., Recording], *arguments: Any) -> Recording | str:
        """A tape, or whose code kept it from being recorded."""
        try:
            with self.lock:
                with contextlib.suppress(ChangesItselfError):  # a first call may differ, as that of a new loss does
                    return kind(self.recorder, *arguments)
                return kind(self.recorder, *arguments)
        except ChangesItselfError as error:
            return str(error)
        except Exception as error:  # code that is given symbols may fail in any way
            return f"{_culprit(error)} uses what cannot be recorded ({' '.join(str(error).split()) or repr(error)})"

    def _fell_back(self, cause: object) -> None:
        if isinstance(cause, str):
            self.obstacle = cause
            self.report(cause)

    def trial_obstacle(self) -> str | None:
        """What keeps a step from being recorded, found with no data, for a loss whose targets are like the outputs."""
        task, layouts = self.plan.task, [Layout([*self.plan.learners])] if self.plan.learners else []
        rows = trees.named("x", task.input_shape) | trees.named("targets", task.output_shape) | {"shares": ()}
        shapes = tuple((name, (2, *shape)) for name, shape in rows.items())
        tape = self._recorded(ChunkTape, step.learn, shapes, layouts)
        return tape if isinstance(tape, str) else None


def _is_current(tape: ChunkTape | StepTape | str | None) -> bool:
    """Whether there is a recording, and the user's code would make the same one again."""
    if tape is None or isinstance(tape, str) or not tape.listings:
        return tape is not None
    return "differs" not in [listing.ask() for listing in tape.listings]


def _reads_steps(tape: ChunkTape | StepTape) -> bool:
    return bool(tape.listings) and any(listing.reads_steps for listing in tape.listings)


def _has_refused(results: Arrays) -> bool:
    return "refused" in results and bool(results.pop("refused").any())


def _culprit(error: Exception) -> str:
    """The innermost part that was running, and a user's if there is one."""
    parts = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        first_arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:1])
        parts += [type(each) for each in first_arguments if issubclass(type(each), Configurable)]
    return ([part for part in parts if not is_ours(part)] or parts or [Plan])[-1].__name__
