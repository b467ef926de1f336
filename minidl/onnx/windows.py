"""The ONNX forms of convolution and pooling, for images and sequences of any size."""

from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.context import Context
from minidl.layers.scopes import Recalling, current
from minidl.layers.windows import Windowed, Windowed1D, margins, window_count
from minidl.onnx.moves import surround
from minidl.onnx.sequences import extent, shifted
from minidl.onnx.values import Value, example_of


def sliding(kind: str, layer: Any, x: Any, ctx: Context) -> Value:
    """`kind` is Conv, MaxPool or AveragePool."""
    graph, (n, *lengths, channels) = x.graph, x.shape
    windows = layer.windows() if isinstance(layer, Windowed) else [layer.window()]
    sizes, strides, _ = zip(*windows, strict=True)
    weights: list[Any] = []
    settings: dict[str, Any] = {"kernel_shape": sizes, "strides": strides}
    if kind == "Conv":
        weights, channels = [_kernel(layer, x), layer.bias], layer.filters
        settings |= {"kernel_shape": weights[0].shape[2:], "dilations": np.ravel(layer.dilation).tolist()}
        settings |= {"group": layer.groups}
    counts, sides = zip(*map(_along, lengths, windows, strict=True), strict=True)
    shape, fill = (n, *counts, channels), np.finfo(np.float32).min if kind == "MaxPool" else 0

    def slide(x: Any, **pads: Any) -> Any:
        return graph.channels_first(kind, x, *weights, shape=shape, **settings, **pads)

    widths = [(0, 0), *sides, (0, 0)]
    if isinstance(layer, Windowed1D) and ctx.real_steps is not None:
        first, count, moves = layer.placement(*extent(ctx.real_steps), sides[0][0])
        x, is_real = (shifted(surround(each, widths, 0), moves) for each in (x, ctx.real_steps))
        places = graph.range(shape[1])
        ctx.real_steps = ((places >= first) & (places < first + count)).astype(float)[:, :, None]
        return slide(np.where(is_real, x, fill)) * ctx.real_steps
    if not any(isinstance(side, Value) for side in _pads(sides)):
        return slide(x, pads=_pads(sides))
    y = slide(surround(x, widths, fill))
    return y / slide(surround(np.ones_like(x), widths, 0)) if kind == "AveragePool" else y


def transposed(layer: layers.ConvTranspose2D, x: Value, ctx: Context) -> Value:
    n, *lengths, _ = x.shape
    example = tuple(map(example_of, x.shape[1:]))
    with current.set(Recalling()):
        *sizes, filters = layer.output_shape(example)
    grown = [(a - b) * stride + size for a, b, stride, size in zip(lengths, example, layer.stride, sizes, strict=False)]
    gaps = [max(stride - size, 0) * isinstance(padding, str) for size, stride, padding in layer.windows()]
    geometry = {"strides": layer.stride, "pads": _pads(layer.margins(tuple(sizes))), "output_padding": gaps}
    weights = _kernel(layer, x), layer.bias
    return x.graph.channels_first("ConvTranspose", x, *weights, shape=(n, *grown, filters), **geometry)


def upsampled(layer: layers.Upsample2D, x: Value, ctx: Context) -> Value:
    (n, height, width, channels), (down, across) = x.shape, layer.size
    repeating = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    shape = n, height * down, width * across, channels
    return x.graph.channels_first("Resize", x, None, [1.0, 1.0, down, across], shape=shape, **repeating)


def _along(length: Any, window: tuple[int, int, Any]) -> tuple[Any, tuple[Any, Any]]:
    """The number of windows, and the margins. Without a stride, those are the same at any length."""
    size, stride, _ = window
    sides = margins(length if stride > 1 else size, *window)
    keeps_length = stride == 1 and sum(sides) == size - 1
    return length if keeps_length else window_count(length, *window), sides


def _kernel(layer: Any, x: Value) -> Value:
    return x.graph.weights((layer.weights, "channels first"), np.moveaxis(layer.weights.stored, [-1, -2], [0, 1]))


def _pads(sides: Any) -> list[Any]:
    """All that go before, then all that go after."""
    return [side for ends in zip(*sides, strict=True) for side in ends]
