"""Each layer in JAX: its initial weights, and its forward pass as a function of them."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from arrays import initial_weight
from jax import Array, lax, nn
from workloads import Layer

PLAIN = {
    "ReLU": nn.relu, "Sigmoid": nn.sigmoid, "Tanh": jnp.tanh, "Softmax": nn.softmax, "GELU": nn.gelu,
    "SiLU": nn.silu, "Mish": nn.mish, "Softsign": nn.soft_sign, "GLU": nn.glu,
    "Flatten": lambda x: x.reshape(len(x), -1),
    "GlobalAvgPool2D": lambda x: x.mean(axis=(1, 2)),
}  # fmt: skip


@dataclass
class Pass:
    """One forward pass: the seed of its noise, the length before padding if there is any, and the added losses."""

    seed: Any = 0
    length: Any = None
    losses: list[Array] = field(default_factory=list)

    def real_steps(self, x: Array) -> Array | None:
        return None if self.length is None else jnp.arange(x.shape[1]) < self.length


def affine(*shape: int) -> tuple[np.ndarray, np.ndarray]:
    return initial_weight(*shape), np.zeros(shape[-1], np.float32)


def initial_weights(layer: Layer, x: Any) -> Any:
    width = x.shape[-1]
    match layer:
        case ("Dense", units):
            return affine(width, units)
        case ("Conv1D", filters, size):
            return affine(size, width, filters)
        case ("Conv2D", filters, size, _, _):
            return affine(size, size, width, filters)
        case ("UnbiasedConv2D", filters, size, _, groups):
            return initial_weight(size, size, width // groups, filters)
        case ("SparseDense", columns, units):
            return affine(columns, units)
        case ("Embedding", count, size):
            return initial_weight(count, size)
        case ("PositionEmbedding", length):
            return initial_weight(length, width)
        case ("BatchNorm" | "LayerNorm",):
            return np.ones(width, np.float32), np.zeros(width, np.float32)
        case ("SelfAttention" | "TwoWayAttention", _):
            return affine(width, 3 * width), affine(width, width)
        case ("LSTM", units, _):
            bias = np.repeat(np.float32([0, 1, 0, 0]), units)
            return (initial_weight(width, 4 * units), bias), initial_weight(units, 4 * units)
        case ("GRU", units, _):
            return affine(width, 3 * units), affine(units, 3 * units)
        case ("Residual", inner):
            return initial_parameters(inner, x)
    return ()


def initial_parameters(layers: tuple[Layer, ...], x: Any) -> list:
    parameters = []
    for layer in layers:
        parameters.append(initial_weights(layer, x))
        x = jax.eval_shape(partial(apply, layer, this_pass=Pass()), parameters[-1], x)
    return parameters


def linear(weights: Any, x: Array) -> Array:
    """As one product of matrices, whatever the rank."""
    return (x.reshape(-1, x.shape[-1]) @ weights[0] + weights[1]).reshape(*x.shape[:-1], -1)


def attend(weights: Any, x: Array, heads: int, allowed: Any) -> Array:
    n, steps, _ = x.shape
    q, k, v = linear(weights[0], x).reshape(n, steps, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = jnp.where(True if allowed is None else allowed, q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf)
    return linear(weights[1], (nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))


def depthwise(kernel: Array, x: Array, stride: int) -> Array:
    """As a sum of shifted pictures. On a CPU, a grouped convolution trains many times more slowly."""
    size, (_, height, width, _) = len(kernel), x.shape
    x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
    return sum(x[:, i : i + height : stride, j : j + width : stride] * kernel[i, j] for i, j in np.ndindex(size, size))


def lstm_step(weights: Any, state: tuple[Array, Array], from_x: Array) -> Any:
    i, f, g, o = jnp.split(from_x + state[0] @ weights, 4, axis=1)
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    h = nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def gru_step(weights: Any, h: Array, from_x: Array) -> Any:
    p, q = jnp.split(from_x, 3, axis=1), jnp.split(linear(weights, h), 3, axis=1)
    z, r = nn.sigmoid(p[0] + q[0]), nn.sigmoid(p[1] + q[1])
    h = z * h + (1 - z) * jnp.tanh(p[2] + r * q[2])
    return h, h


def apply(layer: Layer, weights: Any, x: Array, this_pass: Pass) -> Array:
    match layer:
        case ("Dense", _):
            return linear(weights, x)
        case ("Conv1D", _, _):
            axes = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(x, weights[0], (1,), "VALID", None, None, axes) + weights[1]
        case ("Conv2D", _, _, stride, padding):
            axes, sides = ("NHWC", "HWIO", "NHWC"), padding if isinstance(padding, str) else [(padding, padding)] * 2
            return lax.conv_general_dilated(x, weights[0], (stride, stride), sides, None, None, axes) + weights[1]
        case ("UnbiasedConv2D", _, 1, 1, 1):
            return linear((weights[0, 0], 0), x)
        case ("UnbiasedConv2D", filters, size, stride, 1):
            return apply(("Conv2D", filters, size, stride, size // 2), (weights, 0), x, this_pass)
        case ("UnbiasedConv2D", _, _, stride, _):
            return depthwise(weights, x, stride)
        case ("SparseDense", _, _):
            return (weights[0][x[:, 0].astype(int)] * x[:, 1, :, None]).sum(axis=1) + weights[1]
        case ("GlobalAvgPool1D",):
            real = this_pass.real_steps(x)
            return x.mean(axis=1, where=None if real is None else real[:, None])
        case ("MaxPool1D", size):
            return x[:, : x.shape[1] // size * size].reshape(len(x), -1, size, x.shape[2]).max(axis=2)
        case ("MaxPool2D", size):
            # On a CPU this trains faster than lax.reduce_window.
            height, width = x.shape[1] // size, x.shape[2] // size
            windows = x[:, : height * size, : width * size].reshape(len(x), height, size, width, size, -1)
            return windows.max(axis=(2, 4))
        case ("Embedding", _, _):
            return weights[x]
        case ("PositionEmbedding", _):
            return x + weights
        case ("BatchNorm" | "LayerNorm" as name,):
            axes = -1 if name == "LayerNorm" else tuple(range(x.ndim - 1))
            return nn.standardize(x, axes, epsilon=1e-5) * weights[0] + weights[1]
        case ("SelfAttention", heads):
            return attend(weights, x, heads, np.tri(x.shape[1], dtype=bool))
        case ("TwoWayAttention", heads):
            return attend(weights, x, heads, this_pass.real_steps(x))
        case ("LSTM" | "GRU" as name, units, return_sequences):
            zeros = jnp.zeros((len(x), units))
            step, state = (lstm_step, (zeros, zeros)) if name == "LSTM" else (gru_step, zeros)
            outputs = lax.scan(partial(step, weights[1]), state, linear(weights[0], x.swapaxes(0, 1)))[1]
            return (
                outputs.swapaxes(0, 1)
                if return_sequences
                else outputs[(0 if this_pass.length is None else this_pass.length) - 1]
            )
        case ("Residual", inner):
            return x + forward(inner, weights, x, this_pass)
        case ("Sample", weight):
            mean, log_var = jnp.split(x, 2, axis=1)
            this_pass.losses.append((mean**2 + jnp.exp(log_var) - 1 - log_var).sum() * (weight / 2 / len(x)))
            return mean + jnp.exp(log_var / 2) * jax.random.normal(jax.random.key(this_pass.seed), mean.shape)
    return PLAIN[layer[0]](x)


def forward(layers: tuple[Layer, ...], parameters: list, x: Array, this_pass: Pass) -> Array:
    for layer, weights in zip(layers, parameters, strict=False):
        x = apply(layer, weights, x, this_pass)
    return x
