"""Attention: each step of a sequence takes a weighted mean of the others."""

import math

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.activations import Softmax
from minidl.layers.containers import Path, backward_along, forward_along
from minidl.layers.context import Context
from minidl.layers.noise import Dropout
from minidl.layers.parameter import Parameter
from minidl.layers.steps import AlongSteps
from minidl.support import Shape, flag, real, whole


class SelfAttention(AlongSteps):
    r"""$\text{softmax}(Q K^\top / \sqrt{d / \text{heads}}) \, V$ for each head, then one dense layer over them all.

    Keeps the shape, `(n, steps, d)`. The weights have shapes `(d, 3 * d)`, `(3 * d,)`, `(d, d)` and `(d,)`. The
    first two give the queries $Q$, the keys $K$ and the values $V$ side by side, as in GPT-2.

    Args:
        heads: How many parts the `d` features are cut into. Each attends by itself.
        causal: Whether a step sees only itself and those before it.
        dropout: In training, the share of the attention weights to drop.
        weight_init: The [initializer][minidl.initializers] of both matrices.
        lr_scale: Multiplies this layer's updates. 0 freezes it.

    Examples:
        >>> from minidl import SelfAttention, Sequential
        >>> [w.shape for w in Sequential([SelfAttention(4, causal=True)], input_shape=(10, 32)).get_weights()]
        [(32, 96), (96,), (32, 32), (32,)]
    """

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        weight_init: Initializer = "glorot_uniform",
        lr_scale: float = 1.0,
    ) -> None:
        self.heads, self.causal = whole("heads", heads), flag("causal", causal)
        self.dropout = real("dropout", dropout, below=1)
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        if len(args) > 1:
            raise ValueError("SelfAttention takes only its number of heads, and finds the features from the data.")

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        d = self.steps_and_features(input_shape)[1]
        self.weights = Parameter.drawn(self.weight_init, (d, 3 * d), rng)
        self.bias = Parameter.drawn("zeros", (3 * d,), rng)
        self.output_weights = Parameter.drawn(self.weight_init, (d, d), rng)
        self.output_bias = Parameter.drawn("zeros", (d,), rng)

    # --8<-- [start:forward]
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.x = x.reshape(-1, x.shape[2])
        projected = ops.matmul(ctx.x, self.weights.value) + self.bias.value
        q, ctx.k, ctx.v = np.split(self.by_head(projected, x.shape), 3, axis=1)
        ctx.q = q * (1 / math.sqrt(q.shape[3]))
        scores = ctx.q @ ctx.k.swapaxes(2, 3)  # (n, heads, the step that looks, the step that it looks at)
        if self.causal or ctx.real_steps is not None:
            scores = scores + self.barriers(x, ctx.real_steps)
        ctx.attention = forward_along(self.weighing(), scores, ctx.child("weighing", self))
        ctx.mixed = _by_step(ctx.attention @ ctx.v)
        return (ops.matmul(ctx.mixed, self.output_weights.value) + self.output_bias.value).reshape(x.shape)

    # --8<-- [end:forward]

    # --8<-- [start:backward]
    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        shape, grad = grad.shape, grad.reshape(ctx.x.shape)
        self.output_weights.grad += ops.matmul(ctx.mixed.T, grad)
        self.output_bias.grad += ops.feature_sums(grad)
        mixed_grad = self.by_head(ops.matmul(grad, self.output_weights.value.T), shape)

        v_grad = ctx.attention.swapaxes(2, 3) @ mixed_grad
        scores_grad = backward_along(self.weighing(), mixed_grad @ ctx.v.swapaxes(2, 3), ctx.child("weighing", self))
        q_grad = scores_grad @ ctx.k * (1 / math.sqrt(ctx.q.shape[3]))
        k_grad = scores_grad.swapaxes(2, 3) @ ctx.q

        grad = _by_step(np.concatenate([q_grad, k_grad, v_grad], axis=1))
        self.weights.grad += ops.matmul(ctx.x.T, grad)
        self.bias.grad += ops.feature_sums(grad)
        return ops.matmul(grad, self.weights.value.T).reshape(shape) if ctx.needs_input_grad else grad

    # --8<-- [end:backward]

    def weighing(self) -> Path:
        """The layers that turn scores into attention weights."""
        return (Softmax(), Dropout(self.dropout)) if self.dropout else (Softmax(),)

    def by_head(self, rows: np.ndarray, input_shape: Shape) -> np.ndarray:
        """A row for each step as `(n, heads, steps, d / heads)`, or with three times the heads for Q, K and V."""
        n, steps, d = input_shape
        return rows.reshape(n, steps, -1, d // self.heads).swapaxes(1, 2)

    # --8<-- [start:barriers]
    def barriers(self, x: np.ndarray, real_steps: np.ndarray | None) -> np.ndarray:
        """What to add to the scores: 0 where one step may look at another, and minus infinity elsewhere."""
        looking, seen = np.arange(x.shape[1])[:, None], np.arange(x.shape[1])
        allowed = seen <= looking if self.causal else True
        if real_steps is not None:  # a padded step still sees itself, so that its softmax has something to weigh
            allowed = allowed & (real_steps[:, None, None, :, 0] > 0) | (seen == looking)
        return np.where(allowed, x.dtype.type(0), x.dtype.type(-np.inf))

    # --8<-- [end:barriers]

    def inner_values(self, steps: int, features: int) -> int:
        return 4 * steps * features + 2 * self.heads * steps * steps

    def output_shape(self, input_shape: Shape) -> Shape:
        d = self.steps_and_features(input_shape, len(self.weights.value))[1]
        if d % self.heads:
            raise ValueError(
                f"{self!r} cannot share {d} features equally among its heads. "
                f"Use a number of heads that divides {d}, or put Dense({-(-d // self.heads) * self.heads}) before it."
            )
        return input_shape


def _by_step(heads: np.ndarray) -> np.ndarray:
    """Undo `by_head`."""
    return heads.swapaxes(1, 2).reshape(len(heads) * heads.shape[2], -1)
