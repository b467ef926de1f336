"""What convolution and pooling share: a window that slides over images or sequences with margins around them."""

import math
from typing import Any

import numpy as np

from minidl import ops
from minidl.layers.base import Layer
from minidl.layers.context import Context
from minidl.layers.steps import AlongSteps
from minidl.ops.images import Margins
from minidl.support import Pair, Shape, pair, whole


def margins(length: Any, size: int, stride: int, padding: str | int) -> tuple[Any, Any]:
    """How many values go before and after `length` of them, which may be an array of lengths."""
    if padding == "same":
        total = (length - 1) // stride * stride + size - length
        total = total * (total > 0)
        return total // 2, total - total // 2  # an odd one goes after, as in Keras
    return {"valid": (0, 0), "causal": (size - 1, 0)}[padding] if isinstance(padding, str) else (padding, padding)


def span(size: int, dilation: int) -> int:
    """How many values a window reaches over, if it reads `size` of them that are `dilation` apart."""
    return (size - 1) * dilation + 1


def window_count(length: Any, size: int, stride: int, padding: str | int) -> Any:
    """How many windows fit. It is below 1 if none does."""
    return (length + sum(margins(length, size, stride, padding)) - size) // stride + 1


def check_images(layer: Layer, input_shape: Shape) -> None:
    """Refuse rows that are not `(height, width, channels)`."""
    if len(input_shape) != 3:
        raise ValueError(
            f"{type(layer).__name__} takes images of shape (n, height, width, channels), but each row has shape "
            f"{input_shape}. Pass x[..., None] to add a channel axis or x[None] for one image, or use Reshape."
        )


def _checked_padding(padding: Any, names: tuple[str, ...], axes: int) -> Any:
    if not isinstance(padding, str):
        is_pair = axes == 2 and isinstance(padding, tuple | list)
        return pair("padding", padding, least=0) if is_pair else whole("padding", padding, least=0)
    if padding not in names:
        listed = ", ".join(f'"{name}"' for name in names)
        raise ValueError(f"padding must be {listed} or a whole number, but it is {padding!r}.")
    return padding


def _counts(lengths: Shape, windows: list[tuple[int, int, Any]]) -> Shape | None:
    """The number of windows along each axis. None if none fits, or if there is next to nothing but margin."""
    axes = [(length, *window) for length, window in zip(lengths, windows, strict=True)]
    counts, padded = [window_count(*axis) for axis in axes], [axis[0] + sum(margins(*axis)) for axis in axes]
    return tuple(counts) if min(counts) > 0 and math.prod(padded) <= max(10_000, 16 * math.prod(lengths)) else None


class Sliding(Layer):
    """A layer whose primitives, in NumPy, store each pixel of all the rows together."""

    rowwise = traceable = True

    def fewest_rows(self, row_values: int, is_compiled: bool) -> float:
        return 0 if is_compiled else min(64, 4e6 / row_values)


class Windowed(Sliding):
    """The geometry of a window that slides over images."""

    dilation: Pair = (1, 1)

    def __init__(self, size: Pair, stride: int | Pair, padding: str | int | Pair) -> None:
        self.size, self.stride = size, pair("stride", stride)
        self.padding = _checked_padding(padding, ("valid", "same"), axes=2)

    def windows(self) -> list[tuple[int, int, Any]]:
        """The span, stride and padding down the images, and those across them."""
        paddings = self.padding if isinstance(self.padding, tuple) else (self.padding,) * 2
        return list(zip(map(span, self.size, self.dilation, strict=True), self.stride, paddings, strict=True))

    def margins(self, input_shape: Shape) -> Margins:
        """The padding, `((top, bottom), (left, right))`."""
        down, across = self.windows()
        return margins(input_shape[0], *down), margins(input_shape[1], *across)

    def padded(self, x: np.ndarray, value: float = 0.0) -> np.ndarray:
        """`x` with its margins."""
        return x if self.padding == "valid" else ops.pad(x, self.margins(x.shape[1:]), value)

    def cropped(self, grad: np.ndarray, shape: Shape) -> np.ndarray:
        """The gradient of `padded`: the middle, for images that had this `shape`."""
        (top, _), (left, _) = self.margins(shape[1:])
        return grad[:, top : top + shape[1], left : left + shape[2]]

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        if not (counts := _counts(input_shape[:2], self.windows())):
            raise ValueError(
                f"The window of {self!r} does not fit images of (height, width, channels) = {input_shape}. "
                'Use padding="same" or a smaller window, and check that the channels come last.'
            )
        return (*counts, input_shape[2])


class Windowed1D(Sliding, AlongSteps):
    """The geometry of a window that slides along sequences, which the primitives see as images one pixel high."""

    def __init__(self, stride: int, padding: str | int) -> None:
        self.stride = whole("stride", stride)
        self.padding = _checked_padding(padding, ("valid", "same", "causal"), axes=1)

    def window(self) -> tuple[int, int, str | int]:
        """The span, stride and padding."""
        raise NotImplementedError

    def as_images(self, x: np.ndarray, ctx: Context, value: float = 0.0) -> np.ndarray:
        """`x` with its margins, and with `value` there and at padded steps. Sets `ctx.real_steps` for the output."""
        ctx.steps, ctx.is_real, ctx.moves = x.shape[1], ctx.real_steps, None
        sides = (0, 0), margins(ctx.steps, *self.window())
        if ctx.room and sides[1][0]:
            return self._after_last_piece(x, ctx, sides[1][0], value)[:, None]
        if ctx.is_real is None:
            return ops.pad(x[:, None], sides, value) if any(sides[1]) else x[:, None]
        images, is_real = ops.pad(x[:, None], sides, 0.0), ops.pad(ctx.is_real[:, None], sides, 0.0)
        start = (np.cumsum(ctx.is_real, axis=1) == 0).astype(x.dtype).sum(axis=1)
        first, count, move = self.placement(start, ctx.is_real.sum(axis=1), sides[1][0])
        places = np.arange(window_count(ctx.steps, *self.window()))
        ctx.real_steps = ((places >= first) & (places < first + count)).astype(x.dtype)[:, :, None]
        if self.stride > 1:
            ctx.moves = np.concatenate([0 * move, move], axis=1)
            images, is_real = ops.shift(images, ctx.moves), ops.shift(is_real, ctx.moves)
        return np.where(is_real, images, value)

    def _after_last_piece(self, x: np.ndarray, ctx: Context, margin: int, value: float) -> np.ndarray:
        """In `advance`, the margin holds the steps that came before this piece."""
        earlier = ctx.state["steps"] if ctx.state else np.full_like(x, value, shape=(len(x), margin, x.shape[2]))
        joined = np.concatenate([earlier, x if ctx.is_real is None else np.where(ctx.is_real, x, value)], axis=1)
        ctx.state["steps"] = joined[:, -margin:].copy()
        return joined

    def why_not_causal(self) -> str | None:
        size, stride, padding = self.window()
        if stride > 1:
            return "it does not give an output for each step, unless stride=1"
        if margins(1, size, stride, padding) != (size - 1, 0):
            return 'its windows do not end at their own steps, unless padding="causal"'
        return super().why_not_causal()

    def placement(self, start: Any, length: Any, margin: Any) -> tuple[Any, Any, Any]:
        """For `length` real steps from `start` on, behind a `margin`: their first window, and how many they have.

        Third comes how far they must move for those windows to fall on them as they would with no padding.
        """
        first, count = start // self.stride, window_count(length, *self.window()) * (length > 0)
        return first, count, first * self.stride + margins(length, *self.window())[0] - (margin + start)

    def as_sequences(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        """The gradient of `as_images`."""
        before, _ = margins(ctx.steps, *self.window())
        grad = (grad if ctx.moves is None else ops.shift(grad, -ctx.moves))[:, 0, before : before + ctx.steps]
        return grad if ctx.is_real is None else grad * ctx.is_real

    def output_shape(self, input_shape: Shape) -> Shape:
        steps, features = self.steps_and_features(input_shape)
        if not (counts := _counts((steps,), [self.window()])):
            raise ValueError(
                f"The window of {self!r} does not fit sequences of (steps, features) = {input_shape}. "
                'Use padding="same" or a smaller window, and check that the features come last.'
            )
        return (*counts, features)
