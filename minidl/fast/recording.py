"""What gets recorded: one primitive, one run of a plan, or whole training steps."""

import functools
import math
from typing import Any

import numpy as np

from minidl.fast import primitives
from minidl.fast.symbols import PerStep, Symbol
from minidl.fast.tape import Tape
from minidl.fast.vectors import LANES
from minidl.settings import Shape

STEP_VALUES = 8_000_000  # a batch with more activations than this is better off in chunks
GATHER_VALUES = 2_000_000  # the most that is converted or drawn ahead of the steps that use it
KEPT_TAPES = 48


def call(name: str, *arguments: Any) -> Any:
    """The compiled form of a primitive: recorded if it is given symbols, and otherwise run now."""
    if isinstance(arguments[0], Symbol):
        return getattr(primitives, name)(*arguments)
    arrays = [np.require(each, np.float32, "CA") for each in arguments if isinstance(each, np.ndarray)]
    tape, results = _primitive_tape(
        name, *[_Array(x.shape) if isinstance(x, np.ndarray) else x for x in arguments]
    )
    outputs = [arrays[0] if shape is None else np.empty(shape, np.float32) for shape in results]
    tape.run(arrays + [output for output in outputs if output is not arrays[0]])
    return outputs if len(outputs) > 1 else outputs[0]


class _Array(tuple[int, ...]):
    """The shape of an argument that is an array."""


@functools.lru_cache(KEPT_TAPES)
def _primitive_tape(name: str, *arguments: Any) -> tuple[Tape, list[Shape | None]]:
    tape = Tape()
    symbols = [tape.input(tuple(each)) if isinstance(each, _Array) else each for each in arguments]
    results = getattr(primitives, name)(*symbols)
    shapes = [
        None if each is symbols[0] else tape.output(each)
        for each in (results if isinstance(results, tuple) else [results])
    ]
    tape.finish()
    return tape, shapes


class _Recording:
    """A plan's `run` on a tape. The tape's arrays are those made so far, the random draws, then the results."""

    def __init__(self, tape: Tape, plan: Any, context: type, inputs: list[Symbol]) -> None:
        self.tape = tape
        self.draws: list[Shape] = []

        def uniform(shape: Shape) -> Symbol:
            self.draws.append(shape)
            return tape.input(shape)

        symbolic = plan.with_arrays(lambda p: (tape.existing(p.value), tape.existing(p.grad)))
        self.results = [
            tape.output(each) for each in symbolic.run(context(plan.training, None, uniform), *inputs)
        ]


class Recorded:
    """A plan's `run`, compiled. It records a tape the first time that it meets each batch size."""

    def __init__(self, plan: Any, context: type) -> None:
        self.pads = not plan.learners and not plan.training
        self.recording = functools.lru_cache(KEPT_TAPES)(functools.partial(self._record, plan, context))

    @staticmethod
    def _record(plan: Any, context: type, *shapes: Shape) -> _Recording:
        tape = Tape()
        recording = _Recording(tape, plan, context, [tape.input(shape) for shape in shapes])
        tape.finish()
        return recording

    def __call__(self, ctx: Any, *inputs: np.ndarray) -> list[np.ndarray]:
        rows = len(inputs[0])
        # Sizes are rounded up to three significant bits, so that a server meets few of them.
        if self.pads and rows > 8 and (missing := -rows % (1 << rows.bit_length() - 3)):
            padded = [np.concatenate([array, array[:missing]]) for array in inputs]
            return [result[:rows].copy() for result in self(ctx, *padded)]
        recording = self.recording(*[array.shape for array in inputs])
        results = [np.empty(shape, np.float32) for shape in recording.results]
        recording.tape.run([*inputs, *[ctx.uniform(shape) for shape in recording.draws], *results])
        return results


class StepReplay:
    """Whole training steps, from gathering the rows to the update, with no Python in between."""

    def __init__(self, plan: Any, context: type) -> None:
        self.plan, self.context = plan, context
        self.recorded_for: Any = None
        self.recordings: dict[Shape, _Recording] = {}

    def suits(self, size: int, optimizer: Any) -> bool:
        """Whether to replay steps on batches of this size."""
        return optimizer.built_in and (size * self.plan.row_values <= STEP_VALUES or not self.plan.rowwise)

    def _recording(self, target_shape: Shape, optimizer: Any) -> _Recording:
        wanted = type(optimizer), optimizer.settings() | {"lr": None}, optimizer.packs
        if wanted != self.recorded_for or len(self.recordings) > KEPT_TAPES:
            self.recorded_for, self.recordings = wanted, {}
        if target_shape not in self.recordings:
            tape, size = Tape(), target_shape[0]
            x = primitives.take(tape.input(()), tape.input((size,)), (size, *self.plan.input_shape))
            recording = _Recording(
                tape, self.plan, self.context, [x, tape.input(target_shape), tape.input((size,))]
            )
            optimizer.apply([_group(tape, pack) for pack in optimizer.packs])
            tape.finish()
            self.recordings[target_shape] = recording
        return self.recordings[target_shape]

    def train(
        self, data: Any, batches: np.ndarray, optimizer: Any, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """As `Runner.train`."""
        size, x = batches.shape[1], data.x
        recording = self._recording((size, *data.targets.shape[1:]), optimizer)
        results = [np.empty((len(batches), *shape), np.float32) for shape in recording.results]
        in_place = x.dtype == np.float32 and x.flags.c_contiguous and x.flags.aligned and len(x) < 2**31
        draw_ends = np.cumsum([0, *map(math.prod, recording.draws)])
        step_values = size * (data.targets[0].size + (0 if in_place else x[0].size)) + draw_ends[-1]
        at_once = max(1, GATHER_VALUES // step_values)
        for first in range(0, len(batches), at_once):
            some = batches[first : first + at_once]
            steps, rows = len(some), some.ravel()
            source, numbers = (x, rows) if in_place else (data.take(x, rows), np.arange(len(rows)))
            draws = rng.random((steps, draw_ends[-1]), np.float32)
            moving = [
                numbers.astype(np.int32).reshape(steps, -1),
                data.take(data.targets, rows).reshape(steps, -1),
                data.shares(some),
                *(draws[:, start:] for start in draw_ends[:-1]),
                *(result[first:] for result in results),
            ]
            if per_step := recording.tape.per_step:
                ahead = np.array(optimizer.rates(steps)), np.arange(1, steps + 1)
                moving.append(
                    np.array([each.evaluate(ahead) for each in per_step], np.float32).T.repeat(LANES, axis=1)
                )
            recording.tape.run([source, *moving], steps, [0, *(array.strides[0] for array in moving)])
            optimizer.advance(steps)
        return [result.reshape(-1, *result.shape[2:]) for result in results]


def _group(tape: Tape, pack: Any) -> tuple[list[list[Symbol]], PerStep, PerStep]:
    """A pack as `Optimizer.apply` takes it."""
    rate = PerStep(lambda ahead: ahead[0] * pack.lr_scale)
    step = PerStep(lambda ahead: ahead[1] + pack.memories[0].steps)
    return [[tape.existing(row) for row in pack.flat]], rate, step
