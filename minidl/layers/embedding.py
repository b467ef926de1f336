"""A table of learned vectors."""

import numpy as np
from numpy.random import Generator

from minidl.initializers import Initializer, checked
from minidl.layers.base import Context, Layer, Parameter
from minidl.settings import Shape, real, whole


class Embedding(Layer):
    """$y = W_x$: row `x` of a `(count, size)` table, from indices `(n, ...)` to `(n, ..., size)`.

    Indices travel in the model's dtype, so `count` is at most $2^{24}$, up to which float32 is exact.

    Examples:
        >>> from minidl import Embedding, Sequential
        >>> Sequential([Embedding(100, 8)]).predict([[3, 99, 0]]).shape
        (1, 3, 8)
    """

    rowwise = True
    recordable = False
    takes_indices = True

    def __init__(self, count: int, size: int, *, weight_init: Initializer = "normal", lr_scale: float = 1.0) -> None:
        self.count, self.size = whole("count", count), whole("size", size)
        if self.count > 2**24:
            raise ValueError(f"count must be at most {2**24:,}, but it is {count:,}.")
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    def build(self, input_shape: Shape, rng: Generator) -> None:
        self.weights = Parameter.drawn(self.weight_init, (self.count, self.size), rng)

    def check_input(self, x: np.ndarray) -> None:
        wrong = (x < 0) | (x >= self.count) | (x != np.floor(x))
        if wrong.any():
            raise ValueError(f"{self!r} takes whole numbers from 0 to {self.count - 1}, but got {x[wrong][0]:g}.")

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        self.check_input(x)  # NumPy would quietly read -1 as the last row
        ctx.indices = x.astype(np.intp)
        return self.weights.value.take(ctx.indices, axis=0)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        # add.at counts an index each time that it appears, and is far faster on one axis than on two.
        cells = ctx.indices.reshape(-1, 1) * self.size + np.arange(self.size)
        np.add.at(self.weights.grad.reshape(-1), cells.ravel(), grad.ravel())
        return np.zeros(ctx.indices.shape, grad.dtype)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.size)
