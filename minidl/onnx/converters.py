"""Which function writes each layer into a graph, and those of the containers and the simple layers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.containers import Container, only_moves_values
from minidl.onnx import sequences, windows
from minidl.onnx.graph import Graph, Value
from minidl.sequential import Sequential
from minidl.support import Shape, is_ours, overrides

#: Takes the graph, the layer, its input, and a row shape that the input may have. Only its features are certain.
Converter = Callable[[Graph, Any, Value, Shape], Value]
#: The methods that decide a layer's output. A subclass that replaces one is no longer the layer we know.
_COMPUTING_METHODS = (
    *("forward", "predict", "normalize", "padded", "margins", "as_images"),
    *("step", "times", "input_bias", "barriers", "weighing", "by_head"),
)


def converter(layer: layers.Layer) -> Converter | None:
    """None for a layer that has no ONNX form."""
    kind = next(base for base in type(layer).__mro__ if is_ours(base))
    return None if overrides(layer, *_COMPUTING_METHODS) else _CONVERTERS.get(kind)


def write(graph: Graph, layer: layers.Layer, x: Value, shape: Shape) -> Value:
    """Add a layer to the graph, and return its output."""
    convert = converter(layer)
    assert convert is not None
    if not isinstance(layer, Container) and not only_moves_values(layer):
        x = x.astype(np.float64 if any(layer is each for each in graph.wide_layers) else np.float32)
    return convert(graph, layer, x, shape)


def _along(graph: Graph, path: tuple[layers.Layer, ...], x: Value, shape: Shape) -> Value:
    for layer in path:
        x, shape = write(graph, layer, x, shape), layer.output_shape(shape)
    return x


def _branches(graph: Graph, layer: layers.Parallel, x: Value, shape: Shape) -> Value:
    before, outputs, masks = graph.real_steps, [], []
    for path in layer.paths():
        graph.real_steps = before
        outputs.append(_along(graph, path, x, shape).astype(np.float32))
        masks += [] if graph.real_steps is None else [graph.real_steps]
    graph.real_steps = graph.op("Min", *masks) if masks else None
    if layer.merge == "concat":
        return graph.op("Concat", *outputs, axis=-1)
    return functools.reduce(operator.add if layer.merge == "add" else operator.mul, outputs)


def _dense(graph: Graph, layer: layers.Dense, x: Value, shape: Shape) -> Value:
    if len(shape) == 1:
        return graph.op("Gemm", x, layer.weights, layer.bias)
    return graph.op("MatMul", x, layer.weights) + layer.bias


def _select(graph: Graph, layer: layers.Select, x: Value, shape: Shape) -> Value:
    if not isinstance(layer.index, slice):
        return graph.op("Gather", x, graph.integers(layer.index), axis=layer.axis)
    step, far = layer.index.step or 1, 2**62
    start, stop = (0, far) if step > 0 else (-1, -far)
    start = start if layer.index.start is None else layer.index.start
    stop = stop if layer.index.stop is None else layer.index.stop
    return graph.op("Slice", x, *(graph.integers([each]) for each in (start, stop, layer.axis, step)))


def _global_pool(graph: Graph, layer: layers.GlobalAvgPool2D, x: Value, shape: Shape) -> Value:
    return graph.op("Flatten", graph.channels_first("GlobalAveragePool", x, 3))


def _reshape(graph: Graph, layer: layers.Reshape, x: Value, shape: Shape) -> Value:
    return x.reshape(0, *layer.shape)


def _batch_norm(graph: Graph, layer: layers.BatchNorm, x: Value, shape: Shape) -> Value:
    weights = layer.scale, layer.offset, layer.mean, layer.variance
    return graph.channels_first("BatchNormalization", x, len(shape), *weights, epsilon=layer.eps)


def _layer_norm(graph: Graph, layer: layers.LayerNorm, x: Value, shape: Shape) -> Value:
    return graph.op("LayerNormalization", x, layer.scale, layer.offset, epsilon=layer.eps)


def _standardize(graph: Graph, layer: layers.Standardize, x: Value, shape: Shape) -> Value:
    return (x - layer.mean - layer.remainder) / layer.spread


def _gelu(graph: Graph, layer: layers.GELU, x: Value, shape: Shape) -> Value:
    half = x * (x * x * (layer.CUBIC / 2) + layer.LINEAR / 2)
    return x * ((graph.op("Tanh", half) + 1) * 0.5)  # the sigmoid, in the form that runtimes know as GELU's


def _operator(kind: str) -> Converter:
    return lambda graph, layer, x, shape: graph.op(kind, x)


_CONVERTERS: dict[type, Converter] = {
    Sequential: lambda graph, layer, x, shape: _along(graph, layer.layers, x, shape),
    layers.Parallel: _branches,
    layers.Residual: _branches,
    layers.Dense: _dense,
    layers.Conv1D: functools.partial(windows.sliding, "Conv"),
    layers.Conv2D: functools.partial(windows.sliding, "Conv"),
    layers.MaxPool1D: functools.partial(windows.sliding, "MaxPool"),
    layers.MaxPool2D: functools.partial(windows.sliding, "MaxPool"),
    layers.AvgPool2D: functools.partial(windows.sliding, "AveragePool"),
    layers.ConvTranspose2D: windows.transposed,
    layers.Upsample2D: windows.upsampled,
    layers.GlobalAvgPool2D: _global_pool,
    layers.GlobalAvgPool1D: sequences.global_mean,
    layers.Embedding: sequences.embedding,
    layers.PositionEmbedding: sequences.positions,
    layers.SelfAttention: sequences.attention,
    layers.RNN: functools.partial(sequences.recurrent, "RNN"),
    layers.GRU: functools.partial(sequences.recurrent, "GRU"),
    layers.LSTM: functools.partial(sequences.recurrent, "LSTM"),
    layers.Flatten: _reshape,
    layers.Reshape: _reshape,
    layers.Select: _select,
    layers.BatchNorm: _batch_norm,
    layers.LayerNorm: _layer_norm,
    layers.Standardize: _standardize,
    layers.Dropout: _operator("Identity"),
    layers.RandomShift: _operator("Identity"),
    layers.RandomFlip: _operator("Identity"),
    layers.Sigmoid: _operator("Sigmoid"),
    layers.Softmax: _operator("Softmax"),
    layers.Tanh: _operator("Tanh"),
    layers.ReLU: _operator("Relu"),
    layers.LeakyReLU: lambda graph, layer, x, shape: graph.op("LeakyRelu", x, alpha=layer.slope),
    layers.GELU: _gelu,
}
