"""Layers that change the shape of a row and none of its values."""

import math
from collections.abc import Sequence

import numpy as np

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.support.arguments import Shape, whole


class Reshape(Layer):
    """Give each row a new `shape`, which leaves out the batch axis. One size may be -1, to be worked out.

    Examples:
        >>> from minidl import Reshape
        >>> Reshape((28, -1, 1)).output_shape((784,))
        (28, 28, 1)
    """

    rowwise = traceable = True

    def __init__(self, shape: Sequence[int] | int) -> None:
        sizes = shape if isinstance(shape, Sequence) else [shape]
        if len(sizes) > 32:
            raise ValueError(f"A shape can have at most 32 axes, but this has {len(sizes)}.")
        self.shape = tuple(-1 if size == -1 else whole("Each size in shape", size) for size in sizes)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape = x.shape
        return x.reshape(len(x), *self.shape)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad.reshape(ctx.shape)

    def output_shape(self, input_shape: Shape) -> Shape:
        size = math.prod(input_shape)
        shape = tuple(size // abs(math.prod(self.shape)) if each == -1 else each for each in self.shape)
        if math.prod(shape) != size or self.shape.count(-1) > 1:
            raise ValueError(f"Rows of shape {input_shape} hold {size} values, which do not fit {self.shape}.")
        return shape


class Flatten(Reshape):
    """Make each row one vector: `(n, height, width, channels)` becomes `(n, height * width * channels)`.

    Examples:
        >>> from minidl import Flatten
        >>> Flatten().output_shape((28, 28, 1))
        (784,)
    """

    def __init__(self) -> None:
        super().__init__(-1)
