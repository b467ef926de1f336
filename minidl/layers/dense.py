"""The fully connected layer."""

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.biases import Biased
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.support import Shape, flag, real, whole


class Dense(Biased):
    """$y = xW + b$, from `(n, ..., inputs)` to `(n, ..., units)`, with `weights` of shape `(inputs, units)`.

    Args:
        units: The number of outputs. The number of inputs is found from the data.
        bias: Whether there is a $b$.
        weight_init: The [initializer][minidl.initializers] of $W$.
        bias_init: The initializer of $b$.
        lr_scale: Multiplies this layer's updates. 0 freezes it.

    Examples:
        >>> from minidl import Dense, Sequential
        >>> [w.shape for w in Sequential([Dense(30)], input_shape=(784,)).get_weights()]
        [(784, 30), (30,)]
    """

    rowwise = traceable = stepwise = True
    fixed_once_built = ("units",)

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        weight_init: Initializer = "glorot_uniform",
        bias_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        self.units, self.has_bias = whole("units", units), flag("bias", bias)
        self.weight_init, self.bias_init = checked(weight_init), checked(bias_init)
        self.lr_scale = real("lr_scale", lr_scale)

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        if len(args) > 1:
            size = args[1] if isinstance(args[1], int) else args[0]
            raise ValueError(f"Dense takes only its number of outputs and finds the inputs: write Dense({size}).")

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.weights = Parameter.drawn(self.weight_init, (_width(input_shape), self.units), rng)
        if self.has_bias:
            self.bias = Parameter.drawn(self.bias_init, (self.units,), rng)

    # --8<-- [start:dense]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape, ctx.x = x.shape, x.reshape(-1, x.shape[-1])  # each step of a sequence is one more row
        y = ops.matmul(ctx.x, self.weights.value)
        return (y + self.bias.value if self.has_bias else y).reshape(*x.shape[:-1], self.units)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        grad = grad.reshape(-1, self.units)
        self.weights.grad += ops.matmul(ctx.x.T, grad)
        if self.has_bias:
            self.bias.grad += ops.feature_sums(grad)
        return ops.matmul(grad, self.weights.value.T).reshape(ctx.shape) if ctx.needs_input_grad else grad

    # --8<-- [end:dense]

    def output_shape(self, input_shape: Shape) -> Shape:
        if _width(input_shape) != len(self.weights.value):
            raise ValueError(f"{self!r} was built for {len(self.weights.value)} inputs but gets {input_shape[-1]}.")
        return (*input_shape[:-1], self.units)


def _width(input_shape: Shape) -> int:
    if not input_shape:
        raise ValueError(
            "Dense takes an array of (rows, features), but this has one axis. "
            "Pass x[None] if it is one sample, or x[:, None] if it is one feature."
        )
    return input_shape[-1]
