"""What the layers for sequences share: rows of `(steps, features)`, some of whose steps may be padding.

An `Embedding` with a `padding` index sets `ctx.real_steps`, of shape `(n, steps, 1)`, to 1 at real steps and 0 at
padding. Containers hand it from layer to layer, and a layer that changes the steps sets it for its output.
"""

import numpy as np

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.support import Shape
from minidl.support.trees import is_tree


class AlongSteps(Layer):
    """A layer that works along a sequence, and reads `ctx.real_steps` so as to leave padding out."""

    rowwise = traceable = stepwise = True
    #: Whether the output is a sequence too.
    return_sequences = True
    _reads_padding = True

    def inner_values(self, steps: int, features: int) -> int:
        """Roughly how many values it works with for one row, besides its input and output."""
        return 0

    def steps_and_features(self, input_shape: Shape, built_for: int | None = None) -> Shape:
        """`input_shape`, provided that it is a sequence's, with as many features as the weights were built for."""
        if is_tree(input_shape) or len(input_shape) != 2:
            raise ValueError(
                f"{type(self).__name__} takes sequences of shape (n, steps, features), but each row has shape "
                f"{input_shape}. Pass x[..., None] for one feature or x[None] for one sequence. Token ids need an "
                "Embedding first, and a recurrent layer before this one needs return_sequences=True."
            )
        if built_for not in (None, input_shape[1]):
            raise ValueError(
                f"{self!r} was built for {built_for} features but gets {input_shape[1]}. "
                "Sequences are (n, steps, features), with the features last."
            )
        return input_shape


def positions(x: np.ndarray, ctx: Context) -> np.ndarray:
    """Each step's place among the real steps of its sequence, pieces before this one included: `(n or 1, steps)`."""
    if ctx.real_steps is None:
        counts = np.arange(1, x.shape[1] + 1, dtype=x.dtype)[None]
    else:
        counts = np.cumsum(ctx.real_steps[:, :, 0], axis=1)
    if ctx.room:
        counts = counts + (ctx.state["steps"] if "steps" in ctx.state else np.zeros_like(x, shape=(len(x), 1)))
        ctx.state["steps"] = counts[:, -1:]
    return np.maximum(counts - 1, 0)


def without_padding(x: np.ndarray, real_steps: np.ndarray | None) -> np.ndarray:
    """`x` with zeros at the padded steps. It is its own derivative."""
    return x if real_steps is None else x * real_steps
