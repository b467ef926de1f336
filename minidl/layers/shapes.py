"""Layers that rearrange the values of a row and change none of them."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.support import Shape, trees, whole


class Rearranging(Layer):
    """A layer that only moves values, so that a model can check them for the layer after it."""

    rowwise = traceable = True
    #: The row shapes that models were built to give it. It has no weights by which to tell a wrong one.
    built_for: tuple[Shape, ...] = ()

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        if input_shape not in self.built_for:
            self.built_for += (input_shape,)
        return super().prepare(input_shape, rng, dtype)


class Reshape(Rearranging):
    """Give each row a new `shape`, which leaves out the batch axis. One size may be -1, to be worked out.

    Examples:
        >>> from minidl import Reshape
        >>> Reshape((28, -1, 1)).output_shape((784,))
        (28, 28, 1)
    """

    def __init__(self, shape: Sequence[int] | int) -> None:
        sizes = shape if isinstance(shape, Sequence) else [shape]
        if len(sizes) > 32:
            raise ValueError(f"A shape can have at most 32 axes, but this has {len(sizes)}.")
        self.shape = tuple(-1 if size == -1 else whole("Each size in shape", size) for size in sizes)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape = x.shape
        return x.reshape(len(x), *self.shape)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad.reshape(ctx.shape)

    def output_shape(self, input_shape: Shape) -> Shape:
        size = math.prod(input_shape)
        shape = tuple(size // abs(math.prod(self.shape)) if each == -1 else each for each in self.shape)
        if math.prod(shape) != size or self.shape.count(-1) > 1:
            raise ValueError(f"Rows of shape {input_shape} hold {size} values, which do not fit {self.shape}.")
        for known in () if input_shape in self.built_for else self.built_for:
            if isinstance(self, Flatten) or math.prod(known) == size:  # the same values, with their axes mixed up
                raise ValueError(f"{self!r} was built for rows of shape {known} but gets {input_shape}.")
        return shape


class Flatten(Reshape):
    """Make each row one vector: `(n, height, width, channels)` becomes `(n, height * width * channels)`.

    It fixes the shape before it. For a model that takes other sizes too, use a global pool instead.

    Examples:
        >>> from minidl import Flatten
        >>> Flatten().output_shape((28, 28, 1))
        (784,)
    """

    def __init__(self) -> None:
        super().__init__(-1)


class Select(Rearranging):
    """NumPy's indexing along one axis: `Select(slice(2, 5))` is `x[..., 2:5]`, and `Select(0, axis=1)` is `x[:, 0]`.

    Of a tuple or a dict, `Select(key)` is that member. On padded steps, `Select(0, axis=1)` and `Select(-1, axis=1)`
    are the first and the last real step.

    Args:
        index: A key, a slice, a list of numbers, or one number, which drops the axis. With numbers on the last
            axis, the model then takes only as many columns as it was built for.
        axis: Counted as in `x`, so the first that can be chosen is 1.

    Examples:
        >>> from minidl import Select, Sequential
        >>> Sequential([Select([2, 0])]).predict([[5, 6, 7]]).tolist()
        [[7.0, 5.0]]
    """

    _takes_trees = True

    def __init__(self, index: int | str | slice | Iterable[int], *, axis: int = -1) -> None:
        self.axis = _integer("axis", axis)
        self.index: Any = index
        if isinstance(index, slice):
            parts = (index.start, index.stop, index.step)
            self.index = slice(*(None if part is None else _integer("Each part of a slice", part) for part in parts))
        elif isinstance(index, Iterable) and not isinstance(index, str):
            self.index = [_integer("Each index", each) for each in index]
        elif not isinstance(index, str):
            self.index = _integer("index", index)

    @property
    def stepwise(self) -> bool:  # type: ignore[override]
        picks_features = self.axis in (-1, 2) and not isinstance(self.index, int)
        return picks_features or self._picks_an_end or any(map(trees.is_tree, self.built_for))

    @property
    def return_sequences(self) -> bool:
        return not self._picks_an_end

    @property
    def _picks_an_end(self) -> bool:
        return self.axis in (1, -2) and self.index in (0, -1)

    def why_not_causal(self) -> str | None:
        return "it picks one step" if self._picks_an_end else super().why_not_causal()

    def forward(self, x: Any, ctx: Context) -> Any:
        ctx.members, ctx.is_end = x if trees.is_tree(x) else None, None
        if ctx.members:
            if (member := trees.first(x[self.index])) is not trees.first(x):
                ctx.real_steps = ctx.real_steps_of(member)
            return x[self.index]
        if ctx.real_steps is not None and self._picks_an_end:
            counts = np.cumsum(ctx.real_steps, axis=1)
            ctx.is_end = ctx.real_steps * (counts == (counts[:, -1:] if self.index else 1))
            return (x * ctx.is_end).sum(axis=1)
        ctx.shape, ctx.where = x.shape, (*[slice(None)] * (self.axis % x.ndim), self.index)
        return x[ctx.where]

    def backward(self, grad: Any, ctx: Context) -> Any:
        if not ctx.needs_input_grad:
            return grad
        if ctx.members:
            picked = self.index if type(ctx.members) is dict else self.index % len(ctx.members)
            grads = {
                key: grad if key == picked else trees.mapped(np.zeros_like, member)
                for key, member in trees.members_of(ctx.members)
            }
            return trees.like(ctx.members, grads)
        if ctx.is_end is not None:
            return grad[:, None] * ctx.is_end
        result = np.zeros_like(grad, shape=ctx.shape)
        if isinstance(self.index, list):
            np.add.at(result, ctx.where, grad)  # a list may name one place twice
        else:
            result[ctx.where] = grad
        return result

    def output_shape(self, input_shape: Shape) -> Shape:
        if trees.is_tree(input_shape) or isinstance(self.index, str):
            return self._member_shape(input_shape)
        if not 0 < abs(self.axis) <= len(input_shape):
            raise ValueError(
                f"{self!r} needs an axis of x other than that of its rows, 0, but each row has shape {input_shape}. "
                "Use axis=1 for a row's first axis, and axis=-1 for its last."
            )
        # Columns are picked by position, so in a wider table they might be other columns.
        picks_columns = self.axis in (-1, len(input_shape)) and not isinstance(self.index, slice)
        if (
            picks_columns
            and self.built_for
            and input_shape[-1] not in (trees.first(shape)[-1] for shape in self.built_for)
        ):
            raise ValueError(f"{self!r} was built for {self.built_for[0][-1]} columns but gets {input_shape[-1]}.")
        axis = self.axis - 1 if self.axis > 0 else self.axis + len(input_shape)
        size, picked = input_shape[axis], self.index
        places = range(size)[picked] if isinstance(picked, slice) else [picked] if isinstance(picked, int) else picked
        if not places or (isinstance(places, list) and not -size <= min(places) <= max(places) < size):
            raise ValueError(
                f"{self!r} picks nothing, or reaches past the end, in rows of shape {input_shape}. "
                f"That axis has the indices 0 to {size - 1}."
            )
        return (*input_shape[:axis], *[len(places)] * (not isinstance(picked, int)), *input_shape[axis + 1 :])

    def _member_shape(self, shapes: Any) -> Any:
        if not trees.is_tree(shapes):
            raise ValueError(
                f"{self!r} picks by name from a dict, but is given one array. Pick its columns by position."
            )
        keys = [*shapes] if type(shapes) is dict else [*range(-len(shapes), len(shapes))]
        if self.index not in keys or self.axis != -1:
            raise ValueError(f"{self!r} picks no member of {shapes}. Give it one of their keys, and no axis.")
        return shapes[self.index]


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an integer, but it is {value!r}. Select picks by position.")
    return int(value)
