"""How much room a row takes on its way through some layers."""

from collections.abc import Iterable, Iterator

from minidl.layers.base import Layer
from minidl.layers.containers import Container
from minidl.layers.steps import AlongSteps
from minidl.support import Shape, overrides, trees


def _shapes_along(layers: Iterable[Layer], shape: Shape) -> Iterator[tuple[Layer, Shape, Shape]]:
    """Each layer, nested ones too, with the shape of a row of its input and of its output."""
    for layer in layers:
        if isinstance(layer, Container) and not overrides(layer, "forward"):
            for path in layer.paths():
                yield from _shapes_along(path, shape)
        yield layer, shape, (shape := layer.output_shape(shape))


def values_per_row(layers: Iterable[Layer], shape: Shape) -> int:
    """Roughly how many values a row takes up on its way through."""
    return trees.size(shape) + sum(
        trees.size(output) + (layer.inner_values(*trees.first(given)) if isinstance(layer, AlongSteps) else 0)
        for layer, given, output in _shapes_along(layers, shape)
    )
