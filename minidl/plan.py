"""What a model computes for some rows: its layers in turn, arranged to be stable and quick."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minidl.layers import Context, Dense, Layer, Parameter
from minidl.layers.activations import Softmax
from minidl.layers.base import substituted
from minidl.layers.containers import Chain
from minidl.losses import BinaryCrossEntropy, CrossEntropy, LogLoss, Loss
from minidl.rewrites import crop_unread_pixels, flattened, pool_before_relu, skip_centring
from minidl.settings import Shape


def join_head(layers: list[Layer], loss: Loss) -> tuple[list[Layer], Layer | None, Loss]:
    """Join a final Softmax with CrossEntropy, or Sigmoid with BinaryCrossEntropy, into the form on logits.

    Returns the layers up to the logits, the activation that was taken off, and the loss to use.
    """
    if not isinstance(loss, LogLoss) or not layers:
        return layers, None, loss
    last = type(layers[-1])
    if loss.from_logits and last in (loss.activation, Softmax):
        raise ValueError(
            f"The model ends in {last.__name__}(), so its outputs are not logits. "
            f"Remove either that layer or from_logits=True."
        )
    if not loss.from_logits and last is Dense:
        raise loss.not_probabilities("the model ends in Dense")
    has_known_formula = loss.by_rows and type(loss).rows in (CrossEntropy.rows, BinaryCrossEntropy.rows)
    if not loss.from_logits and last is loss.activation and has_known_formula:
        return layers[:-1], layers[-1], loss.but(from_logits=True)
    return layers, None, loss


class Plan:
    """A model, and perhaps a loss, ready to `run` on a batch or a chunk of one.

    Args:
        learners: The parameters whose gradients are wanted. Layers before the first of them get no
            backward pass. None for no backward pass at all.
        with_outputs: Whether `run` returns the outputs as well as the losses.
        centred: Whether the rows come with the first layer's mean already taken off.
    """

    def __init__(
        self,
        model: Layer,
        input_shape: Shape,
        loss: Loss | None = None,
        *,
        learners: list[Parameter] | None = None,
        training: bool = False,
        with_outputs: bool = True,
        centred: bool = False,
    ) -> None:
        for parameter in model.state():
            parameter.conform(model.dtype or parameter.grad.dtype)
        layers = list(flattened(model))
        if centred:
            skip_centring(layers)
        pool_before_relu(layers)
        crop_unread_pixels(layers, input_shape)
        self.head, self.loss, self._given_loss = None, loss, loss
        if loss is not None:
            layers, self.head, self.loss = join_head(layers, loss)
        self.input_shape, self.training, self.with_outputs = input_shape, training, with_outputs
        self.learners, self.state = learners or [], Chain(layers).state()
        self.scales: dict[Parameter, float] = {}
        learning = set(self.learners)
        first = next((i for i, layer in enumerate(layers) if learning.intersection(layer.state())), len(layers))
        self.fixed, self.learning = Chain(layers[:first]), Chain(layers[first:])
        #: Frozen parameters that the backward pass goes through, and so leaves gradients in.
        self.bystanders = list(set(self.learning.state()) - learning)

        self.every_layer = everything = [*self.fixed.walk(), *self.learning.walk()]
        loss_splits = self.loss is None or (self.loss.rowwise and self.loss.by_rows)
        self.mixes_rows = training and _mixes_rows(model)
        self.rowwise = all(layer.rowwise for layer in everything) and loss_splits and not self.mixes_rows
        # A loss on probabilities looks at their values, which a replay cannot.
        reads_values = isinstance(self.loss, LogLoss) and not self.loss.from_logits
        loss_replays = self.loss is None or (self.loss.built_in and not reads_values)
        #: Whether the compiled back end may record one run and replay it. Users' code might do anything.
        self.recordable = all(layer.built_in for layer in everything) and loss_replays and _indices_are_checked(model)
        #: Roughly how many values a row takes up on its way through.
        self.row_values = math.prod(input_shape) + sum(output_sizes(layers, input_shape))

    def run(self, ctx: Context, x: np.ndarray, targets: Any = None, shares: Any = None) -> list[np.ndarray]:
        """The outputs, after the rows' losses if there is a loss. Adds to the learners' gradients."""
        learning_ctx = ctx.child("learning", self.learning)
        outputs = self.learning.forward(self.fixed.forward(x, ctx), learning_ctx)
        if self.loss is None:
            return [outputs]
        if not self.loss.by_rows:
            value, grad = self.loss(outputs, targets)
            losses = np.full(len(x), value)
        elif self.learners:
            losses, grad = self.loss.weighted(outputs, targets, shares)
        else:
            losses, grad = self.loss.rows(outputs, targets)
        if losses.shape != (len(x),):
            raise ValueError(f"{self.loss!r}.rows must give one loss a row, {(len(x),)}, but gave {losses.shape}.")
        if self.learners:
            learning_ctx.needs_input_grad = False
            self.learning.backward(grad, learning_ctx)
        if not self.with_outputs:
            return [losses]
        return [losses, outputs if self.head is None else self.head.forward(outputs, ctx)]

    def split(self) -> "tuple[Plan, Plan] | None":
        """For inference, the layers up to where they start or stop being rowwise, and all the rest."""
        layers = self.fixed.layers
        kinds = [all(each.rowwise for each in layer.walk()) for layer in layers]
        count = next((i for i, kind in enumerate(kinds) if kind != kinds[0]), len(layers))
        if count == 0 or (count == len(layers) and self.loss is None):
            return None
        front, rest = Chain(layers[:count]), Chain([*layers[count:], *filter(None, [self.head])])
        shape = front.output_shape(self.input_shape)
        return Plan(front, self.input_shape), Plan(rest, shape, self._given_loss, with_outputs=self.with_outputs)

    def with_arrays(self, arrays_for: Callable[[Parameter], tuple[Any, Any]]) -> "Plan":
        """A copy whose parameters use other arrays: `arrays_for(parameter)` is a (value, gradient) pair."""
        stand_ins = {parameter: parameter.stand_in(*arrays_for(parameter)) for parameter in self.state}
        other = copy.copy(self)
        other.fixed, other.learning, other.learners, other.state = substituted(
            (self.fixed, self.learning, self.learners, self.state), stand_ins
        )
        return other


def _indices_are_checked(layer: Layer) -> bool:
    """Whether only the first layer takes indices, so that the check of `x` covers them all."""
    if not isinstance(layer, Chain) or not layer.layers:
        return True
    return _indices_are_checked(layer.layers[0]) and not any(later.takes_indices for later in layer.layers[1:])


def _mixes_rows(layer: Layer) -> bool:
    inner = (part for _, part in layer.parts() if isinstance(part, Layer))
    return layer.lr_scale != 0 and (layer.uses_batch_statistics or any(map(_mixes_rows, inner)))


def output_sizes(layers: Iterable[Layer], shape: Shape) -> Iterator[int]:
    """How many values each layer, nested ones too, gives for one row."""
    for layer in layers:
        if isinstance(layer, Chain) and layer.built_in:
            yield from output_sizes(layer.layers, shape)
        shape = layer.output_shape(shape)
        yield math.prod(shape)
