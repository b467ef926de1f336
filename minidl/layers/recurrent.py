"""Recurrent layers: one loop through time, and three kinds of step."""

import math
from typing import Any, ClassVar

import numpy as np

from minidl import ops
from minidl.initializers import Initializer, checked
from minidl.layers.context import Context
from minidl.layers.looping import State, scan, stacked
from minidl.layers.parameter import Parameter
from minidl.layers.steps import AlongSteps, without_padding
from minidl.ops import sigmoid
from minidl.support import Shape, flag, real, whole
from minidl.support.trees import Tree, is_tree


class Recurrent(AlongSteps):
    """The loop through time. A subclass says what one step makes of $x_t W + b$, $h_{t-1} U$ and the state.

    The state is a list of arrays of shape `(n, units)`, of which the first is the output, $h$.
    """

    fixed_once_built = ("units",)
    #: How many blocks of `units` columns the weights have, and how many arrays the state has.
    blocks: ClassVar[int] = 1
    states: ClassVar[int] = 1
    return_state = False
    _takes_trees = True

    def __init__(
        self,
        units: int,
        *,
        return_sequences: bool = False,
        return_state: bool = False,
        reverse: bool = False,
        weight_init: Initializer = "glorot_uniform",
        recurrent_init: Initializer = "orthogonal",
        lr_scale: float = 1.0,
    ) -> None:
        self.units = whole("units", units)
        self.return_sequences, self.reverse = flag("return_sequences", return_sequences), flag("reverse", reverse)
        self.return_state = flag("return_state", return_state)
        self.weight_init, self.recurrent_init = checked(weight_init), checked(recurrent_init)
        self.lr_scale = real("lr_scale", lr_scale)

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        if len(args) > 1:
            raise ValueError(f"{cls.__name__} finds its inputs from the data: write {cls.__name__}({args[1]}).")

    def build(self, input_shape: Tree, rng: np.random.Generator) -> None:
        features, width = self.steps_and_features(self._sequence_in(input_shape))[1], self.blocks * self.units
        self.weights = Parameter.drawn(self.weight_init, (features, width), rng)
        self.recurrent_weights = Parameter.drawn(self.recurrent_init, (self.units, width), rng)
        self.bias = self.new_bias(width, rng)

    # --8<-- [start:forward]
    def forward(self, x: Tree, ctx: Context) -> Tree:
        x, *given = x if isinstance(x, tuple) else [x]
        n, steps, features = x.shape
        ctx.x = x.swapaxes(0, 1).reshape(-1, features)  # time first, so that the rows of a step lie together
        from_x = (ops.matmul(ctx.x, self.weights.value) + self.input_bias()).reshape(steps, n, -1)
        ctx.real = None if ctx.real_steps is None else ctx.real_steps.swapaxes(0, 1)
        ctx.was_given_state, recurrent_weights = bool(given), self.recurrent_weights.value
        state = given or [np.zeros_like(from_x, shape=(n, self.units))] * self.states
        if ctx.room and ctx.state:  # in `advance`, go on from the last piece
            state = [ctx.state[f"state {i}"] for i in range(self.states)]

        def step(old: State, from_x: np.ndarray, real: np.ndarray | None) -> tuple[State, Any]:
            new, saved = self.step(from_x, old[0] @ recurrent_weights, old)
            new = _if_real(real, new, old)
            return new, (new[0], old[0], saved) if ctx.needs_backward else (new[0],)

        state, (outputs, *ctx.kept) = scan(step, state, from_x, ctx.real, reverse=self.reverse)
        if ctx.room:
            ctx.state.update({f"state {i}": each for i, each in enumerate(state)})
        y = without_padding(stacked(outputs, axis=1), ctx.real_steps) if self.return_sequences else state[0]
        return (y, *state) if self.return_state else y

    # --8<-- [end:forward]

    # --8<-- [start:backward]
    def backward(self, grad: Tree, ctx: Context) -> Tree:
        grad, *last_grads = grad if self.return_state else [grad]
        zeros = [np.zeros_like(grad, shape=(len(grad), self.units))] * self.states
        if self.return_sequences:
            from_above, grads = without_padding(grad, ctx.real_steps).swapaxes(0, 1), last_grads or zeros
        else:
            from_above, grads = None, [grad + last_grads[0], *last_grads[1:]] if last_grads else [grad, *zeros[1:]]
        (earlier, saved), back = ctx.kept, self.recurrent_weights.value.T.copy()

        def step_back(grads: State, saved: Any, from_above: Any, real: Any) -> tuple[State, Any]:
            if from_above is not None:  # h went to the next layer as well as to the next step
                grads = [grads[0] + from_above, *grads[1:]]
            x_part, h_part, old = self.step_backward(_if_real(real, grads, zeros), saved)
            grads = _if_real(real, [old[0] + h_part @ back, *old[1:]], grads)
            return grads, (x_part,) if h_part is x_part else (x_part, h_part)

        grads, parts = scan(
            step_back, grads, saved, from_above, ctx.real, reverse=not self.reverse, tidy=_without_specks
        )

        # Every step used the same weights, so their gradients are sums over time: one product each.
        as_rows = [stacked(each).reshape(len(ctx.x), -1) for each in (earlier, *parts)]
        earlier, from_x_grad, from_h_grad = as_rows[0], as_rows[1], as_rows[-1]
        self.weights.grad += ops.matmul(ctx.x.T, from_x_grad)
        self.recurrent_weights.grad += ops.matmul(earlier.T, from_h_grad)
        self.bias.grad += self.bias_grad(from_x_grad, from_h_grad)
        if not ctx.needs_input_grad:
            return grad
        x_grad = ops.matmul(from_x_grad, self.weights.value.T).reshape(-1, len(grad), ctx.x.shape[1]).swapaxes(0, 1)
        return (x_grad, *grads) if ctx.was_given_state else x_grad

    # --8<-- [end:backward]

    def step(self, from_x: np.ndarray, from_h: np.ndarray, state: State) -> tuple[State, Any]:
        """The next state, and what `step_backward` will need."""
        raise NotImplementedError

    def step_backward(self, grads: State, saved: Any) -> tuple[np.ndarray, np.ndarray, State]:
        """Given the gradients of the next state, those of `step`'s three arguments."""
        raise NotImplementedError

    def split(self, x: np.ndarray) -> list[np.ndarray]:
        """The blocks of `units` columns."""
        return [x[:, start : start + self.units] for start in range(0, x.shape[1], self.units)]

    def new_bias(self, width: int, rng: np.random.Generator) -> Parameter:
        """The bias as training starts."""
        return Parameter.drawn("zeros", (width,), rng)

    def input_bias(self) -> np.ndarray:
        """The $b$ of $x_t W + b$."""
        return self.bias.value

    def bias_grad(self, from_x_grad: np.ndarray, from_h_grad: np.ndarray) -> np.ndarray:
        """The gradient of the whole of `bias`."""
        return ops.feature_sums(from_x_grad)

    def fewest_rows(self, row_values: int, is_compiled: bool) -> float:
        # It reads its weights again at every step. In NumPy, threads with small steps only fight over Python's lock.
        return 16 if is_compiled else max(16, min(32_000 / (self.blocks * self.units), 32e6 / row_values))

    def inner_values(self, steps: int, features: int) -> int:
        return 2 * steps * self.blocks * self.units

    def why_not_causal(self) -> str | None:
        if self.reverse:
            return "it reads from the last step to the first"
        if self.return_state or not self.return_sequences:
            return "it gives its state after the last step: it needs return_sequences=True and no return_state"
        return super().why_not_causal()

    def output_shape(self, input_shape: Tree) -> Tree:
        steps, _ = self.steps_and_features(self._sequence_in(input_shape), len(self.weights.value))
        shape = (steps, self.units) if self.return_sequences else (self.units,)
        return (shape, *[(self.units,)] * self.states) if self.return_state else shape

    def _sequence_in(self, input_shape: Tree) -> Shape:
        """The shape of `x`, provided that any state beside it fits."""
        if not is_tree(input_shape):
            return input_shape
        if type(input_shape) is not tuple or input_shape[1:] != ((self.units,),) * self.states:
            raise ValueError(
                f"{self!r} takes x, or a tuple (x, {', '.join('hc'[: self.states])}) with a starting state of shape "
                f"(n, {self.units}), but the rows have shapes {input_shape}."
            )
        return input_shape[0]


def _if_real(real: np.ndarray | None, these: State, others: State) -> State:
    """`these` for the rows in which the step is real, and `others` where it is padding."""
    if real is None:
        return these
    return [np.where(real, this, other) for this, other in zip(these, others, strict=True)]


def _without_specks(grad: np.ndarray) -> np.ndarray:
    """A fading gradient would sink among the subnormal numbers and stay, where many processors are slow."""
    return grad * (np.abs(grad) > math.sqrt(np.finfo(grad.dtype).tiny))


class RNN(Recurrent):
    r"""$h_t = \tanh(x_t W + h_{t-1} U + b)$, starting from $h = 0$, or from the `h` of an input `(x, h)`.

    Takes `(n, steps, features)` to the last $h$, `(n, units)`. The weights are $W$ of shape `(features, units)`,
    $U$ of shape `(units, units)`, and $b$.

    Args:
        units: The size of $h$.
        return_sequences: Whether to give $h$ at every step, `(n, steps, units)`.
        return_state: Whether to give a tuple, `(outputs, h)`, with the $h$ after the last step that is read.
        reverse: Whether to read from the last step to the first. The outputs stay in the input's order.
        weight_init: The [initializer][minidl.initializers] of $W$.
        recurrent_init: The initializer of $U$.
        lr_scale: Multiplies this layer's updates. 0 freezes it.

    Examples:
        >>> from minidl import RNN, Sequential
        >>> Sequential([RNN(8)], input_shape=(20, 3)).output_shape((50, 3))
        (8,)
    """

    # --8<-- [start:rnn]
    def step(self, from_x: np.ndarray, from_h: np.ndarray, state: State) -> tuple[State, Any]:
        h = np.tanh(from_x + from_h)
        return [h], h

    def step_backward(self, grads: State, saved: Any) -> tuple[np.ndarray, np.ndarray, State]:
        grad = grads[0] * (1 - saved * saved)
        return grad, grad, [0]

    # --8<-- [end:rnn]


class GRU(Recurrent):
    r"""$h_t = z \, h_{t-1} + (1 - z) \, g$: a gate $z$ chooses between the old state and a candidate $g$.

    With $p = x_t W + b_0$ and $q = h_{t-1} U + b_1$ each cut into three blocks, $z = \sigma(p_z + q_z)$,
    $r = \sigma(p_r + q_r)$ and $g = \tanh(p_g + r \, q_g)$. This is the reset-after form, the default of Keras
    and PyTorch. The bias has shape `(2, 3 * units)`. The arguments and shapes are otherwise those of `RNN`.

    Examples:
        >>> from minidl import GRU, Sequential
        >>> [w.shape for w in Sequential([GRU(8)], input_shape=(20, 3)).get_weights()]
        [(3, 24), (8, 24), (2, 24)]
    """

    blocks = 3

    # --8<-- [start:gru]
    def step(self, from_x: np.ndarray, from_h: np.ndarray, state: State) -> tuple[State, Any]:
        from_h, gates = from_h + self.bias.value[1], 2 * self.units
        z, r = self.split(sigmoid(from_x[:, :gates] + from_h[:, :gates]))
        recalled = r * from_h[:, gates:]
        g = np.tanh(from_x[:, gates:] + recalled)
        kept = z * (state[0] - g)
        return [g + kept], (z, r, g, recalled, kept)

    def step_backward(self, grads: State, saved: Any) -> tuple[np.ndarray, np.ndarray, State]:
        z, r, g, recalled, kept = saved
        to_new = grads[0] * (1 - z)
        z_grad, g_grad = to_new * kept, to_new * (1 - g * g)
        r_grad = g_grad * recalled * (1 - r)
        from_x_grad = np.concatenate([z_grad, r_grad, g_grad], axis=1)
        return from_x_grad, np.concatenate([z_grad, r_grad, g_grad * r], axis=1), [grads[0] * z]

    # --8<-- [end:gru]

    def new_bias(self, width: int, rng: np.random.Generator) -> Parameter:
        return Parameter.drawn("zeros", (2, width), rng)

    def input_bias(self) -> np.ndarray:
        return self.bias.value[0]

    def bias_grad(self, from_x_grad: np.ndarray, from_h_grad: np.ndarray) -> np.ndarray:
        return np.stack([ops.feature_sums(from_x_grad), ops.feature_sums(from_h_grad)])


class LSTM(Recurrent):
    r"""$c_t = f \, c_{t-1} + i \, g$ and $h_t = o \tanh c_t$: gates write to a memory $c$, keep it and read it.

    $x_t W + h_{t-1} U + b$ is cut into four blocks, which give $i$, $f$, $g$ and $o$: $g$ through $\tanh$, and
    the gates through a sigmoid. The bias of $f$ starts at 1, so that the layer starts by remembering. The
    arguments and shapes are those of `RNN`, but the state is two arrays: `(x, h, c)` and `(outputs, h, c)`.

    Examples:
        >>> from minidl import LSTM, Sequential
        >>> [w.shape for w in Sequential([LSTM(8)], input_shape=(20, 3)).get_weights()]
        [(3, 32), (8, 32), (32,)]
    """

    blocks, states = 4, 2

    # --8<-- [start:lstm]
    def step(self, from_x: np.ndarray, from_h: np.ndarray, state: State) -> tuple[State, Any]:
        i, f, g, o = self.split(from_x + from_h)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        kept, written = f * state[1], i * g
        c = kept + written
        read = np.tanh(c)
        h = o * read
        return [h, c], (i, f, g, o, kept, written, read, h)

    def step_backward(self, grads: State, saved: Any) -> tuple[np.ndarray, np.ndarray, State]:
        i, f, g, o, kept, written, read, h = saved
        c_grad = grads[1] + grads[0] * (o - h * read)
        i_grad, f_grad = c_grad * written * (1 - i), c_grad * kept * (1 - f)
        g_grad, o_grad = c_grad * (i - written * g), grads[0] * h * (1 - o)
        grad = np.concatenate([i_grad, f_grad, g_grad, o_grad], axis=1)
        return grad, grad, [0, c_grad * f]

    # --8<-- [end:lstm]

    def new_bias(self, width: int, rng: np.random.Generator) -> Parameter:
        return Parameter.drawn(lambda shape, rng: np.repeat([0.0, 1.0, 0.0, 0.0], self.units), (width,), rng)
