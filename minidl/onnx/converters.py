"""What runs in place of a built-in `forward` that would fix a length, or be slower than ONNX's own operator."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.context import Context
from minidl.layers.steps import positions
from minidl.onnx import sequences, windows
from minidl.onnx.values import Value


class Altered:
    """A layer, seen with some other attributes."""

    def __init__(self, layer: layers.Layer, **attributes: Any) -> None:
        vars(self).update(attributes, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _counting_steps(x: Any, ctx: Context, layer: layers.Layer) -> Context:
    """A context in which `positions` counts the real steps, since `np.arange` would need their number."""
    own = ctx.fresh(layer)
    if own.real_steps is None:
        own.real_steps = np.ones_like(x, shape=(1, x.shape[1], 1))
    return own


def _positions(layer: layers.PositionEmbedding, x: Any, ctx: Context) -> Value:
    return x + np.take(layer.weights.value, positions(x, _counting_steps(x, ctx, layer)), axis=0)


def _attention(layer: Any, x: Any, ctx: Context) -> Any:
    """All the pairs at once, since blocks would need their number."""
    if isinstance(layer, layers.SelfAttention):
        ctx = _counting_steps(x, ctx, layer) if layer.rotary else ctx
        free: Any = Altered(layer, arange=x.graph.range)
        layer = Altered(layer, sides=functools.partial(layers.SelfAttention.sides, free))
    whole: Any = Altered(layer, in_blocks=lambda work, queries, keys, _: work(queries, keys), _reads_padding=False)
    return layers.SelfAttention.forward(whole, x, ctx)


def _global_pool(layer: layers.GlobalAvgPool2D, x: Value, ctx: Context) -> Value:
    n, *_, channels = x.shape
    return x.graph.channels_first("GlobalAveragePool", x, shape=(n, 1, 1, channels)).reshape(n, channels)


def _batch_norm(layer: layers.BatchNorm, x: Value, ctx: Context) -> Value:
    weights = layer.scale, layer.offset, layer.mean, layer.variance
    return x.graph.channels_first("BatchNormalization", x, *weights, epsilon=layer.eps)


def _layer_norm(layer: layers.LayerNorm, x: Value, ctx: Context) -> Value:
    return x.graph.op("LayerNormalization", x, layer.scale, layer.offset, epsilon=layer.eps)


def _gelu(layer: layers.GELU, x: Any, ctx: Context) -> Value:
    """In the forms that runtimes know as GELU's."""
    if layer.exact:
        return x * (x.graph.op("Erf", x / math.sqrt(2)) + 1) * 0.5
    return x * ((np.tanh(x * (x * x * (layer.CUBIC / 2) + layer.LINEAR / 2)) + 1) * 0.5)


#: Each takes the arguments of the `forward` that it stands for.
CONVERTERS: dict[Any, Callable[..., Any]] = {
    layers.Conv1D.forward: functools.partial(windows.sliding, "Conv"),
    layers.Conv2D.forward: functools.partial(windows.sliding, "Conv"),
    layers.MaxPool1D.forward: functools.partial(windows.sliding, "MaxPool"),
    layers.MaxPool2D.forward: functools.partial(windows.sliding, "MaxPool"),
    layers.AvgPool2D.forward: functools.partial(windows.sliding, "AveragePool"),
    layers.ConvTranspose2D.forward: windows.transposed,
    layers.Upsample2D.forward: windows.upsampled,
    layers.GlobalAvgPool2D.forward: _global_pool,
    layers.RNN.forward: sequences.recurrent,  # GRU's and LSTM's too
    layers.PositionEmbedding.forward: _positions,
    layers.SelfAttention.forward: _attention,  # CrossAttention's too
    layers.BatchNorm.forward: _batch_norm,
    layers.LayerNorm.forward: _layer_norm,
    layers.LeakyReLU.forward: lambda layer, x, ctx: x.graph.op("LeakyRelu", x, alpha=layer.slope),
    layers.GELU.forward: _gelu,
}
