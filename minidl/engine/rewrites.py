"""Rearrangements of a list of layers that give the same function for less work."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl import ops
from minidl.layers import GELU, Context, Dense, Layer, LeakyReLU, MaxPool2D, Parallel, ReLU, Sigmoid, Softmax, Tanh
from minidl.layers.containers import Chain
from minidl.layers.context import is_frozen
from minidl.layers.conv import Conv2D
from minidl.layers.pooling import MaxPool1D, Pool2D
from minidl.layers.windows import Windowed
from minidl.losses import Loss
from minidl.losses.probabilities import LogLoss
from minidl.losses.several import Several
from minidl.support import Pair, Shape, is_ours, overrides, pair, trees

ELEMENTWISE = (GELU, LeakyReLU, ReLU, Sigmoid, Tanh)


def rearranged(model: Layer, input_shape: Shape, centred: bool) -> list[Layer]:
    """The layers to run in place of `model`."""
    layers = list(flattened(model))
    if centred:
        skip_centring(layers)
    pool_before_relu(layers)
    crop_unread_pixels(layers, input_shape)
    return layers


def join_head(layers: list[Layer], loss: Loss | None) -> tuple[list[Layer], Any, Loss | None]:
    """Join a final Softmax with CrossEntropy, or Sigmoid with BinaryCrossEntropy, into the form on logits.

    Returns the layers up to the logits, the activation that was taken off or a tree of them, and the loss to use.
    """
    if isinstance(loss, Several) and layers and type(fork := layers[-1]) is Parallel and fork.merge is None:
        joined, heads, losses = _join_heads(fork, loss.losses)
        return [*layers[:-1], joined], heads, loss.but(losses=losses)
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
    if not loss.from_logits and last is loss.activation and not overrides(loss, "rows", "at_each_position", "__call__"):
        return layers[:-1], layers[-1], loss.but(from_logits=True)
    return layers, None, loss


def _join_heads(fork: Parallel, losses: Any) -> tuple[Parallel, Any, Any]:
    """`join_head` at the end of each branch."""
    paths, heads, joined_losses = [], [], []
    for key, path in trees.members_of(fork.branches):
        leaves = [leaf for layer in path for leaf in flattened(layer)]
        leaves, head, loss = join_head(leaves, Several(losses[key]) if trees.is_tree(losses[key]) else losses[key])
        paths.append(tuple(leaves))
        heads.append(head)
        joined_losses.append(loss.losses if isinstance(loss, Several) else loss)
    joined = copy.copy(fork)
    vars(joined)["branches"] = fork.together(paths)
    return joined, fork.together(heads), fork.together(joined_losses)


def activated(head: Any, logits: Any, ctx: Context) -> Any:
    """The outputs, given what `join_head` took off."""
    return trees.mapped(lambda layer, each: each if layer is None else layer.forward(each, ctx), head, logits)


class _Frozen(Chain):
    """Keeps a layer frozen once it is out of its frozen container."""

    lr_scale = 0.0

    def __init__(self, layer: Layer) -> None:
        self.layers = (layer,)


def flattened(layer: Layer, frozen: bool = False) -> Iterator[Layer]:
    """The layers that `layer` applies in turn, with plain containers opened up."""
    if isinstance(layer, Chain) and layer.applies_in_turn:
        for inner in layer.layers:
            yield from flattened(inner, is_frozen(layer, frozen))
    else:
        yield _Frozen(layer) if frozen and (layer.state() or not is_ours(type(layer))) else layer


class _Centred(Layer):
    """Stands for a `Standardize` whose mean has been taken off the rows already."""

    rowwise = traceable = built = True

    def __init__(self, standardize: Any) -> None:
        self.standardize = standardize

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return self.standardize.scaled(x)

    def output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def skip_centring(layers: list[Layer]) -> None:
    """The first layer with weights is a `Standardize`, perhaps a frozen one."""
    place = next(place for place, layer in enumerate(layers) if layer.state())
    *_, standardize = layers[place].walk()
    layers[place] = _Centred(standardize)


def pool_before_relu(layers: list[Layer]) -> None:
    """The two commute, and pooling first leaves ReLU a fraction of the values."""
    for i in range(len(layers) - 1):
        if type(layers[i]) is ReLU and type(layers[i + 1]) in (MaxPool1D, MaxPool2D):
            layers[i], layers[i + 1] = layers[i + 1], layers[i]


class _Crop(Layer):
    """Keeps the top left of each image."""

    rowwise = traceable = built = True

    def __init__(self, size: Pair) -> None:
        self.size = pair("size", size)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.margins = (0, x.shape[1] - self.size[0]), (0, x.shape[2] - self.size[1])
        return x[:, : self.size[0], : self.size[1]]

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ops.pad(grad, ctx.margins, 0.0)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*self.size, input_shape[2])


def crop_unread_pixels(layers: list[Layer], input_shape: Shape) -> None:
    """Where windows do not divide an image evenly, a margin is never read. Do not compute it."""
    windows: list[Windowed] = []
    shape = input_shape
    for layer in layers:
        is_plain = not overrides(layer, "forward", "padded")
        if isinstance(layer, Conv2D | Pool2D) and layer.padding == "valid" and is_plain:
            windows.append(layer)
            shape = layer.output_shape(shape)
        elif type(layer) not in ELEMENTWISE:
            break
    if len(windows) > 1:
        height, width = shape[:2]
        for layer in reversed(windows):
            (tall, down, _), (wide, across, _) = layer.windows()
            height, width = (height - 1) * down + tall, (width - 1) * across + wide
        if (height, width) != input_shape[:2]:
            layers.insert(0, _Crop((height, width)))
