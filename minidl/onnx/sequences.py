"""The ONNX forms of the layers for sequences. Each works at any length, and leaves padded steps out."""

import math
from typing import Any

import numpy as np

from minidl import layers
from minidl.onnx.graph import Graph, Value
from minidl.support import Shape

LOWEST = np.finfo(np.float32).min
#: For each operator, where its gates are among ours, and what it needs to be the same function.
_RECURRENT: dict[str, Any] = {
    "RNN": ([0], {}),
    "GRU": ([0, 1, 2], {"linear_before_reset": 1}),
    "LSTM": ([0, 3, 1, 2], {}),
}


def extent(real_steps: Value) -> tuple[Value, Value]:
    """Each row's first real step and how many it has, both of shape `(n, 1)`."""
    return (real_steps.cumsum(1) == 0).sum(1), real_steps.sum(1)


def shifted(graph: Graph, x: Value, moves: Value) -> Value:
    """Each row moved along by its number of steps, and filled in with zeros."""
    sources = (x.places() - moves).reshape(0, 0, 1)
    exists = (sources >= 0) * (sources < x.length(1))
    return graph.op("GatherND", x, (sources * exists).astype(np.int64), batch_dims=1) * exists


def embedding(graph: Graph, layer: layers.Embedding, x: Value, shape: Shape) -> Value:
    wrong = (x < 0) + (x > x // 1)
    if layer.padding is not None:
        is_real = 1 - (x == layer.padding)
        so_far = is_real.cumsum(1)
        wrong = wrong + (1 - is_real) * (so_far > 0) * (so_far < is_real.sum(1).reshape(0, 1))
        graph.real_steps = is_real.reshape(0, 0, 1)
    # What predict refuses must fail here too. Gather fails past the end, but would read -1 as the last row.
    indices = graph.where(wrong, layer.count, x).astype(np.int64)
    y = graph.op("Gather", graph.constant(layer.weights), indices)
    return y if layer.padding is None else y * graph.real_steps


def positions(graph: Graph, layer: layers.PositionEmbedding, x: Value, shape: Shape) -> Value:
    real = graph.real_steps
    places = x.places() if real is None else real.reshape(0, 0).cumsum(1).at_least(1) - 1
    return x + graph.op("Gather", graph.constant(layer.weights), places.astype(np.int64))


def attention(graph: Graph, layer: layers.SelfAttention, x: Value, shape: Shape) -> Value:
    size = shape[1] // layer.heads
    heads = (graph.op("MatMul", x, layer.weights) + layer.bias).reshape(0, 0, -1, size).transpose(0, 2, 1, 3)
    q, k, v = graph.outputs(3, "Split", heads, axis=1)
    scores = graph.op("MatMul", q / math.sqrt(size), k.transpose(0, 1, 3, 2))
    if layer.causal or graph.real_steps is not None:
        seen = x.places()
        looking = seen.reshape(-1, 1)
        allowed: Any = looking >= seen if layer.causal else 1
        if graph.real_steps is not None:
            allowed = allowed * graph.real_steps.reshape(0, 1, 1, -1) + (looking == seen)
        scores = graph.where(allowed, scores, LOWEST)
    mixed = graph.op("MatMul", graph.op("Softmax", scores), v).transpose(0, 2, 1, 3).reshape(0, 0, shape[1])
    return graph.op("MatMul", mixed, layer.output_weights) + layer.output_bias


def recurrent(kind: str, graph: Graph, layer: layers.RNN, x: Value, shape: Shape) -> Value:
    order, options = _RECURRENT[kind]

    def in_their_order(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, layer.units)[:, order].reshape(array.shape)

    biases = np.zeros((2, layer.blocks * layer.units))  # of the input and of the state
    biases[: layer.bias.value.ndim] = layer.bias.value
    matrices = (layer.weights, layer.recurrent_weights)
    inputs: list[Any] = [graph.constant(in_their_order(each.value).T[None], key=(each, kind)) for each in matrices]
    inputs.append(in_their_order(biases).reshape(1, -1))
    if (real := graph.real_steps) is not None:  # the operators take padding at the end only
        start, length = extent(real)
        x = shifted(graph, x, 0 - start)
        inputs.append(length.at_least(1).reshape(-1).astype(np.int32))
    options = {**options, "hidden_size": layer.units, "direction": "reverse" if layer.reverse else "forward"}
    every, last = graph.outputs(2, kind, x.transpose(1, 0, 2), *inputs, **options)
    if layer.return_sequences:
        y = every.transpose(2, 0, 1, 3).reshape(0, 0, layer.units)
        return y if real is None else shifted(graph, y, start) * real
    graph.real_steps, y = None, last.reshape(-1, layer.units)
    return y if real is None else y * (length > 0)


def global_mean(graph: Graph, layer: layers.GlobalAvgPool1D, x: Value, shape: Shape) -> Value:
    real, graph.real_steps = graph.real_steps, None
    return x.sum(1) / x.length(1) if real is None else (x * real).sum(1) / real.sum(1).at_least(1)
