"""Layers made of other layers."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.deriving import not_causal
from minidl.layers.shapes import Flatten, Rearranging, Reshape
from minidl.support import Shape, instance, is_ours, overrides, real, size_guard, trees

Path = tuple[Layer, ...]


# --8<-- [start:chain]
def forward_along(layers: Path, x: np.ndarray, ctx: Context) -> np.ndarray:
    for position, layer in enumerate(layers):
        child = ctx.child(position, layer) if ctx.needs_backward else ctx.fresh(layer)
        child.real_steps = ctx.real_steps
        x = layer.forward(x, child)
        ctx.real_steps = child.real_steps if child.real_steps is not None and trees.first(x).ndim == 3 else None
    return x


def backward_along(layers: Path, grad: np.ndarray, ctx: Context) -> np.ndarray:
    for position in reversed(range(len(layers))):
        child = ctx.child(position, layers[position])
        child.needs_input_grad = ctx.needs_input_grad or (position > 0 and child.follows_learning)
        grad = layers[position].backward(grad, child)
        if not child.needs_input_grad:
            break
    return grad


# --8<-- [end:chain]


def unsaturate_last(layers: Path, ctx: Context) -> None:
    if layers:
        layers[-1]._unsaturate(ctx.child(len(layers) - 1, layers[-1]))


def as_path(layers: Iterable[Layer], owner: str) -> Path:
    """A user's list of layers, checked. A model stays whole, although it can be iterated over."""
    if not isinstance(layers, Iterable):
        raise ValueError(f"Give the layers as a list: {owner}([{layers!r}]).")
    listed = [layers] if isinstance(layers, Layer) else layers
    return tuple(instance(f"Layer {i}", layer, Layer) for i, layer in enumerate(listed))


class Container(Layer):
    """Sends its input along one or more paths of layers. All but the two passes follows from those paths."""

    rowwise = traceable = stepwise = _takes_trees = True
    #: Whether it does nothing but apply its layers one after another.
    applies_in_turn = False

    def paths(self) -> Iterable[Path]:
        """The layers of each path, in the order in which they are applied."""
        raise NotImplementedError

    def joined_shape(self, shapes: list[Shape]) -> Shape:
        """The shape of an output row, given that at the end of each path."""
        raise NotImplementedError

    @property
    def takes_indices(self) -> bool:  # type: ignore[override]
        return any(layer.takes_indices for path in self.paths() for layer in path)

    def check_input(self, x: np.ndarray) -> None:
        for path in self.paths():
            for position, layer in enumerate(path):
                if not only_moves_values(layer):  # it is the first to do arithmetic
                    if type(layer).check_input is not Layer.check_input:
                        layer.check_input(forward_along(path[:position], x, Context()) if position else x)
                    break

    def _build_all(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None) -> None:
        if not self.built and overrides(self, "build"):
            self.build(input_shape, rng)
        for path in self.paths():
            shape = input_shape
            for layer in path:
                shape = layer.prepare(shape, rng, dtype)
                if guard := size_guard.get():
                    guard("output", trees.size(shape))

    def output_shape(self, input_shape: Shape) -> Shape:
        if overrides(self, "forward"):
            return super().output_shape(input_shape)
        shapes = []
        for path in self.paths():
            shapes.append(input_shape)
            for layer in path:
                shapes[-1] = layer.output_shape(shapes[-1])
        return self.joined_shape(shapes)


class Chain(Container):
    """Layers applied one after another. Its `backward` is the chain rule."""

    def __init__(self, layers: Iterable[Layer], *, lr_scale: float = 1.0) -> None:
        self.layers, self.lr_scale = as_path(layers, type(self).__name__), real("lr_scale", lr_scale)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return forward_along(self.layers, x, ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return backward_along(self.layers, grad, ctx)

    def _unsaturate(self, ctx: Context) -> None:
        unsaturate_last(self.layers, ctx)

    def paths(self) -> Iterable[Path]:
        return (self.layers,)

    def joined_shape(self, shapes: list[Shape]) -> Shape:
        return shapes[0]

    @property
    def applies_in_turn(self) -> bool:  # type: ignore[override]
        return not overrides(self, "forward", "backward")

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


def check_causal(layer: Layer) -> None:
    """Refuse a layer that cannot take a sequence in pieces. What a user's own does is seen as it runs."""
    for each in layer.walk():
        is_known = not overrides(each, "forward") or overrides(each, "why_not_causal")
        if why := each.why_not_causal() if is_known else None:
            raise not_causal(each, why)
        if not is_ours(type(each)) and not getattr(each, "return_sequences", True):
            raise not_causal(each, "it sums the steps up")


def only_moves_values(layer: Layer) -> bool:
    """Whether each output is one of the inputs as it came."""
    if isinstance(layer, Chain) and layer.applies_in_turn:
        return all(map(only_moves_values, layer.layers))
    return isinstance(layer, Rearranging) and not overrides(layer, "forward")
