"""Convolution of images and of sequences, and its transpose."""

from typing import Any, ClassVar

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.biases import Biased
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.layers.steps import without_padding
from minidl.layers.windows import Windowed, Windowed1D, check_images, span
from minidl.support import Pair, Shape, flag, pair, real, whole


class Convolution(Biased):
    """The mathematics of `Conv2D` and `Conv1D`, on images that have their margins already."""

    fixed_once_built: ClassVar[tuple[str, ...]] = ("filters", "kernel_size", "groups")
    filters: int
    groups = 1
    weight_init: Initializer
    bias_init: Initializer

    def _split_into(self, groups: int) -> None:
        """Check and keep the number of groups."""
        self.groups = whole("groups", groups)
        if self.filters % self.groups:
            raise ValueError(f"groups must divide filters, {self.filters}, but it is {groups}.")

    def _draw_weights(self, size: Shape, channels: int, rng: np.random.Generator) -> None:
        """Make the parameters, for input with this many channels."""
        if channels % self.groups:
            raise ValueError(f"{self!r} cannot split the {channels} channels of its input into {self.groups} groups.")
        self.weights = Parameter.drawn(self.weight_init, (*size, channels // self.groups, self.filters), rng)
        if self.has_bias:
            self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    # --8<-- [start:conv]
    def _convolve(self, images: np.ndarray, kernel: np.ndarray, stride: Pair, dilation: Pair, ctx: Context) -> Any:
        ctx.padded_shape, ctx.kernel, ctx.spacing = images.shape, kernel, (stride, dilation)
        bias = self.bias.value if self.has_bias else np.zeros(self.filters, kernel.dtype)
        y, ctx.saved = ops.conv2d(images, kernel, bias, *ctx.spacing)
        return y

    def _add_weight_grads(self, grad: np.ndarray, ctx: Context) -> None:
        kernel_grad, bias_grad = ops.conv2d_weight_grads(ctx.saved, grad, ctx.kernel.shape, *ctx.spacing)
        self.weights.grad += kernel_grad.reshape(self.weights.grad.shape)
        if self.has_bias:
            self.bias.grad += bias_grad

    def _images_grad(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ops.conv2d_input_grad(grad, ctx.kernel, ctx.padded_shape, *ctx.spacing)

    # --8<-- [end:conv]


class Filters2D(Windowed, Biased):
    """The settings of a convolution and of its transpose."""

    fixed_once_built: ClassVar[tuple[str, ...]] = ("filters", "kernel_size")

    def __init__(
        self,
        filters: int,
        kernel_size: int | Pair,
        *,
        stride: int | Pair = 1,
        padding: str | int | Pair = "valid",
        bias: bool = True,
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        self.filters, self.has_bias = whole("filters", filters), flag("bias", bias)
        super().__init__(pair("kernel_size", kernel_size), stride, padding)
        self.weight_init, self.bias_init = checked(weight_init), checked(bias_init)
        self.lr_scale = real("lr_scale", lr_scale)

    @property
    def kernel_size(self) -> Pair:
        return self.size

    @kernel_size.setter
    def kernel_size(self, size: Pair) -> None:
        self.size = size


class Conv2D(Convolution, Filters2D):
    r"""$y_{i,j,f} = b_f + \sum_{u,v,c} x_{si+u,\,sj+v,\,c} \, W_{u,v,c,f}$ for stride $s$.

    Takes `(n, height, width, channels)` to `(n, rows, columns, filters)`, with `weights` of shape
    `(kh, kw, channels / groups, filters)`.

    Args:
        filters: The number of output channels.
        kernel_size: One number, or `(kh, kw)`.
        stride: One number, or `(down, across)`.
        padding: `"valid"` uses only windows that fit. `"same"` pads with zeros, as Keras does, so that
            there are `ceil(height / stride)` rows. A number, or `(rows, columns)`, pads each side with that many
            zeros, as PyTorch does.
        dilation: How far apart the pixels of a window are: one number, or `(down, across)`.
        groups: Cuts the channels and the filters into this many runs. Each run of filters reads only its own run
            of channels. With as many groups as channels, the convolution is *depthwise*.
        bias: Whether there is a $b$.

    Examples:
        >>> from minidl import Conv2D, Sequential
        >>> Sequential([Conv2D(6, 5)], input_shape=(28, 28, 1)).output_shape((28, 28, 1))
        (24, 24, 6)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int | Pair,
        *,
        stride: int | Pair = 1,
        padding: str | int | Pair = "valid",
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(
            filters, kernel_size, stride=stride, padding=padding, bias=bias,
            weight_init=weight_init, bias_init=bias_init, lr_scale=lr_scale,
        )  # fmt: skip
        self.dilation = pair("dilation", dilation)
        self._split_into(groups)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self._draw_weights(self.size, super().output_shape(input_shape)[2], rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape = x.shape
        return self._convolve(self.padded(x), self.weights.value, self.stride, self.dilation, ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        self._add_weight_grads(grad, ctx)
        return self.cropped(self._images_grad(grad, ctx), ctx.shape) if ctx.needs_input_grad else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        rows, columns, channels = super().output_shape(input_shape)
        _check_channels(self, self.weights.value.shape[2] * self.groups, channels)
        return rows, columns, self.filters


class ConvTranspose2D(Filters2D):
    r"""Each input pixel adds a patch to the output: $x_{i,j,c} \, W_{u,v,f,c}$ goes to $y_{si+u,\,sj+v,\,f}$.

    It undoes the change of size of a `Conv2D` with the same settings, whose backward pass it is. `weights` has
    shape `(kh, kw, filters, channels)`. With `padding="same"` there are `height * stride` rows, and with `"valid"`
    `max(kh - stride, 0)` more. With a number `p` there are `(height - 1) * stride + kh - 2 * p`, as in PyTorch.

    Examples:
        >>> from minidl import ConvTranspose2D, Sequential
        >>> Sequential([ConvTranspose2D(6, 2, stride=2)], input_shape=(7, 7, 16)).output_shape((7, 7, 16))
        (14, 14, 6)
    """

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        check_images(self, input_shape)
        self.weights = Parameter.drawn(self.weight_init, (*self.size, self.filters, input_shape[2]), rng)
        if self.has_bias:
            self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    # --8<-- [start:transpose]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x, shape = x, (len(x), *self.output_shape(x.shape[1:]))
        rows, columns = self.margins(shape[1:])
        padded_shape = len(x), shape[1] + sum(rows), shape[2] + sum(columns), self.filters
        y = self.cropped(ops.conv2d_input_grad(x, self.weights.value, padded_shape, self.stride), shape)
        return y + self.bias.value if self.has_bias else y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        weights, no_bias = self.weights.value, np.zeros_like(grad, shape=ctx.x.shape[3:])
        x_grad, saved = ops.conv2d(self.padded(grad), weights, no_bias, self.stride)
        self.weights.grad += ops.conv2d_weight_grads(saved, ctx.x, weights.shape, self.stride)[0]
        if self.has_bias:
            self.bias.grad += ops.feature_sums(grad)
        return x_grad

    # --8<-- [end:transpose]

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        _check_channels(self, self.weights.value.shape[3], input_shape[2])
        sizes = []
        for length, (size, stride, padding) in zip(input_shape, self.windows(), strict=False):
            if isinstance(padding, int):
                sizes.append((length - 1) * stride + size - 2 * padding)
            else:
                sizes.append(length * stride + (max(size - stride, 0) if padding == "valid" else 0))
        if min(sizes) < 1:
            raise ValueError(f"{self!r} would crop away all of its output for images of shape {input_shape}. Pad less.")
        super().output_shape((*sizes, self.filters))
        return (*sizes, self.filters)


class Conv1D(Convolution, Windowed1D):
    r"""$y_{t,f} = b_f + \sum_{u,c} x_{st+u,\,c} \, W_{u,c,f}$ for stride $s$.

    Takes `(n, steps, features)` to `(n, windows, filters)`, with `weights` of shape `(kernel_size, features /
    groups, filters)`. The arguments are those of `Conv2D`, and `padding` may also be `"causal"`: zeros go before the
    sequence only, so that no output depends on a later step. With a stride of 1, `advance` can then run it in pieces.

    Examples:
        >>> from minidl import Conv1D, Sequential
        >>> Sequential([Conv1D(16, 5)], input_shape=(100, 3)).output_shape((100, 3))
        (96, 16)
    """

    dilation = 1

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: str | int = "valid",
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(stride, padding)
        self.filters, self.kernel_size = whole("filters", filters), whole("kernel_size", kernel_size)
        self.dilation, self.has_bias = whole("dilation", dilation), flag("bias", bias)
        self._split_into(groups)
        self.weight_init, self.bias_init = checked(weight_init), checked(bias_init)
        self.lr_scale = real("lr_scale", lr_scale)

    def window(self) -> tuple[int, int, str | int]:
        return span(self.kernel_size, self.dilation), self.stride, self.padding

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self._draw_weights((self.kernel_size,), super().output_shape(input_shape)[1], rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        y = self._convolve(self.as_images(x, ctx), self.weights.value[None], (1, self.stride), (1, self.dilation), ctx)
        return without_padding(y[:, 0], ctx.real_steps)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        grad = without_padding(grad, ctx.real_steps)[:, None]
        self._add_weight_grads(grad, ctx)
        return self.as_sequences(self._images_grad(grad, ctx), ctx) if ctx.needs_input_grad else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        self.steps_and_features(input_shape, self.weights.value.shape[1] * self.groups)
        return super().output_shape(input_shape)[0], self.filters


def _check_channels(layer: Filters2D, built_for: int, channels: int) -> None:
    if channels != built_for:
        raise ValueError(f"{layer!r} was built for {built_for} channels but gets {channels}. Channels come last.")
