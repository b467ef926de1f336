"""The ONNX form of the recurrent layers. It works at any length, and leaves padded steps out."""

from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.context import Context
from minidl.support.trees import Tree

#: For each layer, where its operator's gates are among ours, and what that needs to be the same function.
_RECURRENT: dict[type, Any] = {
    layers.RNN: ([0], {}),
    layers.GRU: ([0, 1, 2], {"linear_before_reset": 1}),
    layers.LSTM: ([0, 3, 1, 2], {}),
}


def extent(real_steps: Any) -> tuple[Any, Any]:
    """Each row's first real step and how many it has, both of shape `(n, 1)`."""
    return (real_steps.cumsum(1) == 0).sum(1), real_steps.sum(1).astype(int)


def shifted(x: Any, moves: Any) -> Any:
    """Each row moved along by its number of steps, and filled in with zeros."""
    sources = (x.graph.range(x.shape[1]) - moves)[:, :, None]
    exists = (sources >= 0) & (sources < x.shape[1])
    return x.graph.op("GatherND", x, sources * exists, batch_dims=1) * exists


def recurrent(layer: Any, x: Tree, ctx: Context) -> Tree:
    x, *given = x if isinstance(x, tuple) else [x]
    graph, real, (n, steps, _) = x.graph, ctx.real_steps, x.shape
    kind = next(each for each in _RECURRENT if isinstance(layer, each))
    order, options = _RECURRENT[kind]

    def in_their_order(array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1, layer.units)[:, order].reshape(array.shape)

    biases = np.zeros((2, layer.blocks * layer.units))  # of the input and of the state
    biases[: layer.bias.stored.ndim] = layer.bias.stored
    matrices = (layer.weights, layer.recurrent_weights)
    inputs = [graph.weights((each, kind), in_their_order(each.stored).T[None]) for each in matrices]
    inputs += [graph.weights((layer.bias, kind), in_their_order(biases).reshape(1, -1)), None]
    if real is not None:  # the operators take padding at the end only
        start, length = extent(real)
        x, inputs[-1] = shifted(x, -start), np.maximum(length[:, 0], 1).astype(np.int32)
    inputs += [each[None].astype(float) for each in given]
    options = {**options, "hidden_size": layer.units, "direction": "reverse" if layer.reverse else "forward"}
    every, *state = graph.outputs(1 + layer.states, kind.__name__, x.swapaxes(0, 1), *inputs, **options)
    every.shape = (steps, 1, n, layer.units)
    state = [graph.op("Squeeze", each, graph.integers([0]), shape=(n, layer.units)) for each in state]
    y = every.transpose(2, 0, 1, 3).reshape(n, steps, layer.units)
    if real is not None:
        y = shifted(y, start) * real
        state = [np.where(length > 0, last, first) for last, first in zip(state, given or [0, 0], strict=False)]
    y = y if layer.return_sequences else state[0]
    return (y, *state) if layer.return_state else y
