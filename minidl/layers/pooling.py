"""Pooling: one value for each window of each channel. And its opposite, upsampling."""

import numpy as np

from minidl import ops
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.steps import AlongSteps, without_padding
from minidl.layers.windows import Windowed, Windowed1D, check_images
from minidl.support import Pair, Shape, pair, whole


def _check_margins(size: int, padding: str | int) -> None:
    if isinstance(padding, int) and padding >= size:
        raise ValueError(f"padding must be less than the size, {size}, or a window is empty, but it is {padding}.")


class Pool2D(Windowed):
    """A window that moves by its own size unless it is given a stride."""

    def __init__(
        self, size: int | Pair = 2, *, stride: int | Pair | None = None, padding: str | int | Pair = "valid"
    ) -> None:
        super().__init__(pair("size", size), size if stride is None else stride, padding)
        for side, _, margin in self.windows():
            _check_margins(side, margin)


class MaxPool2D(Pool2D):
    r"""$y_{i,j,c} = \max_{u,v} x_{si+u,\,sj+v,\,c}$, from `(n, height, width, c)` to `(n, rows, columns, c)`.

    `size`, `stride` and `padding` are as for `Conv2D`; the stride is `size` by default. Where a window's
    maximum is tied, the first place gets the whole gradient.

    Examples:
        >>> from minidl import MaxPool2D
        >>> MaxPool2D(2).output_shape((11, 11, 8)), MaxPool2D(2, padding="same").output_shape((11, 11, 8))
        ((5, 5, 8), (6, 6, 8))
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape, ctx.x = x.shape, self.padded(x, -np.inf)
        ctx.y = ops.max_pool(ctx.x, self.size, self.stride)
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return self.cropped(ops.max_pool_grad(grad, ctx.x, ctx.y, self.size, self.stride), ctx.shape)


class AvgPool2D(Pool2D):
    r"""$y_{i,j,c} = \text{mean}_{u,v} \, x_{si+u,\,sj+v,\,c}$, with the settings and shapes of `MaxPool2D`.

    Padding does not count towards the mean.

    Examples:
        >>> import numpy as np
        >>> from minidl import AvgPool2D, Sequential
        >>> Sequential([AvgPool2D(2)]).predict(np.arange(4).reshape(1, 2, 2, 1)).item()
        1.5
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        padded = self.padded(x)
        ctx.shape, ctx.padded_shape = x.shape, padded.shape
        y = ops.avg_pool(padded, self.size, self.stride)
        if self.padding == "valid":
            return y
        ctx.real_share = ops.avg_pool(self.padded(np.ones((1, *x.shape[1:]), x.dtype)), self.size, self.stride)
        return y / ctx.real_share

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        if self.padding != "valid":
            grad = grad / ctx.real_share
        return self.cropped(ops.avg_pool_grad(grad, ctx.padded_shape, self.size, self.stride), ctx.shape)


class GlobalAvgPool2D(Layer):
    r"""$y_c = \text{mean}_{i,j} \, x_{i,j,c}$, from `(n, height, width, c)` to `(n, c)`.

    Examples:
        >>> from minidl import GlobalAvgPool2D
        >>> GlobalAvgPool2D().output_shape((7, 7, 64))
        (64,)
    """

    rowwise = traceable = True

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape = x.shape
        return ops.avg_pool(x, (x.shape[1], x.shape[2]), (1, 1)).reshape(len(x), -1)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ops.avg_pool_grad(grad.reshape(len(grad), 1, 1, -1), ctx.shape, ctx.shape[1:3], (1, 1))

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        return input_shape[2:]


class Upsample2D(Layer):
    """Repeats each pixel `size` times down and across. `size` is one number or two.

    Examples:
        >>> from minidl import Upsample2D
        >>> Upsample2D(2).output_shape((7, 7, 64))
        (14, 14, 64)
    """

    rowwise = traceable = True

    def __init__(self, size: int | Pair = 2) -> None:
        self.size = pair("size", size)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return np.repeat(np.repeat(x, self.size[1], axis=2), self.size[0], axis=1)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ops.avg_pool(grad, self.size, self.size) * (self.size[0] * self.size[1])  # the sum over the copies

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        return input_shape[0] * self.size[0], input_shape[1] * self.size[1], input_shape[2]


class MaxPool1D(Windowed1D):
    r"""$y_{t,c} = \max_u x_{st+u,\,c}$, from `(n, steps, c)` to `(n, windows, c)`.

    `stride` and `padding` are as for `Conv1D`; the stride is `size` by default.

    Examples:
        >>> from minidl import MaxPool1D
        >>> MaxPool1D(2).output_shape((11, 8))
        (5, 8)
    """

    def __init__(self, size: int = 2, *, stride: int | None = None, padding: str | int = "valid") -> None:
        self.size = whole("size", size)
        super().__init__(size if stride is None else stride, padding)
        _check_margins(self.size, self.padding)

    def window(self) -> tuple[int, int, str | int]:
        return self.size, self.stride, self.padding

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x = self.as_images(x, ctx, -np.inf)
        ctx.y = ops.max_pool(ctx.x, (1, self.size), (1, self.stride))
        return ctx.y[:, 0] if ctx.real_steps is None else np.where(ctx.real_steps, ctx.y[:, 0], 0)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        grad = without_padding(grad, ctx.real_steps)[:, None]
        return self.as_sequences(ops.max_pool_grad(grad, ctx.x, ctx.y, (1, self.size), (1, self.stride)), ctx)


class GlobalAvgPool1D(AlongSteps):
    r"""$y_c = \text{mean}_t \, x_{t,c}$ over the real steps, from `(n, steps, c)` to `(n, c)`.

    Examples:
        >>> from minidl import GlobalAvgPool1D
        >>> GlobalAvgPool1D().output_shape((100, 64))
        (64,)
    """

    return_sequences = False

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x = x
        ctx.count = x.shape[1] if ctx.real_steps is None else np.maximum(ctx.real_steps.sum(axis=1), 1)
        return without_padding(x, ctx.real_steps).sum(axis=1) / ctx.count

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        shares = np.zeros_like(ctx.x)  # in the order that x has in memory, which suits the layer that made it
        shares[...] = (grad / ctx.count)[:, None]
        return without_padding(shares, ctx.real_steps)

    def why_not_causal(self) -> str | None:
        return "it sums up the whole sequence"

    def output_shape(self, input_shape: Shape) -> Shape:
        return self.steps_and_features(input_shape)[1:]
