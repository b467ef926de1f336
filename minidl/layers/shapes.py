"""Layers that rearrange the values of a row and change none of them."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.support import Shape, whole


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

    At the start of each branch of a [`Parallel`][minidl.Parallel], it gives a model several inputs.

    Args:
        index: A slice or a list of numbers, or one number, which drops the axis. With numbers on the last axis,
            the model then takes only as many columns as it was built for.
        axis: Counted as in `x`, so the first that can be chosen is 1.

    Examples:
        >>> from minidl import Select, Sequential
        >>> Sequential([Select([2, 0])]).predict([[5, 6, 7]]).tolist()
        [[7.0, 5.0]]
    """

    def __init__(self, index: int | slice | Iterable[int], *, axis: int = -1) -> None:
        self.axis = _integer("axis", axis)
        self.index: int | slice | list[int]
        if isinstance(index, slice):
            parts = (index.start, index.stop, index.step)
            self.index = slice(*(None if part is None else _integer("Each part of a slice", part) for part in parts))
        elif isinstance(index, Iterable) and not isinstance(index, str):
            self.index = [_integer("Each index", each) for each in index]
        else:
            self.index = _integer("index", index)

    @property
    def stepwise(self) -> bool:  # type: ignore[override]
        return self.axis in (-1, 2) and not isinstance(self.index, int)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.shape, ctx.where = x.shape, (*[slice(None)] * (self.axis % x.ndim), self.index)
        return x[ctx.where]

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        if not ctx.needs_input_grad:
            return grad
        result = np.zeros_like(grad, shape=ctx.shape)
        if isinstance(self.index, list):
            np.add.at(result, ctx.where, grad)  # a list may name one place twice
        else:
            result[ctx.where] = grad
        return result

    def output_shape(self, input_shape: Shape) -> Shape:
        if not 0 < abs(self.axis) <= len(input_shape):
            raise ValueError(
                f"{self!r} needs an axis of x other than that of its rows, 0, but each row has shape {input_shape}. "
                "Use axis=1 for a row's first axis, and axis=-1 for its last."
            )
        # Columns are picked by position, so in a wider table they might be other columns.
        picks_columns = self.axis in (-1, len(input_shape)) and not isinstance(self.index, slice)
        if picks_columns and self.built_for and input_shape[-1] not in (shape[-1] for shape in self.built_for):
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


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an integer, but it is {value!r}. Select picks by position.")
    return int(value)
