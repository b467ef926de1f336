"""The ONNX forms of convolution and pooling, for images and sequences of any size."""

from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.windows import Windowed, Windowed1D, margins
from minidl.onnx.graph import Graph, Value
from minidl.onnx.sequences import LOWEST, extent, shifted
from minidl.support import Shape


def sliding(kind: str, graph: Graph, layer: Windowed | Windowed1D, x: Value, shape: Shape) -> Value:
    """`kind` is Conv, MaxPool or AveragePool."""
    windows = layer.windows() if isinstance(layer, Windowed) else [layer.window()]
    sizes, strides, _ = zip(*windows, strict=True)
    weights = [_kernel(graph, layer), layer.bias] if isinstance(layer, layers.Conv1D | layers.Conv2D) else []
    fill = LOWEST if kind == "MaxPool" else 0

    def slide(x: Value, **pads: Any) -> Value:
        return graph.channels_first(kind, x, len(shape), *weights, kernel_shape=sizes, strides=strides, **pads)

    if graph.real_steps is None and not any(stride > 1 and padding == "same" for _, stride, padding in windows):
        return slide(x, pads=_pads([margins(length, *window) for length, window in zip(shape, windows, strict=False)]))
    sides = [margins(x.length(axis), *window) for axis, window in enumerate(windows, 1)]  # known only as it runs
    if isinstance(layer, Windowed1D) and graph.real_steps is not None:
        first, count, moves = layer.placement(*extent(graph.real_steps), sides[0][0])
        x, is_real = (shifted(graph, _padded(graph, each, sides, 0), moves) for each in (x, graph.real_steps))
        y = slide(graph.where(is_real, x, fill))
        places = y.places()
        graph.real_steps = ((places >= first) * (places < first + count)).reshape(0, 0, 1)
        return y * graph.real_steps
    y = slide(_padded(graph, x, sides, fill))
    return y / slide(_padded(graph, 0 * x + 1, sides, 0)) if kind == "AveragePool" else y


def transposed(graph: Graph, layer: layers.ConvTranspose2D, x: Value, shape: Shape) -> Value:
    gaps = [max(stride - size, 0) * isinstance(padding, str) for size, stride, padding in layer.windows()]
    geometry = {"strides": layer.stride, "pads": _pads(layer.margins(layer.output_shape(shape)))}
    return graph.channels_first(
        "ConvTranspose", x, 3, _kernel(graph, layer), layer.bias, output_padding=gaps, **geometry
    )


def upsampled(graph: Graph, layer: layers.Upsample2D, x: Value, shape: Shape) -> Value:
    no_region = Value(graph, "", np.float32)
    repeating = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.channels_first("Resize", x, 3, no_region, [1, 1, *layer.size], **repeating)


def _kernel(graph: Graph, layer: Any) -> Value:
    return graph.constant(np.moveaxis(layer.weights.value, [-1, -2], [0, 1]), key=(layer.weights, "channels first"))


def _pads(sides: Any) -> list[Any]:
    """All that go before, then all that go after."""
    return [side for ends in zip(*sides, strict=True) for side in ends]


def _padded(graph: Graph, x: Value, sides: list[tuple[Any, Any]], fill: Any) -> Value:
    pads = _pads([(0, 0), *sides, (0, 0)])
    amounts = [each.reshape(1) if isinstance(each, Value) else graph.constant([each]) for each in pads]
    return graph.op("Pad", x, graph.op("Concat", *amounts, axis=0).astype(np.int64), fill)
