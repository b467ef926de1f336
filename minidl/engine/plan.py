"""What a model computes for some rows: its layers in turn, arranged to be stable and quick."""

import functools
from typing import Any, NamedTuple

import numpy as np

from minidl.engine import rewrites
from minidl.engine.data import Arrays
from minidl.layers import Context, Layer, Parameter
from minidl.layers.containers import Chain, forward_along
from minidl.layers.context import is_frozen
from minidl.layers.sizes import values_per_row
from minidl.losses import Loss, measuring
from minidl.losses.base import parameters_of
from minidl.losses.probabilities import LogLoss
from minidl.support import Shape, is_ours, overrides


class Task(NamedTuple):
    """What is asked of a model."""

    input_shape: Shape
    #: That for which the targets were checked.
    output_shape: Shape = ()
    #: Whether the rows come with the first layer's mean already taken off.
    centred: bool = False
    training: bool = False
    #: Whether gradients are wanted for every parameter, frozen or not, with no update to follow.
    all_gradients: bool = False
    #: Whether the outputs are wanted as well as the losses.
    with_outputs: bool = True
    #: Whether each step leaves a copy of its gradients in each pack's `kept_gradients`.
    keeps_gradients: bool = False
    #: Whether the first layer's `check_input` has seen the rows.
    is_checked: bool = True


class Plan:
    """A model, and perhaps a loss, ready to run on a batch or a chunk of one."""

    def __init__(self, model: Chain, task: Task, loss: Loss | None = None) -> None:
        self.task, own = task, [*parameters_of(loss).values()]
        self.state: list[Parameter] = [*dict.fromkeys([*model.state(), *own])]
        for parameter in self.state:
            parameter.conform(model.dtype or parameter.stored_grad.dtype)
            parameter.is_held = True
        #: What layers may change by themselves.
        self.statistics = [each for each in self.state if not each.trainable]
        #: The parameters whose gradients are wanted, with what multiplies their updates.
        self.learners: dict[Parameter, float] = {}
        if task.training or task.all_gradients:
            scales = model.scales()
            scales |= {each: 1.0 for each in own if each.trainable and each not in scales}
            self.learners = {each: scale for each, scale in scales.items() if scale or task.all_gradients}

        layers = rewrites.rearranged(model, task.input_shape, task.centred)
        layers, self.head, self.loss = rewrites.join_head(layers, loss)
        first = next((i for i, layer in enumerate(layers) if self._may_learn(layer)), len(layers))
        #: The layers that need no backward pass, and the rest.
        self.fixed, self.learning = tuple(layers[:first]), tuple(layers[first:])
        self.first_layer = next(model.in_turn(), None) if task.is_checked else None

        self.parts: list[Any] = [each for layer in layers for each in layer.walk()] + [self.loss] * bool(loss)
        self.users_parts = [part for part in self.parts if is_users(part)]
        self.mixes_rows = task.training and _mixes_rows(model)
        by_rows = not overrides(self.loss, "__call__") if loss else True
        self.rowwise = all(part.rowwise for part in self.parts) and by_rows and not self.mixes_rows
        #: A loss on probabilities checks their values, which a replay cannot.
        self.reads_values = isinstance(self.loss, LogLoss) and not self.loss.from_logits
        #: Why the plan may not be recorded, if it may not.
        self.obstacle: str | None = None
        if untraceable := [part for part in self.parts if not part.traceable]:
            self.obstacle = f"{type(untraceable[0]).__name__} does not say traceable = True"
        elif self.reads_values or not by_rows:
            self.obstacle = f"{type(self.loss).__name__} looks at the values of a whole batch"

    def _may_learn(self, layer: Layer) -> bool:
        """A user's code may read any parameter. Whether it does is seen as it runs."""
        return bool(self.learners) and (any(map(is_users, layer.walk())) or bool(self.learners.keys() & layer.state()))

    @functools.cached_property
    def row_values(self) -> int:
        """Roughly how many values a row takes up on its way through."""
        return values_per_row([*self.fixed, *self.learning], self.task.input_shape)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The outputs: logits, if the last activation was joined with the loss."""
        ctx._shared.checked, ctx.needs_backward, ctx.needs_input_grad = (self.first_layer, x), False, False
        x = forward_along(self.fixed, x, ctx)
        ctx.needs_backward = True
        return forward_along(self.learning, x, ctx)

    def measure(self, outputs: np.ndarray, batch: Arrays, ctx: Context) -> measuring.Measured:
        """Each row's loss and, if each row has its share of the batch's loss, the gradient of that."""
        assert self.loss is not None
        targets, shares = batch["targets"], batch.get("shares")
        if outputs.shape[1:] != self.task.output_shape:  # a user's layer has changed its mind
            targets = self.loss.check_targets(targets, outputs.shape[1:])
        measured = measuring.measure(self.loss, outputs, targets, shares, batch.get("weights"), ctx.real_steps)
        if shares is not None:  # for the losses that layers have added
            ctx.shares = shares if measured.counted is None else shares * measured.counted
        return measured

    def results(self, outputs: np.ndarray, measured: measuring.Measured | None, ctx: Context) -> Arrays:
        """All that is wanted of the pass."""
        results = {}
        if ctx.losses or measured:
            first, *others = [measured.losses, *ctx.losses] if measured else ctx.losses
            results["losses"] = sum(others, first)
        if measured and measured.counted is not None:
            results["counted"] = measured.counted
        if self.task.with_outputs:
            results["outputs"] = outputs if self.head is None else self.head.forward(outputs, ctx)
            if measured and ctx.real_steps is not None:
                results["real_steps"] = ctx.real_steps
        if ctx._shared.refused:
            results["refused"] = np.broadcast_to(sum(ctx._shared.refused), len(outputs))
        return results


def is_users(part: object) -> bool:
    """Whether a user's code may run in this layer or loss."""
    return not is_ours(type(part)) or overrides(part, "forward", "backward", "rows", "at_each_position")


def _mixes_rows(layer: Layer, container_is_frozen: bool = False) -> bool:
    frozen = is_frozen(layer, container_is_frozen)
    inner = (part for _, part in layer.parts() if isinstance(part, Layer))
    return (layer.uses_batch_statistics and not frozen) or any(_mixes_rows(part, frozen) for part in inner)
