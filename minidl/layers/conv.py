"""Two-dimensional convolution."""

from __future__ import annotations

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.layers.windows import Windowed
from minidl.support.arguments import Pair, Shape, pair, real, whole


class Conv2D(Windowed):
    r"""$y_{i,j,f} = b_f + \sum_{u,v,c} x_{si+u,\,sj+v,\,c} \, W_{u,v,c,f}$ for stride $s$.

    Takes `(n, height, width, channels)` to `(n, rows, columns, filters)`, with `weights` of shape
    `(kh, kw, channels, filters)`.

    Args:
        filters: The number of output channels.
        kernel_size: One number, or `(kh, kw)`.
        stride: One number, or `(down, across)`.
        padding: `"valid"` uses only windows that fit. `"same"` pads with zeros, as Keras does, so that
            there are `ceil(height / stride)` rows.

    Examples:
        >>> from minidl import Conv2D, Sequential
        >>> Sequential([Conv2D(6, 5)], input_shape=(28, 28, 1)).output_shape((28, 28, 1))
        (24, 24, 6)
    """

    fixed_once_built = ("filters", "kernel_size")

    def __init__(
        self,
        filters: int,
        kernel_size: int | Pair,
        *,
        stride: int | Pair = 1,
        padding: str = "valid",
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        self.filters = whole("filters", filters)
        super().__init__(pair("kernel_size", kernel_size), stride, padding)
        self.weight_init, self.bias_init = checked(weight_init), checked(bias_init)
        self.lr_scale = real("lr_scale", lr_scale)

    @property
    def kernel_size(self) -> Pair:
        return self.size

    @kernel_size.setter
    def kernel_size(self, size: Pair) -> None:
        self.size = size

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        channels = super().output_shape(input_shape)[2]
        self.weights = Parameter.drawn(self.weight_init, (*self.size, channels, self.filters), rng)
        self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        padded = self.padded(x)
        ctx.shape, ctx.padded_shape = x.shape, padded.shape
        y, ctx.saved = ops.conv2d(padded, self.weights.value, self.bias.value, self.stride)
        return y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        weights = self.weights.value
        weights_grad, bias_grad = ops.conv2d_weight_grads(ctx.saved, grad, weights.shape, self.stride)
        self.weights.grad += weights_grad
        self.bias.grad += bias_grad
        if not ctx.needs_input_grad:
            return grad
        return self.cropped(ops.conv2d_input_grad(grad, weights, ctx.padded_shape, self.stride), ctx.shape)

    def output_shape(self, input_shape: Shape) -> Shape:
        rows, columns, channels = super().output_shape(input_shape)
        if channels != self.weights.value.shape[2]:
            raise ValueError(f"{self!r} was built for {self.weights.value.shape[2]} channels but gets {channels}.")
        return rows, columns, self.filters
