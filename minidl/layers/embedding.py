"""Tables of learned vectors, for tokens and for their positions, and the way back from vectors to tokens."""

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.parameter import Parameter
from minidl.layers.steps import AlongSteps, positions, without_padding
from minidl.ops.tables import names_no_row
from minidl.support import Shape, instance, real, whole


class Embedding(Layer):
    """$y = W_x$: row `x` of a `(count, size)` table, from indices `(n, ...)` to `(n, ..., size)`.

    Indices travel in the model's dtype, so `count` is at most $2^{24}$, up to which float32 is exact.

    Args:
        count: The number of different indices.
        size: The length of each vector.
        padding: The index that fills out short sequences, at either end, in input of shape `(n, steps)`. Later
            layers leave those steps out, so a sequence gives the outputs and gradients that it would alone. A
            layer that cannot, such as `Flatten`, is refused. A row of nothing but padding is summed up as zeros.
        weight_init: The [initializer][minidl.initializers] of the table.
        lr_scale: Multiplies this layer's updates. 0 freezes it.

    Examples:
        >>> from minidl import Embedding, Sequential
        >>> Sequential([Embedding(100, 8)]).predict([[3, 99, 0]]).shape
        (1, 3, 8)
    """

    rowwise = traceable = stepwise = True
    takes_indices = True
    fixed_once_built = ("count", "size", "padding")

    def __init__(
        self,
        count: int,
        size: int,
        *,
        padding: int | None = None,
        weight_init: Initializer = "small_normal",
        lr_scale: float = 1.0,
    ) -> None:
        self.count, self.size = whole("count", count), whole("size", size)
        if self.count > 2**24:
            raise ValueError(f"count must be at most {2**24:,}, but it is {count:,}.")
        self.padding = None if padding is None else whole("padding", padding, least=0)
        if self.padding is not None and self.padding >= self.count:
            raise ValueError(f"padding must be one of the indices, 0 to {self.count - 1}, but it is {padding}.")
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.weights = Parameter.drawn(self.weight_init, (self.count, self.size), rng)

    def check_input(self, x: np.ndarray) -> None:
        if (wrong := names_no_row(x, self.count)).any():
            raise ValueError(
                f"{self!r} takes whole numbers from 0 to {self.count - 1}, but got {x[wrong][0]:g}. "
                "Number the tokens or categories from 0, and make count one more than the largest."
            )
        if self.padding is not None and _has_gap(x != self.padding).any():
            raise ValueError(self._about_gaps())

    def _about_gaps(self) -> str:
        return (
            f"{self!r} takes padding at the ends of a sequence, but one has {self.padding} between two "
            "tokens. Move the padding to an end, and give unknown words an index of their own."
        )

    @property
    def _pads(self) -> bool:
        return self.padding is not None

    def _check_across_pieces(self, is_real: np.ndarray, ctx: Context) -> None:
        """Two steps stand for all the earlier ones: whether any was real, and whether the last was."""
        is_real = np.concatenate([ctx.state["real"], is_real], axis=1) if ctx.state else is_real
        ctx.state["real"] = np.concatenate([is_real.max(axis=1, keepdims=True), is_real[:, -1:]], axis=1)
        refuse(_has_gap(is_real), f"{self._about_gaps()} To continue prompts, pad them at the start.", ctx)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        if isinstance(x, np.ndarray):
            self.check_input(x)
        elif not ctx.was_checked(self, x):  # a recording has no values yet, so it counts the wrong ones for later
            ctx.refuse_later(names_no_row(x, self.count))
            if self.padding is not None:
                ctx.refuse_later(_has_gap(x != self.padding))
        ctx.indices, ctx.is_real = x, None
        if self.padding is not None:
            ctx.real_steps = ctx.is_real = (x != self.padding).astype(self.weights.value.dtype)[..., None]
            if ctx.room:
                self._check_across_pieces(ctx.is_real[..., 0], ctx)
        return without_padding(ops.take_rows(self.weights.value, x), ctx.is_real)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        ops.add_to_rows(self.weights.grad, ctx.indices, without_padding(grad, ctx.is_real))
        return np.zeros_like(grad, shape=ctx.indices.shape)

    def output_shape(self, input_shape: Shape) -> Shape:
        if self.padding is not None and len(input_shape) != 1:
            raise ValueError(
                f"{self!r} takes one sequence in each row, (n, steps), but the rows have shape {input_shape}. "
                "Pass x[None] for one sequence, pick one of several with Select, or leave out padding=."
            )
        return (*input_shape, self.size)


class Unembed(Layer):
    r"""$y = x W^\top$, with an `Embedding`'s table: from `(n, ..., size)` to a score for each index, `(n, ..., count)`.

    The table stays one parameter, which learns from both of its uses.

    Examples:
        >>> from minidl import Embedding, Sequential, Unembed
        >>> tokens = Embedding(100, 8)
        >>> [w.shape for w in Sequential([tokens, Unembed(tokens)], input_shape=(5,)).get_weights()]
        [(100, 8)]
    """

    rowwise = traceable = stepwise = True
    fixed_once_built = ("embedding",)

    def __init__(self, embedding: Embedding) -> None:
        self.embedding: Embedding = instance("embedding", embedding, Embedding)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.embedding.prepare((1,), rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape, ctx.x = x.shape, x.reshape(-1, x.shape[-1])
        return ops.matmul(ctx.x, self.embedding.weights.value.T).reshape(*x.shape[:-1], self.embedding.count)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        table, grad = self.embedding.weights, grad.reshape(-1, self.embedding.count)
        table.grad += ops.matmul(grad.T, ctx.x)
        return ops.matmul(grad, table.value).reshape(ctx.shape) if ctx.needs_input_grad else grad

    def output_shape(self, input_shape: Shape) -> Shape:
        if input_shape[-1:] != (self.embedding.size,):
            raise ValueError(
                f"{self!r} takes vectors of its table's size, {self.embedding.size}, but the rows have shape "
                f"{input_shape}. Put Dense({self.embedding.size}) before it."
            )
        return (*input_shape[:-1], self.embedding.count)


class PositionEmbedding(AlongSteps):
    """$y_t = x_t + W_t$: adds to each step a learned vector for its position, so that attention can tell order.

    Keeps the shape, `(n, steps, features)`, for up to `length` steps. `weights` has shape `(length, features)`.
    Positions count from a sequence's first real step, whatever padding comes before it.

    Examples:
        >>> from minidl import Embedding, PositionEmbedding, Sequential
        >>> Sequential([Embedding(100, 8), PositionEmbedding(64)]).predict([[3, 99, 0]]).shape
        (1, 3, 8)
    """

    fixed_once_built = ("length",)

    def __init__(self, length: int, *, weight_init: Initializer = "small_normal", lr_scale: float = 1.0) -> None:
        self.length = whole("length", length)
        self.weight_init, self.lr_scale = checked(weight_init), real("lr_scale", lr_scale)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.weights = Parameter.drawn(self.weight_init, (self.length, self.steps_and_features(input_shape)[1]), rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        self.output_shape(x.shape[1:])
        if ctx.real_steps is None and not ctx.room:
            return x + self.weights.value[: x.shape[1]]
        ctx.positions = positions(x, ctx)
        if ctx.room:
            advice = "Start again from its last steps, with no state, or train a model with a greater length."
            too_long = f"{self!r} has positions for {self.length} steps, but the sequence has grown longer. {advice}"
            refuse(ctx.positions >= self.length, too_long, ctx)
            ctx.positions = np.minimum(ctx.positions, self.length - 1)  # a recording runs on before it is refused
        return x + ops.take_rows(self.weights.value, ctx.positions)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        if ctx.real_steps is None:
            self.weights.grad[: grad.shape[1]] += grad.sum(axis=0)
        else:
            ops.add_to_rows(self.weights.grad, ctx.positions, grad)
        return grad

    def output_shape(self, input_shape: Shape) -> Shape:
        steps, _ = self.steps_and_features(input_shape, self.weights.value.shape[1])
        if steps > self.length:
            raise ValueError(
                f"{self!r} has positions for {self.length} steps, but the sequences have {steps}. "
                f"Cut them, as with x[:, -{self.length}:], or train a model with a greater length."
            )
        return input_shape


def _has_gap(is_real: np.ndarray) -> np.ndarray:
    """Whether each sequence has more than one run of real steps."""
    return is_real[..., :1].sum(axis=-1) + (is_real[..., 1:] > is_real[..., :-1]).sum(axis=-1) > 1


def refuse(is_wrong: np.ndarray, message: str, ctx: Context) -> None:
    """Raise if any is True: now or, in a recording, once the values are known."""
    if not isinstance(is_wrong, np.ndarray):
        ctx.refuse_later(is_wrong)
    elif is_wrong.any():
        raise ValueError(message)
