"""Layers made of other layers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.shapes import Flatten, Reshape
from minidl.support.arguments import Shape, instance, real
from minidl.support.budget import size_guard
from minidl.support.configurable import overrides


class Chain(Layer):
    """Layers applied one after another. Its `backward` is the chain rule."""

    rowwise = traceable = True
    #: Whether it stands for a part of another model.
    is_slice = False

    def __init__(self, layers: Iterable[Layer], *, lr_scale: float = 1.0) -> None:
        if isinstance(layers, Chain):
            layers = [layers]
        if not isinstance(layers, Iterable):
            raise ValueError(f"Give the layers as a list: {type(self).__name__}([{layers!r}]).")
        self.layers = tuple(instance(f"Layer {i}", layer, Layer) for i, layer in enumerate(layers))
        self.lr_scale = real("lr_scale", lr_scale)

    # --8<-- [start:chain]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        for position, layer in enumerate(self.layers):
            x = layer.forward(x, ctx.child(position, layer))
        return x

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        for position in reversed(range(len(self.layers))):
            layer = self.layers[position]
            child = ctx.child(position, layer)
            child.needs_input_grad = ctx.needs_input_grad or position > 0
            grad = layer.backward(grad, child)
        return grad

    # --8<-- [end:chain]

    @property
    def takes_indices(self) -> bool:  # type: ignore[override]
        return any(layer.takes_indices for layer in self.layers)

    @property
    def applies_in_turn(self) -> bool:
        """Whether it does nothing but apply its layers one after another."""
        return not overrides(self, "forward", "backward")

    @property
    def checks_all_indices(self) -> bool:
        """Whether only the first layer takes indices, so that `check_input` covers them all."""
        first = self.layers[0] if self.layers else None
        return not any(later.takes_indices for later in self.layers[1:]) and getattr(first, "checks_all_indices", True)

    def leading(self) -> Layer | None:
        """The first layer that does more with the input than reshape it."""
        return next((layer for layer in self.in_turn() if type(layer) not in (Flatten, Reshape)), None)

    def in_turn(self) -> Iterator[Layer]:
        """The layers that it applies one after another, with plain containers opened up."""
        if not self.applies_in_turn:
            yield self
            return
        for layer in self.layers:
            yield from layer.in_turn() if isinstance(layer, Chain) else [layer]

    def check_input(self, x: np.ndarray) -> None:
        for layer in self.layers:
            if type(layer) not in (Flatten, Reshape):  # those two leave the values for the next to judge
                return layer.check_input(x)

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        if not self.built:
            self.build(input_shape, rng)
        shape = input_shape
        for layer in self.layers:
            shape = layer.prepare(shape, rng, dtype)
            if guard := size_guard.get():
                guard("output", math.prod(shape))
        self.built = True
        return super().prepare(input_shape, rng, dtype)

    def output_shape(self, input_shape: Shape) -> Shape:
        if overrides(self, "forward"):
            return super().output_shape(input_shape)
        for layer in self.layers:
            input_shape = layer.output_shape(input_shape)
        return input_shape


def output_sizes(layers: Iterable[Layer], shape: Shape) -> Iterator[int]:
    """How many values each layer, nested ones too, gives for one row."""
    for layer in layers:
        if isinstance(layer, Chain) and not overrides(layer, "forward"):
            yield from output_sizes(layer.layers, shape)
        shape = layer.output_shape(shape)
        yield math.prod(shape)


class Residual(Chain):
    """A skip connection: $y = x + f(x)$, where $f$ is `layers` in turn and keeps the shape.

    Examples:
        >>> from minidl import Dense, ReLU, Residual, Sequential
        >>> Sequential([Residual([Dense(16), ReLU(), Dense(4)])], input_shape=(4,)).output_shape((4,))
        (4,)
    """

    applies_in_turn = False

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return x + super().forward(x, ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        inner = super().backward(grad, ctx)
        return grad + inner if ctx.needs_input_grad else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        shape = super().output_shape(input_shape)
        if shape != input_shape:
            raise ValueError(
                f"The layers in a Residual must keep the shape, but they turn {input_shape} into {shape}. "
                'End them with as many units or filters as come in, and convolve with padding="same".'
            )
        return shape
