"""Activation functions. Each keeps the shape of its input."""

import math

import numpy as np

from minidl import ops
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.support import Shape, flag, overrides, real


class ShapeKeeping(Layer):
    """A layer whose output has the shape of its input, row by row."""

    rowwise = traceable = stepwise = True

    def output_shape(self, input_shape: Shape) -> Shape:
        return super().output_shape(input_shape) if overrides(self, "forward") else input_shape


def inside(probabilities: np.ndarray) -> np.ndarray:
    """Probabilities that have rounded to 0 or 1, moved just inside, where a gradient can pass through them."""
    limits = np.finfo(probabilities.dtype)
    return np.clip(probabilities, 1024 * limits.tiny, 1 - limits.epsneg)


class Probabilities(ShapeKeeping):
    """An activation whose outputs a cross-entropy takes."""

    def _unsaturate(self, ctx: Context) -> None:
        if hasattr(ctx, "y") and not overrides(self, "forward", "backward"):
            ctx.y = inside(ctx.y)


class Sigmoid(Probabilities):
    """$y = 1 / (1 + e^{-x})$ for each element, with derivative $y(1 - y)$.

    Examples:
        >>> from minidl import Sequential, Sigmoid
        >>> Sequential([Sigmoid()]).predict([[-1000, 0, 1000]]).tolist()
        [[0.0, 0.5, 1.0]]
    """

    # --8<-- [start:sigmoid]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.y = ops.sigmoid(x)
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * ctx.y * (1 - ctx.y)

    # --8<-- [end:sigmoid]


class Softmax(Probabilities):
    r"""$y_i = e^{x_i} / \sum_j e^{x_j}$ along the last axis: scores in, probabilities out.

    Examples:
        >>> from minidl import Sequential, Softmax
        >>> Sequential([Softmax()]).predict([[1000, 0], [3, 3]]).tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """

    # --8<-- [start:softmax]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        powers = np.exp(x - ops.max_across(x))  # the same ratios, and none can overflow
        ctx.y = powers / ops.sum_across(powers)
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ctx.y * (grad - ops.sum_across(grad * ctx.y))

    # --8<-- [end:softmax]

    def output_shape(self, input_shape: Shape) -> Shape:
        if not input_shape or input_shape[-1] == 1:
            raise ValueError(
                "Softmax of a single value is always 1. For two classes use Dense(2), Softmax() and "
                "CrossEntropy(), or Dense(1), Sigmoid() and BinaryCrossEntropy(). "
                "For one sample pass x[None]."
            )
        return super().output_shape(input_shape)


class Tanh(ShapeKeeping):
    r"""$y = \tanh x$ for each element, with derivative $1 - y^2$.

    Examples:
        >>> from minidl import Sequential, Tanh
        >>> Sequential([Tanh()]).predict([[-50, 0, 50]]).tolist()
        [[-1.0, 0.0, 1.0]]
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.y = np.tanh(x)
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * (1 - ctx.y * ctx.y)


class ReLU(ShapeKeeping):
    r"""$y = \max(x, 0)$ for each element.

    Examples:
        >>> from minidl import ReLU, Sequential
        >>> Sequential([ReLU()]).predict([[-2, 3]]).tolist()
        [[0.0, 3.0]]
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.y = np.maximum(x, 0)
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * (ctx.y > 0)


class LeakyReLU(ShapeKeeping):
    r"""$y = x$ where $x > 0$, and $\text{slope} \cdot x$ elsewhere.

    Examples:
        >>> from minidl import LeakyReLU, Sequential
        >>> Sequential([LeakyReLU(0.25)]).predict([[-2, 3]]).tolist()
        [[-0.5, 3.0]]
    """

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = real("slope", slope, below=1)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.slopes = np.maximum(np.sign(x), self.slope)
        return x * ctx.slopes

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * ctx.slopes


class SiLU(ShapeKeeping):
    r"""$y = x \, \sigma(x)$ for each element, where $\sigma$ is the sigmoid. It is also called swish.

    Examples:
        >>> from minidl import Sequential, SiLU
        >>> Sequential([SiLU()]).predict([[0, 20]]).tolist()
        [[0.0, 20.0]]
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.gate = ops.sigmoid(x)
        ctx.y = x * ctx.gate
        return ctx.y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad * (ctx.gate + ctx.y * (1 - ctx.gate))


class GELU(ShapeKeeping):
    r"""$y = \frac{x}{2} (1 + \tanh(\sqrt{2 / \pi} \, (x + 0.044715 x^3)))$ for each element.

    This is the tanh form, which PyTorch calls `approximate="tanh"`.

    Args:
        exact: Whether to compute what that approximates, $\frac{x}{2} (1 + \text{erf}(x / \sqrt 2))$, as BERT does.

    Examples:
        >>> from minidl import GELU, Sequential
        >>> Sequential([GELU()]).predict([[0, 20]]).tolist()
        [[0.0, 20.0]]
    """

    # (1 + tanh(u)) / 2 is sigmoid(2u), which is the quicker of the two.
    LINEAR = 2 * math.sqrt(2 / math.pi)
    CUBIC = 0.044715 * LINEAR
    exact = False

    def __init__(self, *, exact: bool = False) -> None:
        self.exact = flag("exact", exact)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x = near = x.clip(-20, 20)  # the gate is 0 or 1 beyond, and x**3 may overflow
        if self.exact:
            ctx.gate = (1 + ops.erf(near * math.sqrt(0.5))) * 0.5
        else:
            ctx.gate = ops.sigmoid(near * (self.LINEAR + self.CUBIC * near * near))
        return x * ctx.gate

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        x, gate = ctx.x, ctx.gate
        if self.exact:  # the gate's slope is the normal density
            return grad * (gate + x * np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi)))
        return grad * gate * (1 + x * (1 - gate) * (self.LINEAR + 3 * self.CUBIC * x * x))
