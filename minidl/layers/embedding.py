"""A table of learned vectors."""

from __future__ import annotations

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.support.arguments import Shape, real, whole


class Embedding(Layer):
    """$y = W_x$: row `x` of a `(count, size)` table, from indices `(n, ...)` to `(n, ..., size)`.

    Indices travel in the model's dtype, so `count` is at most $2^{24}$, up to which float32 is exact.

    Examples:
        >>> from minidl import Embedding, Sequential
        >>> Sequential([Embedding(100, 8)]).predict([[3, 99, 0]]).shape
        (1, 3, 8)
    """

    rowwise = traceable = True
    takes_indices = True
    fixed_once_built = ("count", "size")

    def __init__(self, count: int, size: int, *, weight_init: Initializer = "normal", lr_scale: float = 1.0) -> None:
        self.count, self.size = whole("count", count), whole("size", size)
        if self.count > 2**24:
            raise ValueError(f"count must be at most {2**24:,}, but it is {count:,}.")
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.weights = Parameter.drawn(self.weight_init, (self.count, self.size), rng)

    def check_input(self, x: np.ndarray) -> None:
        wrong = (x < 0) | (x >= self.count) | (x != np.floor(x))
        if wrong.any():
            raise ValueError(f"{self!r} takes whole numbers from 0 to {self.count - 1}, but got {x[wrong][0]:g}.")

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        if isinstance(x, np.ndarray):  # a replay has no values yet, and relies on the model's check at the door
            self.check_input(x)
        ctx.indices = x
        return ops.take_rows(self.weights.value, x)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        ops.add_to_rows(self.weights.grad, ctx.indices, grad)
        return np.zeros(ctx.indices.shape, grad.dtype)

    def output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.size)
