"""Pooling: one value for each window of each channel."""

import numpy as np

from minidl import ops
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.windows import Windowed, check_images
from minidl.support.arguments import Pair, Shape, pair


class Pool2D(Windowed):
    """A window that moves by its own size unless it is given a stride."""

    def __init__(self, size: int | Pair = 2, *, stride: int | Pair | None = None, padding: str = "valid") -> None:
        super().__init__(pair("size", size), size if stride is None else stride, padding)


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
        if self.padding == "same":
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
