"""Attention: each step of a sequence takes a weighted mean of its other steps, or of another sequence's."""

import math
from typing import Any

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.activations import Softmax
from minidl.layers.biases import Biased
from minidl.layers.containers import Path, backward_along, forward_along
from minidl.layers.context import Context
from minidl.layers.noise import Dropout
from minidl.layers.parameter import Parameter
from minidl.layers.steps import AlongSteps, positions, without_padding
from minidl.support import Shape, flag, real, whole
from minidl.support.trees import Tree, is_tree


class Attention(Biased, AlongSteps):
    """From queries, keys and values to the output. A subclass says where those come from, and what may be seen."""

    weights: Parameter
    output_weights: Parameter
    output_bias: Any = None

    def __init__(
        self,
        heads: int,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        weight_init: Initializer = "glorot_uniform",
        lr_scale: float = 1.0,
    ) -> None:
        self.heads, self.has_bias = whole("heads", heads), flag("bias", bias)
        self.dropout = real("dropout", dropout, below=1)
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        if len(args) > 1:
            raise ValueError(f"{cls.__name__} takes only its number of heads, and finds the features from the data.")

    def heads_of(self, x: Any, ctx: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        """The first four arguments of `attend`, for this input."""
        raise NotImplementedError

    def forward(self, x: Tree, ctx: Context) -> np.ndarray:
        return self.attend(*self.heads_of(x, ctx), ctx)

    def attention_weights(self, x: Tree, ctx: Context) -> np.ndarray:
        """How much each step of the layer's input looks at each other, without dropout: `(n, heads, queries, keys)`."""
        q, k, _, allowed = self.heads_of(x, ctx)
        return ops.softmax(_scores(_regrouped(q * (1 / math.sqrt(q.shape[3])), k.shape[1]), k, allowed, self.heads))

    # --8<-- [start:attend]
    def attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray, allowed: Any, ctx: Context) -> np.ndarray:
        """The output, given arrays of `(n, heads, steps, size)` and which step may look at which, or None."""
        n, heads, steps, size = q.shape
        ctx.q, ctx.k, ctx.v = _regrouped(q * (1 / math.sqrt(size)), k.shape[1]), k, v
        scores = _scores(ctx.q, k, allowed, heads)
        ctx.attention = _regrouped(forward_along(self.weighing(), scores, ctx.child("weighing", self)), k.shape[1])
        ctx.mixed = _by_step(_regrouped(ctx.attention @ v, heads))
        return _dense(ctx.mixed, self.output_weights, self.output_bias).reshape(n, steps, heads * size)

    # --8<-- [end:attend]

    # --8<-- [start:attend_backward]
    def attend_backward(self, grad: np.ndarray, ctx: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Given the gradient of the output, those of `q`, `k` and `v`."""
        n, kv_heads, _, size = ctx.k.shape
        rows = _dense_backward(grad.reshape(ctx.mixed.shape), ctx.mixed, self.output_weights, self.output_bias)
        mixed_grad = _regrouped(_by_head(rows, n, size), kv_heads)
        v_grad = ctx.attention.swapaxes(2, 3) @ mixed_grad
        attention_grad = _regrouped(mixed_grad @ ctx.v.swapaxes(2, 3), self.heads)
        scores_grad = _regrouped(backward_along(self.weighing(), attention_grad, ctx.child("weighing", self)), kv_heads)
        q_grad = scores_grad @ ctx.k * (1 / math.sqrt(size))
        k_grad = scores_grad.swapaxes(2, 3) @ ctx.q
        return _regrouped(q_grad, self.heads), k_grad, v_grad

    # --8<-- [end:attend_backward]

    def weighing(self) -> Path:
        """The layers that turn scores into attention weights."""
        return (Softmax(), Dropout(self.dropout)) if self.dropout else (Softmax(),)

    def head_size(self, features: int) -> int:
        """How many features each head has."""
        if features % self.heads:
            enough = -(-features // self.heads) * self.heads
            raise ValueError(
                f"{self!r} cannot share {features} features equally among its heads. "
                f"Use a number of heads that divides {features}, or put Dense({enough}) before it."
            )
        return features // self.heads

    def add_dense(self, prefix: str, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        """Make the attributes `weights` and `bias`, with this before their names."""
        setattr(self, prefix + "weights", Parameter.drawn(self.weight_init, (inputs, outputs), rng))
        if self.has_bias:
            setattr(self, prefix + "bias", Parameter.drawn("zeros", (outputs,), rng))

    def inner_values(self, steps: int, features: int) -> int:
        return 4 * steps * features + 2 * self.heads * steps * steps


class SelfAttention(Attention):
    r"""$\text{softmax}(Q K^\top / \sqrt{d / \text{heads}}) \, V$ for each head, then one dense layer over them all.

    Keeps the shape, `(n, steps, d)`. The weights have shapes `(d, 3 * d)`, `(3 * d,)`, `(d, d)` and `(d,)`. The
    first two give the queries $Q$, the keys $K$ and the values $V$ side by side, as in GPT-2.

    Args:
        heads: How many parts the `d` features are cut into. Each attends by itself.
        causal: Whether a step sees only itself and those before it.
        kv_heads: Fewer heads for $K$ and $V$, which then have `d // heads * kv_heads` columns each. Each serves
            `heads // kv_heads` neighbouring heads of $Q$.
        rotary: The base of rotary positions, such as 10000. In each head of $Q$ and $K$, feature $i$ turns with
            feature $i + \text{half}$, by the position times $\text{base}^{-i / \text{half}}$.
        bias: Whether both dense layers have one.
        dropout: In training, the share of the attention weights to drop.
        weight_init: The [initializer][minidl.initializers] of both matrices.
        lr_scale: Multiplies this layer's updates. 0 freezes it.

    Examples:
        >>> from minidl import SelfAttention, Sequential
        >>> [w.shape for w in Sequential([SelfAttention(4, causal=True)], input_shape=(10, 32)).get_weights()]
        [(32, 96), (96,), (32, 32), (32,)]
    """

    fixed_once_built = ("kv_heads",)
    kv_heads: int | None = None
    rotary: float | None = None

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        kv_heads: int | None = None,
        rotary: float | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        weight_init: Initializer = "glorot_uniform",
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(heads, bias=bias, dropout=dropout, weight_init=weight_init, lr_scale=lr_scale)
        self.causal = flag("causal", causal)
        self.kv_heads = None if kv_heads is None else whole("kv_heads", kv_heads)
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads, which is {heads}, but it is {kv_heads}.")
        self.rotary = None if rotary is None else real("rotary", rotary)
        if self.rotary is not None and self.rotary <= 1:
            raise ValueError(f"rotary is the base of the angles: a number above 1, such as 10000, not {rotary!r}.")

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        d = self.steps_and_features(input_shape)[1]
        self.add_dense("", d, self.width(d), rng)
        self.add_dense("output_", d, d, rng)

    # --8<-- [start:forward]
    def heads_of(self, x: np.ndarray, ctx: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        n, steps, d = x.shape
        ctx.x, size = x.reshape(-1, d), d // self.heads
        q, k, v = self.split(_by_head(_dense(ctx.x, self.weights, self.bias), n, size))
        if self.rotary:
            ctx.cos, ctx.sin = self.turns(positions(x, ctx), size)
            q, k = _turned(q, ctx.cos, ctx.sin), _turned(k, ctx.cos, ctx.sin)
        real_steps = ctx.real_steps
        if ctx.room:  # in `advance`, earlier pieces may be seen too
            real_steps = np.ones_like(x, shape=(n, steps, 1)) if real_steps is None else real_steps
            k, v = _cached(ctx.state, "keys", k, ctx.room), _cached(ctx.state, "values", v, ctx.room)
            real_steps = _cached(ctx.state, "real", real_steps, ctx.room)
        return q, k, v, self.allowed(steps, k.shape[2], real_steps)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        q_grad, k_grad, v_grad = self.attend_backward(grad, ctx)
        if self.rotary:  # the transpose of a turn is the turn back
            q_grad, k_grad = _turned(q_grad, ctx.cos, -ctx.sin), _turned(k_grad, ctx.cos, -ctx.sin)
        rows = _by_step(np.concatenate([q_grad, k_grad, v_grad], axis=1))
        rows = _dense_backward(rows, ctx.x, self.weights, self.bias, ctx.needs_input_grad)
        return rows.reshape(grad.shape) if ctx.needs_input_grad else grad

    # --8<-- [end:forward]

    # --8<-- [start:allowed]
    def allowed(self, steps: int, all_steps: int, real_steps: np.ndarray | None) -> Any:
        """Whether each of the last `steps` may look at each of `all_steps`, or None if all may."""
        looking, seen = np.arange(all_steps - steps, all_steps)[:, None], np.arange(all_steps)
        in_time = seen <= looking if self.causal else True
        if real_steps is None:
            return in_time if self.causal else None
        # A padded step still sees itself, so that its softmax has something to weigh.
        return in_time & (real_steps[:, None, None, :, 0] > 0) | (seen == looking)

    # --8<-- [end:allowed]

    def split(self, heads: np.ndarray) -> list[np.ndarray]:
        """The heads of the queries, of the keys and of the values."""
        return np.split(heads, [self.heads, self.heads + (self.kv_heads or self.heads)], axis=1)

    def turns(self, places: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosine and sine of the angle at each step for each pair of a head's features."""
        speeds = (self.rotary or 1) ** (-np.arange(0, size, 2) / size)
        angles = places[:, None, :, None] * speeds.astype(places.dtype)
        return np.cos(angles), np.sin(angles)

    def width(self, features: int) -> int:
        """How many columns the queries, keys and values have together."""
        return features + 2 * (self.kv_heads or self.heads) * self.head_size(features)

    def why_not_causal(self) -> str | None:
        return super().why_not_causal() if self.causal else "each step sees later ones too, unless causal=True"

    def output_shape(self, input_shape: Shape) -> Shape:
        d = self.steps_and_features(input_shape, len(self.weights.value))[1]
        if self.width(d) != self.weights.value.shape[1]:
            raise ValueError(f"{self!r} has weights for another number of heads. Make a new layer.")
        if self.rotary and self.head_size(d) % 2:
            raise ValueError(f"{self!r} turns features in pairs, but each of its heads has {self.head_size(d)}.")
        return input_shape


class CrossAttention(Attention):
    """Attention whose queries come from `x`, and whose keys and values come from another sequence, the `memory`.

    Takes `(x, memory)`, of shapes `(n, steps, d)` and `(n, memory steps, m)`, and gives the shape of `x`. A third
    array, `real`, of shape `(n, memory steps)`, is False at the memory's padding. A memory of nothing but padding
    is summed up as zeros. The weights have shapes `(d, d)` and `(d,)` for the queries, `(m, 2 * d)` and `(2 * d,)`
    for the keys and values, and `(d, d)` and `(d,)` for the output. The arguments are as for `SelfAttention`.

    Examples:
        >>> import numpy as np
        >>> from minidl import CrossAttention, Sequential
        >>> Sequential([CrossAttention(4)]).predict((np.ones((1, 10, 32)), np.ones((1, 7, 16)))).shape
        (1, 10, 32)
    """

    memory_weights: Parameter
    memory_bias: Any = None
    _reads_padding, _takes_trees = False, True

    def build(self, input_shape: Tree, rng: np.random.Generator) -> None:
        d, m = (self.steps_and_features(shape)[1] for shape in self._two_sequences(input_shape))
        self.add_dense("", d, d, rng)
        self.add_dense("memory_", m, 2 * d, rng)
        self.add_dense("output_", d, d, rng)

    # --8<-- [start:cross]
    def heads_of(self, x: Tree, ctx: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        x, memory, *real = x
        n, _, d = x.shape
        ctx.x, ctx.memory, size = x.reshape(-1, d), memory.reshape(-1, memory.shape[2]), d // self.heads
        q = _by_head(_dense(ctx.x, self.weights, self.bias), n, size)
        k, v = np.split(_by_head(_dense(ctx.memory, self.memory_weights, self.memory_bias), n, size), 2, axis=1)
        ctx.real, allowed = None, None
        if real:  # if no step is real, all may be seen, and their values are zeros
            ctx.real = (real[0] > 0.5).astype(q.dtype)[:, None, :, None]
            allowed = (ctx.real == ctx.real.max(axis=2, keepdims=True)).swapaxes(2, 3)
        return q, k, without_padding(v, ctx.real), allowed

    def backward(self, grad: np.ndarray, ctx: Context) -> Tree:
        q_grad, k_grad, v_grad = self.attend_backward(grad, ctx)
        kv_grad = _by_step(np.concatenate([k_grad, without_padding(v_grad, ctx.real)], axis=1))
        x_grad = _dense_backward(_by_step(q_grad), ctx.x, self.weights, self.bias)
        memory_grad = _dense_backward(kv_grad, ctx.memory, self.memory_weights, self.memory_bias)
        grads = x_grad.reshape(grad.shape), memory_grad.reshape(len(grad), k_grad.shape[2], -1)
        return grads if ctx.real is None else (*grads, np.zeros_like(ctx.real[:, 0, :, 0]))

    # --8<-- [end:cross]

    def output_shape(self, input_shape: Tree) -> Shape:
        x, memory = self._two_sequences(input_shape)
        self.head_size(self.steps_and_features(x, len(self.weights.value))[1])
        memory_steps, _ = self.steps_and_features(memory, len(self.memory_weights.value))
        if input_shape[2:] not in ((), ((memory_steps,),)):
            raise ValueError(
                f"{self!r} takes in `real` one truth for each step of the memory, shape (n, {memory_steps}), "
                f"but its rows have shape {input_shape[2]}. From token ids, that is ids != padding."
            )
        return x

    def _two_sequences(self, input_shape: Tree) -> tuple[Shape, Shape]:
        if not (is_tree(input_shape) and type(input_shape) is tuple and len(input_shape) in (2, 3)):
            raise ValueError(
                f"{self!r} takes a tuple, (x, memory) or (x, memory, real), but the rows have shape {input_shape}."
            )
        return input_shape[:2]


def _scores(q: np.ndarray, k: np.ndarray, allowed: Any, heads: int) -> np.ndarray:
    """`(n, heads, the step that looks, the step that it sees)`."""
    scores = _regrouped(q @ k.swapaxes(2, 3), heads)
    return scores if allowed is None else scores + np.where(allowed, q.dtype.type(0), q.dtype.type(-np.inf))


def _dense(rows: np.ndarray, weights: Parameter, bias: Parameter | None) -> np.ndarray:
    product = ops.matmul(rows, weights.value)
    return product + bias.value if bias else product


def _dense_backward(
    grad: np.ndarray, rows: np.ndarray, weights: Parameter, bias: Parameter | None, needs_input_grad: bool = True
) -> np.ndarray:
    weights.grad += ops.matmul(rows.T, grad)
    if bias:
        bias.grad += ops.feature_sums(grad)
    return ops.matmul(grad, weights.value.T) if needs_input_grad else grad


def _by_head(rows: np.ndarray, n: int, size: int) -> np.ndarray:
    """A row for each step of `n` sequences as `(n, heads, steps, size)`."""
    return rows.reshape(n, -1, rows.shape[1] // size, size).swapaxes(1, 2)


def _by_step(heads: np.ndarray) -> np.ndarray:
    """Undo `_by_head`."""
    return heads.swapaxes(1, 2).reshape(-1, heads.shape[1] * heads.shape[3])


def _regrouped(x: np.ndarray, heads: int) -> np.ndarray:
    """Heads that share their keys as one head with all their steps, or back. So no key need be copied."""
    return x if x.shape[1] == heads else x.reshape(x.shape[0], heads, -1, x.shape[3])


# --8<-- [start:turned]
def _turned(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Each feature of the first half and its like in the second, turned as a point in a plane."""
    first, second = np.split(heads, 2, axis=3)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)


# --8<-- [end:turned]


# --8<-- [start:cached]
def _cached(state: dict[str, Any], name: str, new: np.ndarray, room: int) -> np.ndarray:
    """The last `room` steps: zeros, then those of earlier pieces, then these. Steps are the last axis but one."""
    *rows, steps, size = new.shape
    earlier = [state[name][..., steps - room :, :]] if name in state else []
    unused = room - sum(part.shape[-2] for part in (*earlier, new))
    zeros = [np.zeros_like(new, shape=(*rows, unused, size))] if unused else []
    state[name] = np.concatenate([*zeros, *earlier, new], axis=-2)
    return state[name]


# --8<-- [end:cached]
