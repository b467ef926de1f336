"""A subclass that overrides only `forward` keeps its parent's `backward` where that is the right one.

Its code then sees plain arrays and may do anything with them. Any other such subclass gets a derived `backward`.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, NotDifferentiable, Tape
from minidl.layers.deriving.calls import Call, Pass, RecordedCall, within


class _Witness(Call):
    """Runs a `forward` on plain arrays, and sees whether it does more than pass them to and from its parent."""

    def __init__(self, forward: Pass, layer: Any, x: Array, ctx: Any) -> None:
        super().__init__(layer, len(x))
        self.calls: list[tuple[list[Any], Array]] = []
        before, names = len(ctx._shared.losses), set(vars(ctx))
        self.y = within(self, forward, layer, x, ctx)
        self.adds_loss, self.fills_ctx = len(ctx._shared.losses) > before, bool(vars(ctx).keys() - names)
        self.passes_through = False
        if len(self.calls) == 1 and not self.adds_loss:
            (seen, values), now = self.calls[0], self._arrays(layer, x, self.y)
            self.passes_through = list(map(id, seen)) == list(map(id, now)) and np.array_equal(
                values, self.y, equal_nan=True
            )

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
    known = type(layer)._inheriting
    if ctx.training not in known:
        known[ctx.training] = _suits_inherited(forward, layer, x, ctx)
    if known[ctx.training]:
        before = len(ctx._shared.losses)
        run = _Witness(forward, layer, x, ctx)
        if run.passes_through or not (run.calls or run.adds_loss):
            return run.y
        known[ctx.training] = False  # it depends on the layer's settings, or on the data
        del ctx._shared.losses[before:]
    return None


def _suits_inherited(forward: Pass, layer: Any, x: Array, ctx: Any) -> bool:
    """Found on copies, so that the trial draws none of the model's numbers and moves no statistics."""

    def twin() -> tuple[Any, Any]:
        scratch = type(ctx)(ctx.training, 0)
        scratch.is_nested, scratch.frozen, scratch.real_steps = ctx.is_nested, ctx.frozen, ctx.real_steps
        return copy.deepcopy(layer), scratch

    (one, one_ctx), (other, other_ctx) = twin(), twin()
    run = _Witness(forward, one, x, one_ctx)
    if run.calls or run.adds_loss or not run.fills_ctx:
        return run.passes_through
    # It does without its parent's forward, but leaves something on ctx, as if for its parent's backward.
    call, grad = RecordedCall(other, len(x), Tape()), np.random.default_rng(0).random(run.y.shape).astype(run.y.dtype)
    try:
        by_parent = [one._written_backward(grad, one_ctx), *(each.grad for each in one.state())]
    except AttributeError:
        return False
    try:
        call.forward(forward, x, other_ctx)
    except NotDifferentiable:
        return True
    derived = [call.backward(grad, other_ctx), *(each.grad for each in other.state())]
    if any(np.abs(a - b).mean() > 0.05 * np.abs(a).mean() + 1e-6 for a, b in zip(by_parent, derived, strict=True)):
        written = layer._written_backward.__qualname__
        raise ValueError(
            f"{type(layer).__name__}.forward fills ctx for {written}, which is not its derivative. To have the true "
            f"one derived, store nothing on ctx. To use that one all the same, write backward = {written} in the class."
        )
    return False
