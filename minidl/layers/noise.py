"""Layers that add randomness in training, and pass their input through otherwise."""

import numpy as np

from minidl import ops
from minidl.layers.activations import ShapeKeeping
from minidl.layers.context import Context
from minidl.layers.windows import check_images
from minidl.support import Shape, real, whole


class Dropout(ShapeKeeping):
    r"""In training, $y = 0$ with probability `rate` and $x / (1 - \text{rate})$ otherwise, for each element.

    Examples:
        >>> from minidl import Dropout, Sequential
        >>> Sequential([Dropout(0.5)]).predict([[1, 2]]).tolist()
        [[1.0, 2.0]]
    """

    def __init__(self, rate: float) -> None:
        self.rate = real("rate", rate, below=1)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        if not ctx.training:
            return x
        ctx.kept = ctx.uniform(x.shape) >= self.rate
        return x * ctx.kept * (1 / (1 - self.rate))

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * ctx.kept * (1 / (1 - self.rate)) if ctx.training else grad


class RandomShift(ShapeKeeping):
    r"""In training, $y_{i,j} = x_{i-u,\,j-v}$ with whole $u, v$ drawn within ±`pixels` for each image.

    Takes and returns `(n, height, width, channels)`, and fills the uncovered edge with zeros.

    Examples:
        >>> from minidl import Conv2D, RandomShift, Sequential
        >>> model = Sequential([RandomShift(2), Conv2D(8, 3)], input_shape=(28, 28, 1))
    """

    def __init__(self, pixels: int) -> None:
        self.pixels = whole("pixels", pixels, least=0)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        if not ctx.training:
            return x
        ctx.offsets = np.floor(ctx.uniform((len(x), 2)) * (2 * self.pixels + 1)) - self.pixels
        return ops.shift(x, ctx.offsets)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ops.shift(grad, -ctx.offsets) if ctx.training else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        if self.pixels > max(input_shape[:2]):
            raise ValueError(f"{self!r} would move images of shape {input_shape} out of sight: use fewer pixels.")
        return super().output_shape(input_shape)


class RandomFlip(ShapeKeeping):
    """In training, mirrors each image from left to right with probability one half.

    Takes and returns `(n, height, width, channels)`.

    Examples:
        >>> from minidl import Conv2D, RandomFlip, Sequential
        >>> model = Sequential([RandomFlip(), Conv2D(8, 3)], input_shape=(32, 32, 3))
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        if not ctx.training:
            return x
        ctx.flipped = ctx.uniform((len(x), 1, 1, 1)) < 0.5
        return np.where(ctx.flipped, x[:, :, ::-1], x)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return np.where(ctx.flipped, grad[:, :, ::-1], grad) if ctx.training else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        return super().output_shape(input_shape)
