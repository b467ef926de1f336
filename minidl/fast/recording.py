"""Recording one primitive, or one run of a plan, and replaying it."""

import functools
from typing import Any

import numpy as np

from minidl.fast import primitives
from minidl.fast.symbols import Symbol
from minidl.fast.tape import Tape
from minidl.settings import Shape

KEPT_TAPES = 48


def call(name: str, *arguments: Any) -> Any:
    """The compiled form of a primitive: recorded if it is given symbols, and otherwise run now."""
    if isinstance(arguments[0], Symbol):
        return getattr(primitives, name)(*arguments)
    arrays = [np.require(each, np.float32, ["C", "A"]) for each in arguments if isinstance(each, np.ndarray)]
    described = [(True, each.shape) if isinstance(each, np.ndarray) else (False, each) for each in arguments]
    tape, shapes = _primitive_tape(name, *described)
    results = [arrays[0] if shape is None else np.empty(shape, np.float32) for shape in shapes]
    tape.run(arrays + [result for result in results if result is not arrays[0]])
    return results if len(results) > 1 else results[0]


@functools.lru_cache(KEPT_TAPES)
def _primitive_tape(name: str, *described: tuple[bool, Any]) -> tuple[Tape, list[Shape | None]]:
    """The tape, and the shape of each result, or None for one that is just the first argument."""
    tape = Tape()
    arguments = [tape.argument(value) if is_array else value for is_array, value in described]
    returned = getattr(primitives, name)(*arguments)
    results = returned if isinstance(returned, tuple) else [returned]
    shapes = [None if result is arguments[0] else tape.result(result) for result in results]
    tape.finish()
    return tape, shapes


def on_tape(plan: Any, tape: Tape, grads: dict[Any, np.ndarray]) -> Any:
    """The plan with symbols for parameters. Gradients other than `grads` are never read, so never computed."""
    return plan.with_arrays(
        lambda p: (tape.existing(p.value), tape.existing(grads[p]) if p in grads else tape.new(p.grad.shape))
    )


class Recorded:
    """A plan's `run`, compiled. It records a tape the first time that it meets each batch size."""

    def __init__(self, plan: Any, context: type) -> None:
        self.pads = not plan.learners and not plan.training
        self.recording = functools.lru_cache(KEPT_TAPES)(functools.partial(_record_run, plan, context))

    def __call__(self, ctx: Any, *inputs: np.ndarray) -> list[np.ndarray]:
        rows = len(inputs[0])
        # Sizes are rounded up to three significant bits, so that a server meets few of them.
        if self.pads and rows > 8 and (missing := -rows % (1 << rows.bit_length() - 3)):
            padded = [np.concatenate([array, array[:missing]]) for array in inputs]
            return [result[:rows].copy() for result in self(ctx, *padded)]
        tape, draws, shapes = self.recording(*[array.shape for array in inputs])
        results = [np.empty(shape, np.float32) for shape in shapes]
        tape.run([*inputs, *map(ctx.uniform, draws), *results] if draws else [*inputs, *results])
        return results


def _record_run(plan: Any, context: type, *shapes: Shape) -> tuple[Tape, list[Shape], list[Shape]]:
    """The tape, and the shapes of the random draws and of the results, which it takes after the inputs."""
    tape, draws = Tape(), []

    def uniform(shape: Shape) -> Symbol:
        draws.append(shape)
        return tape.argument(shape)

    symbolic = on_tape(plan, tape, {parameter: parameter.grad for parameter in plan.learners})
    results = symbolic.run(context(plan.training, None, uniform), *[tape.argument(shape) for shape in shapes])
    result_shapes = [tape.result(result) for result in results]
    tape.finish()
    return tape, draws, result_shapes
