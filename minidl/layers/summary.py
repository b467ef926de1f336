"""A model as a table of layers, shapes and parameter counts."""

from collections.abc import Iterator

from minidl.layers.base import Layer
from minidl.layers.branches import Parallel, Residual
from minidl.layers.containers import Chain, Container, Path
from minidl.layers.parameter import Parameter
from minidl.support import Shape, overrides, trees


def _count(parameters: list[Parameter]) -> int:
    return sum(parameter.value.size for parameter in parameters)


def _layer_rows(layers: Path, shape: Shape | None, indent: str = "") -> Iterator[list[str]]:
    for layer in layers:
        output = None if shape is None else layer.output_shape(shape)
        if isinstance(layer, Container) and not overrides(layer, "forward"):
            merge = f" ({layer.merge})" if type(layer) is Parallel and layer.merge else ""
            yield [indent + type(layer).__name__ + merge, _shown(output), ""]
            yield from _inner_rows(layer, shape, indent + "  ")
        else:
            yield [indent + _label(layer), _shown(output), f"{_count(layer.parameters()):,}" if layer.built else "?"]
        shape = output


def _inner_rows(container: Container, shape: Shape | None, indent: str) -> Iterator[list[str]]:
    for number, path in enumerate(container.paths(), 1):
        if number == 1 and isinstance(container, Chain | Residual):
            yield from _layer_rows(path, shape, indent)
        elif isinstance(container, Residual):
            yield from [[indent + "shortcut", "", ""], *_layer_rows(path, shape, indent + "  ")] if path else []
        else:
            names = getattr(container, "branches", None)
            label = repr([*names][number - 1]) if type(names) is dict else number
            yield [f"{indent}branch {label}" + ("" if path else ": the input"), "" if path else _shown(shape), ""]
            yield from _layer_rows(path, shape, indent + "  ")


def _shown(shape: Shape | None) -> str:
    if trees.is_tree(shape):
        return ", ".join(f"{key}{': ' * bool(key)}{_shown(each)}" for key, each in trees.named("", shape).items())
    return "?" if shape is None else f"({', '.join(map(str, ['n', *shape]))})"


def _label(layer: Layer) -> str:
    text = " ".join(repr(layer).split())
    return text if len(text) <= 60 else text[:56] + "...)"


def table(model: Chain, input_shape: Shape | None) -> list[list[str]]:
    """The heading, a row for each layer, and the totals."""
    rows = [["layer", "output", "parameters"], *_layer_rows(model.layers, input_shape)]
    if input_shape is None:
        return [*rows, ["not built: give input_shape=, or data", "", ""]]
    scales = model.scales()
    rows.append(["total", "", f"{_count(list(scales)):,}"])
    if frozen := _count([parameter for parameter, scale in scales.items() if not scale]):
        rows.append(["frozen", "", f"{frozen:,}"])
    return rows
