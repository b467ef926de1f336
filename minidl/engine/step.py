"""The work on some rows. Every call that trains, scores or predicts runs it, on either back end."""

from collections.abc import Callable, Sequence
from typing import Any

from minidl.engine.data import Arrays
from minidl.engine.plan import Plan
from minidl.layers import Context
from minidl.layers.containers import backward_along
from minidl.losses import measuring

#: Takes named arrays, or symbols on which it is recorded. All that it takes and gives has an entry for each row.
type Work = Callable[[Plan, Context, Arrays], Arrays]


# --8<-- [start:learn]
def learn(plan: Plan, ctx: Context, batch: Arrays) -> Arrays:
    """Forward, loss and backward, which adds to the gradients."""
    outputs = plan.forward(batch, ctx)
    losses, grad = plan.measure(outputs, batch, ctx)
    backward_along(plan.learning, grad, ctx)
    return plan.results(outputs, losses, ctx)


# --8<-- [end:learn]


def infer(plan: Plan, ctx: Context, batch: Arrays) -> Arrays:
    """The forward pass, and the loss if there is one."""
    outputs = plan.forward(batch, ctx)
    return plan.results(outputs, plan.measure(outputs, batch, ctx)[0] if plan.loss else {}, ctx)


def total_gradients(lanes: Sequence[Sequence[Any]], shares: Any, counted: Any) -> None:
    """Add each lane's flat gradients to those of the first.

    If only a part of each row is `counted`, the rest being padding, the mean is then made one over what counts.
    """
    factor = None if counted is None else measuring.gain(shares, counted)
    for total, *others in zip(*lanes, strict=True):
        for other in others:
            total += other
        if factor is not None:
            total *= factor
