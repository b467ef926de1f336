"""One step of training. Every `fit`, `train_step` and `gradients` runs this, on either back end."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from minidl.engine.data import Data
from minidl.engine.plan import Plan
from minidl.layers import Context
from minidl.optimizers import Optimizer

#: Works on some rows: takes a plan, a context and arrays, and gives arrays with an entry for each row.
Work = Callable[..., list[np.ndarray]]


class Batch(Protocol):
    """The rows of one step. They are arrays, or symbols on which the step is recorded to be replayed."""

    def in_chunks(self, learn: Work) -> None:
        """Call `learn` on the rows, in as many chunks as suit the machine, and keep what it returns."""

    def update(self) -> None:
        """Have the optimizer turn the gradients into new weights, and clear them."""


# --8<-- [start:step]
def training_step(batch: Batch) -> None:
    """Forward, loss, backward, update."""

    def learn(plan: Plan, ctx: Context, x: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
        outputs = plan.forward(x, ctx)
        losses, grad = plan.measure(outputs, targets, ctx, shares)
        plan.backward(grad, ctx)
        return plan.results(outputs, losses, ctx)

    batch.in_chunks(learn)
    batch.update()


# --8<-- [end:step]


def inference(plan: Plan, ctx: Context, x: np.ndarray, targets: np.ndarray | None = None) -> list[np.ndarray]:
    """The forward pass alone. It gives the results if there are targets, and else the outputs and any added losses."""
    outputs = plan.forward(x, ctx)
    if targets is None:
        return [outputs, *ctx.losses]
    return plan.results(outputs, plan.measure(outputs, targets, ctx)[0], ctx)


class Executor(Protocol):
    """Runs one plan over many rows: `Eager` does so in NumPy, and `Replayed` from a tape."""

    plan: Plan
    #: Why it does not run on the compiled kernels, as far as is known yet.
    obstacle: str | None

    def infer(self, data: Data, batch_size: int | None = None) -> list[np.ndarray]:
        """The plan's results for the rows that count, in new arrays."""

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Take a step for each row of `batches`, which holds row numbers, and return the results row by row.

        The optimizer has packed the plan's learners.
        """
