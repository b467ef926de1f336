"""A subclass that overrides only `forward` keeps its parent's `backward` where that is the right one.

Its code then sees plain arrays and may do anything with them. Any other such subclass gets a derived `backward`.
"""

import copy
import operator
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, NotDifferentiable, Tape
from minidl.layers.deriving.calls import Call, Pass, RecordedCall, within


class _Witness(Call):
    """Runs a `forward` on plain arrays, and sees whether it does more than pass them to and from its parent."""

    def __init__(self, forward: Pass, layer: Any, x: Array, ctx: Any) -> None:
        super().__init__(layer, len(x))
        self.calls: list[tuple[list[Any], Array]] = []
        losses, contents = len(ctx._shared.losses), dict(vars(ctx))
        self.y = within(self, forward, layer, x, ctx)
        #: "passes" if it gave its parent's output as it came, "fills" if it wrote on ctx in its parent's place.
        self.manner = None
        if len(ctx._shared.losses) > losses:
            return
        if len(self.calls) == 1:
            (seen, values), now = self.calls[0], self._arrays(layer, x, self.y)
            if all(map(operator.is_, seen, now, strict=False)) and np.array_equal(values, self.y, equal_nan=True):
                self.manner = "passes"
        elif not self.calls and any(contents.get(name) is not value for name, value in vars(ctx).items()):
            self.manner = "fills"

    def _arrays(self, layer: Any, x: Array, y: Array) -> list[Any]:
        return [layer, x, y, *(vars(parameter)["value"] for parameter in layer.state())]

    def inner(self, layer: Any, forward: Pass, backward: Pass, x: Array, ctx: Any) -> Array:
        y = super().inner(layer, forward, backward, x, ctx)
        self.calls.append((self._arrays(layer, x, y), y.copy()))
        return y


def tried(forward: Pass, layer: Any, x: Array, ctx: Any) -> Array | None:
    """The output, with `ctx` ready for the inherited `backward`; or None if one must be derived."""
    if not isinstance(x, np.ndarray):
        return None
    known, training = type(layer)._inheriting, ctx.training  # which forward may change
    if training not in known:
        known[training] = _manner_that_inherits(forward, layer, x, ctx)
    if known[training]:
        losses, draws = len(ctx._shared.losses), ctx.rng.bit_generator.state
        run = _Witness(forward, layer, x, ctx)
        if run.manner == known[training]:
            return run.y
        # It depends on the layer's settings, the data or chance, so start again, and derive from now on.
        known[training], ctx.training, ctx.rng.bit_generator.state = None, training, draws
        del ctx._shared.losses[losses:]
    return None


def _manner_that_inherits(forward: Pass, layer: Any, x: Array, ctx: Any) -> str | None:
    """Found on copies, so that the trial draws none of the model's numbers and moves no statistics."""

    def twin() -> tuple[Any, Any]:
        scratch = type(ctx)(ctx.training, 0)
        scratch.is_nested, scratch.frozen, scratch.real_steps = ctx.is_nested, ctx.frozen, ctx.real_steps
        return copy.deepcopy(layer), scratch

    (one, one_ctx), (other, other_ctx) = twin(), twin()
    run = _Witness(forward, one, x, one_ctx)
    if run.manner != "fills":
        return run.manner
    # It does without its parent's forward, but leaves something on ctx, as if for its parent's backward.
    call, grad = RecordedCall(other, len(x), Tape()), np.random.default_rng(0).random(run.y.shape).astype(run.y.dtype)
    try:
        by_parent = [one._written_backward(grad, one_ctx), *(each.grad for each in one.state())]
    except AttributeError:
        return None
    try:
        call.forward(forward, x, other_ctx)
    except NotDifferentiable:
        return "fills"
    derived = [call.backward(grad, other_ctx), *(each.grad for each in other.state())]
    if any(np.abs(a - b).mean() > 0.05 * np.abs(a).mean() + 1e-6 for a, b in zip(by_parent, derived, strict=True)):
        written = layer._written_backward.__qualname__
        raise ValueError(
            f"{type(layer).__name__}.forward fills ctx for {written}, which is not its derivative. To have the true "
            f"one derived, store nothing on ctx. To use that one all the same, write backward = {written} in the class."
        )
    return None
