"""Convolution of images and of sequences, and its transpose."""

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.layers.steps import without_padding
from minidl.layers.windows import Windowed, Windowed1D, check_images
from minidl.support import Pair, Shape, pair, real, whole


class Filters2D(Windowed):
    """The settings of a convolution and of its transpose."""

    fixed_once_built = ("filters", "kernel_size")

    def __init__(
        self,
        filters: int,
        kernel_size: int | Pair,
        *,
        stride: int | Pair = 1,
        padding: str | int | Pair = "valid",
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


class Conv2D(Filters2D):
    r"""$y_{i,j,f} = b_f + \sum_{u,v,c} x_{si+u,\,sj+v,\,c} \, W_{u,v,c,f}$ for stride $s$.

    Takes `(n, height, width, channels)` to `(n, rows, columns, filters)`, with `weights` of shape
    `(kh, kw, channels, filters)`.

    Args:
        filters: The number of output channels.
        kernel_size: One number, or `(kh, kw)`.
        stride: One number, or `(down, across)`.
        padding: `"valid"` uses only windows that fit. `"same"` pads with zeros, as Keras does, so that
            there are `ceil(height / stride)` rows. A number, or `(rows, columns)`, pads each side with that many
            zeros, as PyTorch does.

    Examples:
        >>> from minidl import Conv2D, Sequential
        >>> Sequential([Conv2D(6, 5)], input_shape=(28, 28, 1)).output_shape((28, 28, 1))
        (24, 24, 6)
    """

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        channels = super().output_shape(input_shape)[2]
        self.weights = Parameter.drawn(self.weight_init, (*self.size, channels, self.filters), rng)
        self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    # --8<-- [start:conv]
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

    # --8<-- [end:conv]

    def output_shape(self, input_shape: Shape) -> Shape:
        rows, columns, channels = super().output_shape(input_shape)
        _check_channels(self, self.weights.value.shape[2], channels)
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
        self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    # --8<-- [start:transpose]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x, shape = x, (len(x), *self.output_shape(x.shape[1:]))
        rows, columns = self.margins(shape[1:])
        padded_shape = len(x), shape[1] + sum(rows), shape[2] + sum(columns), self.filters
        y = ops.conv2d_input_grad(x, self.weights.value, padded_shape, self.stride)
        return self.cropped(y, shape) + self.bias.value

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        weights, no_bias = self.weights.value, np.zeros_like(grad, shape=ctx.x.shape[3:])
        x_grad, saved = ops.conv2d(self.padded(grad), weights, no_bias, self.stride)
        self.weights.grad += ops.conv2d_weight_grads(saved, ctx.x, weights.shape, self.stride)[0]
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


class Conv1D(Windowed1D):
    r"""$y_{t,f} = b_f + \sum_{u,c} x_{st+u,\,c} \, W_{u,c,f}$ for stride $s$.

    Takes `(n, steps, features)` to `(n, windows, filters)`, with `weights` of shape `(kernel_size, features,
    filters)`. The arguments are those of `Conv2D`, and `padding` may also be `"causal"`: zeros go before the
    sequence only, so that no output depends on a later step.

    Examples:
        >>> from minidl import Conv1D, Sequential
        >>> Sequential([Conv1D(16, 5)], input_shape=(100, 3)).output_shape((100, 3))
        (96, 16)
    """

    fixed_once_built = ("filters", "kernel_size")

    def __init__(
        self,
        filters: int,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: str | int = "valid",
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(stride, padding)
        self.filters, self.kernel_size = whole("filters", filters), whole("kernel_size", kernel_size)
        self.weight_init, self.bias_init = checked(weight_init), checked(bias_init)
        self.lr_scale = real("lr_scale", lr_scale)

    def window(self) -> tuple[int, int, str | int]:
        return self.kernel_size, self.stride, self.padding

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        features = super().output_shape(input_shape)[1]
        self.weights = Parameter.drawn(self.weight_init, (self.kernel_size, features, self.filters), rng)
        self.bias = Parameter.drawn(self.bias_init, (self.filters,), rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        images = self.as_images(x, ctx)
        ctx.images_shape = images.shape
        y, ctx.saved = ops.conv2d(images, self.weights.value[None], self.bias.value, (1, self.stride))
        return without_padding(y[:, 0], ctx.real_steps)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        grad, weights = without_padding(grad, ctx.real_steps)[:, None], self.weights.value[None]
        weights_grad, bias_grad = ops.conv2d_weight_grads(ctx.saved, grad, weights.shape, (1, self.stride))
        self.weights.grad += weights_grad[0]
        self.bias.grad += bias_grad
        if not ctx.needs_input_grad:
            return grad
        return self.as_sequences(ops.conv2d_input_grad(grad, weights, ctx.images_shape, (1, self.stride)), ctx)

    def output_shape(self, input_shape: Shape) -> Shape:
        self.steps_and_features(input_shape, self.weights.value.shape[1])
        return super().output_shape(input_shape)[0], self.filters


def _check_channels(layer: Filters2D, built_for: int, channels: int) -> None:
    if channels != built_for:
        raise ValueError(f"{layer!r} was built for {built_for} channels but gets {channels}. Channels come last.")
