"""What convolution and pooling share: a window that slides over padded images."""

import numpy as np

from minidl import ops
from minidl.layers.base import Layer
from minidl.ops.images import Margins, window_counts
from minidl.support.arguments import Pair, Shape, pair


def check_images(layer: Layer, input_shape: Shape) -> None:
    """Refuse rows that are not `(height, width, channels)`."""
    if len(input_shape) != 3:
        raise ValueError(
            f"{type(layer).__name__} takes images of shape (n, height, width, channels), "
            "but each row has shape "
            f"{input_shape}. Pass x[..., None] to add a channel axis or x[None] for one image, "
            "or use Reshape."
        )


class Windowed(Layer):
    """The geometry of a sliding window."""

    rowwise = traceable = True

    def __init__(self, size: Pair, stride: int | Pair, padding: str) -> None:
        if padding not in ("valid", "same"):
            raise ValueError(f'padding must be "valid" or "same", but it is {padding!r}.')
        self.size, self.stride, self.padding = size, pair("stride", stride), padding

    def margins(self, input_shape: Shape) -> Margins:
        """The padding, `((top, bottom), (left, right))`. An odd pixel goes below or to the right."""

        def along(axis: int) -> Pair:
            last_start = (input_shape[axis] - 1) // self.stride[axis] * self.stride[axis]
            total = max(last_start + self.size[axis] - input_shape[axis], 0) if self.padding == "same" else 0
            return total // 2, total - total // 2

        return along(0), along(1)

    def padded(self, x: np.ndarray, value: float = 0.0) -> np.ndarray:
        """`x` with its margins."""
        return x if self.padding == "valid" else ops.pad(x, self.margins(x.shape[1:]), value)

    def cropped(self, grad: np.ndarray, shape: Shape) -> np.ndarray:
        """The gradient of `padded`: the middle, for images that had this `shape`."""
        (top, _), (left, _) = self.margins(shape[1:])
        return grad[:, top : top + shape[1], left : left + shape[2]]

    def output_shape(self, input_shape: Shape) -> Shape:
        check_images(self, input_shape)
        rows, columns = self.margins(input_shape)
        counts = window_counts((input_shape[0] + sum(rows), input_shape[1] + sum(columns)), self.size, self.stride)
        padded = (input_shape[0] + sum(rows)) * (input_shape[1] + sum(columns))
        if min(counts) < 1 or padded > max(10_000, 16 * input_shape[0] * input_shape[1]):
            raise ValueError(
                f"The window of {self!r} does not fit images of (height, width, channels) = {input_shape}. "
                'Use padding="same" or a smaller window, and check that the channels come last.'
            )
        return (*counts, input_shape[2])
