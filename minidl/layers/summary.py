"""A model as a table of layers, shapes and parameter counts."""

from collections.abc import Iterator

from minidl.layers.base import Layer
from minidl.layers.containers import Chain
from minidl.layers.parameter import Parameter
from minidl.support.arguments import Shape
from minidl.support.configurable import overrides


def _count(parameters: list[Parameter]) -> int:
    return sum(parameter.value.size for parameter in parameters)


def _layer_rows(chain: Chain, shape: Shape | None, indent: str = "") -> Iterator[list[str]]:
    for layer in chain.layers:
        output = None if shape is None else layer.output_shape(shape)
        shown = "?" if output is None else f"({', '.join(map(str, ['n', *output]))})"
        if isinstance(layer, Chain) and not overrides(layer, "forward"):
            yield [indent + type(layer).__name__, shown, ""]
            yield from _layer_rows(layer, shape, indent + "  ")
        else:
            yield [indent + _label(layer), shown, f"{_count(layer.parameters()):,}" if layer.built else "?"]
        shape = output


def _label(layer: Layer) -> str:
    text = " ".join(repr(layer).split())
    return text if len(text) <= 60 else text[:56] + "...)"


def table(model: Chain, input_shape: Shape | None) -> list[list[str]]:
    """The heading, a row for each layer, and the totals."""
    rows = [["layer", "output", "parameters"], *_layer_rows(model, input_shape)]
    if input_shape is None:
        return [*rows, ["not built: give input_shape=, or data", "", ""]]
    scales = model.scales()
    rows.append(["total", "", f"{_count(list(scales)):,}"])
    if frozen := _count([parameter for parameter, scale in scales.items() if not scale]):
        rows.append(["frozen", "", f"{frozen:,}"])
    return rows
