"""Attention: each step of a sequence takes a weighted mean of its other steps, or of another sequence's."""

import math
from typing import Any

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers import blocks
from minidl.layers.biases import Biased
from minidl.layers.blocks import Side
from minidl.layers.context import Context
from minidl.layers.embedding import refuse
from minidl.layers.parameter import Parameter
from minidl.layers.steps import AlongSteps, positions
from minidl.support import Shape, flag, real, whole
from minidl.support.trees import Tree, is_tree

#: In a name in `ctx.state`, before an axis: `advance` adds what is left there to what was, and pads that to the room.
GROWS = " grows along axis "


class Attention(Biased, AlongSteps):
    """From queries, keys and values to the output. A subclass says where those come from, and what may be seen."""

    weights: Parameter
    output_weights: Parameter
    output_bias: Any = None
    in_blocks = staticmethod(blocks.in_blocks)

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

    def sides(self, x: Any, ctx: Context) -> tuple[Side, Side]:
        """The queries and the keys for this input."""
        raise NotImplementedError

    def attention_weights(self, x: Tree, ctx: Context) -> np.ndarray:
        """How much each step of the layer's input looks at each other, without dropout: `(n, heads, queries, keys)`."""
        powers, _, total = _softmax_parts(_scores(*self.sides(x, ctx)))
        return _ungrouped(powers / total, self.heads)

    # --8<-- [start:attend]
    def mix(self, queries: Side, keys: Side) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For some queries, the weighted means of the values, and two numbers from which the weights follow again."""
        queries.powers, top, total = _softmax_parts(_scores(queries, keys))  # the weights are powers / total
        return _scaled(queries.powers, self.kept(queries, keys)) @ keys.mT.values / total, top, total

    def forward(self, x: Tree, ctx: Context) -> np.ndarray:
        queries, keys = ctx.queries, ctx.keys = self.sides(x, ctx)
        if self.dropout and ctx.training:
            self.draw(queries, keys, ctx)
        found = self.in_blocks(self.mix, queries, keys, _joined)
        if ctx.room and queries.times is not None and (earlier := _cached(keys, ctx)):  # in `advance`
            found = _joined(found, self.in_blocks(self.mix, Side(vectors=queries.vectors), earlier, _joined))
        queries.mixed, queries.top, ctx.total = found
        n, _, steps, _ = (mixed := _ungrouped(queries.mixed, self.heads)).shape
        ctx.mixed = _by_step(mixed)
        return _dense(ctx.mixed, self.output_weights, self.output_bias).reshape(n, steps, ctx.mixed.shape[1])

    # --8<-- [end:attend]

    # --8<-- [start:attend_backward]
    def mix_backward(self, queries: Side, keys: Side) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Given the gradient of some queries' means, their own, and what they add to those of the keys and values."""
        grad, powers, kept = queries.grad, queries.powers, self.kept(queries, keys)
        if powers is None:  # there were too many to keep
            powers = np.exp(_scores(queries, keys) - queries.top)
        scores_grad = powers * (_scaled(grad @ keys.values, kept) - ops.sum_across(grad * queries.mixed))
        return scores_grad @ keys.mT.vectors, scores_grad.mT @ queries.vectors, _scaled(powers, kept).mT @ grad

    def attend_backward(self, grad: np.ndarray, ctx: Context) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Given the gradient of the output, those of `q`, `k` and `v`."""
        queries, keys = ctx.queries, ctx.keys
        n, kv_heads, size, _ = keys.vectors.shape
        rows = _dense_backward(grad.reshape(ctx.mixed.shape), ctx.mixed, self.output_weights, self.output_bias)
        queries.grad = _grouped(_by_head(rows, n, size), kv_heads) / ctx.total  # instead of dividing all the powers
        q_grad, k_grad, v_grad = self.in_blocks(self.mix_backward, queries, keys, _added, sums=2)
        return _ungrouped(q_grad * (1 / math.sqrt(size)), self.heads), k_grad, v_grad

    # --8<-- [end:attend_backward]

    def draw(self, queries: Side, keys: Side, ctx: Context) -> None:
        """Draw for dropout: a number for each pair or, if those are too many to keep, two for each query and key."""
        n, kv_heads, _, key_steps = keys.vectors.shape
        steps = queries.vectors.shape[2] * kv_heads // self.heads
        if blocks.is_whole(queries, keys):
            queries.draws = _grouped(ctx.uniform((n, self.heads, steps, key_steps)), kv_heads)
            return
        # Odd numbers and fractions, with so few bits that float32 multiplies and adds them exactly.
        odd = 2 * np.floor(ctx.uniform((n, steps, 2 * self.heads)) * 1024) + 1
        fractions = np.floor(ctx.uniform((n, key_steps, 2 * kv_heads)) * 4096) / 4096
        queries.draws, keys.draws = _grouped(_by_head(odd, n, 2), kv_heads), _by_head(fractions, n, 2).mT

    def kept(self, queries: Side, keys: Side) -> np.ndarray | None:
        """What dropout multiplies each weight by, if there is any."""
        if (draws := queries.draws) is None:
            return None
        if keys.draws is not None:  # the fraction of a product is uniform, and tells next to nothing of the others
            draws = draws @ keys.draws
            draws -= np.floor(draws)
        return (draws >= self.dropout).astype(queries.vectors.dtype) * (1 / (1 - self.dropout))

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
        return 4 * steps * features + 2 * self.heads * steps * min(steps, blocks.FEW)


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
    arange: Any = staticmethod(np.arange)  # this and `in_blocks` are what ONNX replaces, for a free length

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
    def sides(self, x: np.ndarray, ctx: Context) -> tuple[Side, Side]:
        n, steps, d = x.shape
        ctx.x, size = x.reshape(-1, d), d // self.heads
        q, k, v = self.split(_by_head(_dense(ctx.x, self.weights, self.bias), n, size))
        if self.rotary:
            ctx.cos, ctx.sin = self.turns(positions(x, ctx), size)
            q, k = _turned(q, ctx.cos, ctx.sin), _turned(k, ctx.cos, ctx.sin)
        queries, keys = _sides(q, k, v)
        if self.causal:
            keys.times = self.arange(steps).astype(q.dtype)[None, None, None]
            queries.times = keys.times.mT.repeat(self.heads // k.shape[1], axis=2)
        if ctx.real_steps is not None:
            _hide_padding(keys, ctx.real_steps[:, :, 0])
        return queries, keys

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        q_grad, k_grad, v_grad = self.attend_backward(grad, ctx)
        if self.rotary:  # the transpose of a turn is the turn back
            q_grad, k_grad = _turned(q_grad, ctx.cos, -ctx.sin), _turned(k_grad, ctx.cos, -ctx.sin)
        rows = _by_step(np.concatenate([q_grad, k_grad, v_grad], axis=1))
        rows = _dense_backward(rows, ctx.x, self.weights, self.bias, ctx.needs_input_grad)
        return rows.reshape(grad.shape) if ctx.needs_input_grad else grad

    # --8<-- [end:forward]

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
    def sides(self, x: Tree, ctx: Context) -> tuple[Side, Side]:
        x, memory, *real = x
        n, _, d = x.shape
        ctx.x, ctx.memory, size = x.reshape(-1, d), memory.reshape(-1, memory.shape[2]), d // self.heads
        q = _by_head(_dense(ctx.x, self.weights, self.bias), n, size)
        k, v = np.split(_by_head(_dense(ctx.memory, self.memory_weights, self.memory_bias), n, size), 2, axis=1)
        queries, keys = _sides(q, k, v)
        if real:
            _hide_padding(keys, real[0])
        if ctx.room:
            self.check_same_memory(memory * (real[0] > 0.5)[:, :, None] if real else memory, ctx)
        return queries, keys

    def backward(self, grad: np.ndarray, ctx: Context) -> Tree:
        q_grad, k_grad, v_grad = self.attend_backward(grad, ctx)
        kv_grad = _by_step(np.concatenate([k_grad, v_grad], axis=1))
        x_grad = _dense_backward(_by_step(q_grad), ctx.x, self.weights, self.bias)
        memory_grad = _dense_backward(kv_grad, ctx.memory, self.memory_weights, self.memory_bias)
        grads = x_grad.reshape(grad.shape), memory_grad.reshape(len(grad), k_grad.shape[2], -1)
        return grads if ctx.keys.times is None else (*grads, np.zeros_like(grad, shape=grads[1].shape[:2]))

    # --8<-- [end:cross]

    def check_same_memory(self, memory: np.ndarray, ctx: Context) -> None:
        """Refuse a memory whose sum is not, within rounding, what it was for the first piece."""
        total = memory.sum(axis=1)
        change = abs(total - ctx.state.setdefault("memory", total)).max(axis=1)
        message = (
            f"advance must give {self!r} the whole memory with each piece, but this one is not the first piece's. "
            "Cut only x into pieces. For another memory, start again with no state."
        )
        refuse(change > 1e-4 * abs(memory).sum(axis=1).max(axis=1), message, ctx)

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


def _sides(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[Side, Side]:
    """From arrays of `(n, heads, steps, size)`."""
    return Side(vectors=_grouped(q, k.shape[1]) * (1 / math.sqrt(q.shape[3]))), Side(vectors=k.mT, values=v.mT)


# --8<-- [start:allowed]
def _scores(queries: Side, keys: Side) -> np.ndarray:
    """A query sees no key from a later time than its own, which is 0 unless the layer is causal."""
    scores = queries.vectors @ keys.vectors
    if keys.times is None:
        return scores
    allowed = keys.times <= (0 if queries.times is None else queries.times)
    return scores + np.where(allowed, scores.dtype.type(0), scores.dtype.type(-np.inf))


def _hide_padding(keys: Side, is_real: np.ndarray) -> None:
    """The time of a padded step never comes."""
    keys.times = np.where(is_real[:, None, None] > 0.5, 0 if keys.times is None else keys.times, np.inf)


# --8<-- [end:allowed]


def _softmax_parts(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The powers, the score that was taken off first, and their sum. A query that sees no key gets weights of 0."""
    top = np.maximum(ops.max_across(scores), np.finfo(scores.dtype).min)
    powers = np.exp(scores - top)
    return powers, top, np.maximum(ops.sum_across(powers), 1)


def _joined(one: Any, other: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `mix` would give for two sets of keys together, from what it gives for each."""
    (mixed, top, total), (other_mixed, other_top, other_total) = one, other
    highest = np.maximum(top, other_top)
    total, other_total = total * np.exp(top - highest), other_total * np.exp(other_top - highest)
    return (mixed * total + other_mixed * other_total) / (both := total + other_total), highest, both


def _added(one: Any, other: Any) -> list[np.ndarray]:
    return [*map(np.add, one, other, strict=True)]


def _scaled(x: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
    return x if factors is None else x * factors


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
    return rows.reshape(n, -1, rows.shape[-1] // size, size).swapaxes(1, 2)


def _by_step(heads: np.ndarray) -> np.ndarray:
    """Undo `_by_head`."""
    return heads.swapaxes(1, 2).reshape(-1, heads.shape[1] * heads.shape[3])


def _grouped(x: np.ndarray, kv_heads: int) -> np.ndarray:
    """Heads that share their keys as one head, with all their rows in order of time. So no key need be copied."""
    n, heads, steps, size = x.shape
    if heads == kv_heads:
        return x
    return x.reshape(n, kv_heads, -1, steps, size).swapaxes(2, 3).reshape(n, kv_heads, -1, size)


def _ungrouped(x: np.ndarray, heads: int) -> np.ndarray:
    n, kv_heads, _, size = x.shape
    if heads == kv_heads:
        return x
    return x.reshape(n, kv_heads, -1, heads // kv_heads, size).swapaxes(2, 3).reshape(n, heads, -1, size)


# --8<-- [start:turned]
def _turned(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Each feature of the first half and its like in the second, turned as a point in a plane."""
    first, second = np.split(heads, 2, axis=3)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=3)


# --8<-- [end:turned]


# --8<-- [start:cached]
def _cached(keys: Side, ctx: Context) -> Side | None:
    """Leave these keys for later pieces, and give those of earlier ones, if there were any."""
    n, _, _, steps = keys.vectors.shape
    is_real = np.ones_like(keys.vectors, shape=(n, steps)) if ctx.real_steps is None else ctx.real_steps[:, :, 0]
    new = {f"keys{GROWS}3": keys.vectors, f"values{GROWS}2": keys.values.mT, f"real{GROWS}1": is_real}
    k, v, was_real = map(ctx.state.get, new)
    ctx.state.update(new)
    if k is None or v is None or was_real is None:
        return None
    _hide_padding(earlier := Side(vectors=k, values=v.mT), was_real)
    return earlier


# --8<-- [end:cached]
