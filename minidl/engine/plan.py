"""What a model computes for some rows: its layers in turn, arranged to be stable and quick."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.engine import rewrites
from minidl.layers import Context, Layer, Parameter
from minidl.layers.containers import Chain
from minidl.layers.padding import ends_padded
from minidl.layers.sizes import values_per_row
from minidl.losses import Loss
from minidl.losses.probabilities import LogLoss
from minidl.support import Shape, substituted


class Task(NamedTuple):
    """What is asked of a model."""

    input_shape: Shape
    #: Whether the rows come with the first layer's mean already taken off.
    centred: bool = False
    training: bool = False
    #: Whether the outputs are wanted as well as the losses.
    with_outputs: bool = True
    #: Whether each step leaves a copy of its gradients in each pack's `kept_gradients`.
    keeps_gradients: bool = False


class Plan:
    """A model, and perhaps a loss, ready to run on a batch or a chunk of one.

    Args:
        learners: The parameters whose gradients are wanted, with what multiplies their updates. Layers before
            the first of them get no backward pass.
    """

    def __init__(
        self, model: Chain, task: Task, loss: Loss | None = None, learners: dict[Parameter, float] | None = None
    ) -> None:
        for parameter in model.state():
            parameter.conform(model.dtype or parameter.grad.dtype)
        self.task, self._given_loss, self.learners = task, loss, learners or {}
        layers = rewrites.rearranged(model, task.input_shape, task.centred)
        layers, self.head, self.loss = rewrites.join_head(layers, loss)
        first = next((i for i, layer in enumerate(layers) if self.learners.keys() & layer.state()), len(layers))
        self.fixed, self.learning = Chain(layers[:first]), Chain(layers[first:])
        self.state = Chain(layers).state()
        #: What layers may change by themselves.
        self.statistics = [each for each in self.state if not each.trainable]
        #: Frozen parameters that the backward pass goes through, and so leaves gradients in.
        self.bystanders = [each for each in self.learning.state() if each not in self.learners]

        self.parts: list[Any] = [*self.fixed.walk(), *self.learning.walk(), *filter(None, [self.loss])]
        self.mixes_rows = task.training and _mixes_rows(model)
        self.by_rows = self.loss is None or self.loss.by_rows
        self.rowwise = all(part.rowwise for part in self.parts) and self.by_rows and not self.mixes_rows
        #: A loss on probabilities checks their values, which a replay cannot.
        self.reads_values = isinstance(self.loss, LogLoss) and not self.loss.from_logits
        self.obstacle = self._obstacle(model)
        #: Roughly how many values a row takes up on its way through.
        self.row_values = values_per_row(layers, task.input_shape)

    def _obstacle(self, model: Chain) -> str | None:
        """Why the plan may not be recorded, if it may not."""
        for part in self.parts:
            if not part.traceable:
                return f"{type(part).__name__} does not say traceable = True"
        if self.reads_values or not self.by_rows:
            return f"{type(self.loss).__name__} looks at the values of a whole batch"
        return None if model.checks_all_indices else "an Embedding takes indices that other layers have computed"

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The outputs: logits, if the last activation was joined with the loss."""
        learning_ctx = ctx.child("learning", self.learning)
        ctx.needs_backward, learning_ctx.needs_input_grad = False, False
        x, learning_ctx.real_steps = self.fixed.forward(x, ctx), ctx.real_steps
        return self.learning.forward(x, learning_ctx)

    def measure(self, outputs: np.ndarray, targets: np.ndarray, ctx: Context, shares: Any = None) -> tuple[Any, Any]:
        """Each row's loss, with what layers have added to it, and the gradient of the batch's loss.

        Each row has its share of the batch's loss. With no shares, no gradient is wanted.
        """
        assert self.loss is not None
        ctx.shares = shares
        if not self.by_rows:
            value, grad = self.loss(outputs, targets)
            return sum(ctx.losses, np.full(len(outputs), value)), grad
        if self.learners:
            losses, grad = self.loss.weighted(outputs, targets, shares)
            return sum(ctx.losses, losses), grad
        return sum(ctx.losses, self.loss.measured(outputs, targets)[0]), None

    def backward(self, grad: np.ndarray, ctx: Context) -> None:
        """Add to the learners' gradients."""
        self.learning.backward(grad, ctx.child("learning", self.learning))

    def results(self, outputs: np.ndarray, losses: np.ndarray, ctx: Context) -> list[np.ndarray]:
        """The losses, and the model's own outputs if they are wanted."""
        if not self.task.with_outputs:
            return [losses]
        return [losses, outputs if self.head is None else self.head.forward(outputs, ctx)]

    def split(self) -> tuple[Plan, Plan] | None:
        """For inference, the layers up to where they start or stop being rowwise, and all the rest."""
        layers = self.fixed.layers
        kinds = [all(each.rowwise for each in layer.walk()) for layer in layers]
        count = next((i for i, kind in enumerate(kinds) if kind != kinds[0]), len(layers))
        if count == 0 or (count == len(layers) and self.loss is None):
            return None
        front, rest = Chain(layers[:count]), Chain([*layers[count:], *filter(None, [self.head])])
        if ends_padded(front, frozen=True):  # which steps are padding would be lost between the two
            return None
        between = Task(front.output_shape(self.task.input_shape), with_outputs=self.task.with_outputs)
        return Plan(front, Task(self.task.input_shape)), Plan(rest, between, self._given_loss)

    def with_arrays(self, arrays_for: Callable[[Parameter], tuple[Any, Any]]) -> Plan:
        """A copy whose parameters use other arrays: `arrays_for(parameter)` is a (value, gradient) pair."""
        stand_ins = {parameter: parameter.stand_in(*arrays_for(parameter)) for parameter in self.state}
        other = copy.copy(self)
        other.fixed, other.learning, other.learners, other.state = substituted(
            (self.fixed, self.learning, self.learners, self.state), stand_ins
        )
        return other


def _mixes_rows(layer: Layer) -> bool:
    inner = (part for _, part in layer.parts() if isinstance(part, Layer))
    return layer.lr_scale != 0 and (layer.uses_batch_statistics or any(map(_mixes_rows, inner)))
