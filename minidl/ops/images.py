"""Pooling, padding and shifting in NumPy, and how images lie in memory.

Images are indexed `(n, height, width, channels)`, but these functions store their results by *pixel*,
`(height, width, channels, n)`, and return a transposed view. Each pixel is then one long contiguous run,
which is what NumPy is fast at, and element-wise layers keep that order by themselves.
"""

# The rules of these primitives name each other, which mypy cannot follow.
# mypy: disable-error-code="has-type"

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ops.forms import derivatives, primitive
from minidl.ops.products import piece_count
from minidl.support import Pair, Shape

type Margins = tuple[Pair, Pair]  # (top, bottom), (left, right)
type Tile = tuple[slice, slice]  # some rows and columns of pixels
LONG_WINDOW = 64  # a longer side is summed in float64


def window_counts(image: Shape, size: Shape, stride: Pair) -> Pair:
    """How many windows fit down and across an image of `(height, width, ...)`."""
    return (image[0] - size[0]) // stride[0] + 1, (image[1] - size[1]) // stride[1] + 1


def by_pixel(images: np.ndarray) -> np.ndarray:
    """Images as `(height, width, channels, n)` in C order, which takes no copy if they are stored so."""
    return np.ascontiguousarray(images.transpose(1, 2, 3, 0))


def by_image(pixels: np.ndarray) -> np.ndarray:
    """Undo `by_pixel`, as a view."""
    return pixels.transpose(3, 0, 1, 2)


def is_by_pixel(x: np.ndarray) -> bool:
    """Whether these are images, or sequences, stored so."""
    return type(x) is np.ndarray and x.ndim > 2 and x.strides[0] == x.itemsize and len(x) > 1


def matching(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The same values, laid out to broadcast quickly against `x`: a whole pixel of them, if it is stored by pixel."""
    if not (is_by_pixel(x) and type(values) is np.ndarray and values.ndim == 1):
        return values
    return values.repeat(len(x)).reshape(-1, len(x)).T.reshape(len(x), *[1] * (x.ndim - 2), -1)


def runs(length: int, multiplications: int) -> list[slice]:
    """A line of pixels in even parts, for threads to share."""
    count = min(piece_count(multiplications), length)
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def tiles(shape: Shape, multiplications: int) -> list[Tile]:
    """Pixels of `(down, across, ...)` in bands of rows, or a single row in parts."""
    down, across = shape[:2]
    if down == 1:
        return [(slice(0, 1), columns) for columns in runs(across, multiplications)]
    return [(rows, slice(0, across)) for rows in runs(down, multiplications)]


def _taps(shape: Shape, size: Pair, stride: Pair) -> Iterator[Tile]:
    """For each place in a window, the index that picks that place out of every window."""
    down, across = window_counts(shape[1:], size, stride)
    for i, j in itertools.product(range(size[0]), range(size[1])):
        yield slice(i, i + down * stride[0], stride[0]), slice(j, j + across * stride[1], stride[1])


def _pool(combine: np.ufunc, x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """Down each column and then along each row, which takes fewer passes than window by window."""
    for axis, line, step in ((1, (size[0], 1), (stride[0], 1)), (2, (1, size[1]), (1, stride[1]))):
        if max(line) > LONG_WINDOW:
            windows = sliding_window_view(x, max(line), axis)[:, :: step[0], :: step[1]]
            x = combine.reduce(windows, axis=-1, dtype=np.float64).astype(x.dtype)
            continue
        first, *others = (x[:, rows, columns] for rows, columns in _taps(x.shape, line, step))
        x = combine(first, others.pop()) if others else first.copy("K")
        for other in others:
            combine(x, other, out=x)
    return x


@derivatives(lambda g, y, x, size, stride: max_pool_grad(g, x, y, size, stride))
@primitive
def max_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The maximum of each window."""
    return _pool(np.maximum, x, size, stride)


def _at_maxima(values: np.ndarray, x: np.ndarray, y: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """Of each window of `values`, the one at the first place where `x` holds its maximum."""
    result = np.zeros_like(values, shape=y.shape)
    for rows, columns in reversed([*_taps(x.shape, size, stride)]):
        result = np.where(x[:, rows, columns] == y, values[:, rows, columns], result)
    return result


@derivatives(lambda g, _, grad, x, y, size, stride: _at_maxima(g, x, y, size, stride), None, None)
@primitive
def max_pool_grad(grad: np.ndarray, x: np.ndarray, y: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient goes to the first place that held its maximum."""
    pixels, maxima, grad = by_pixel(x), by_pixel(y), by_pixel(grad)
    result, unclaimed = np.zeros(pixels.shape, grad.dtype), np.ones(maxima.shape, bool)
    for tap in _taps(x.shape, size, stride):
        wins = (pixels[tap] == maxima) & unclaimed
        unclaimed ^= wins
        if size == stride:  # the windows do not overlap, so there is nothing to add to
            np.multiply(grad, wins, out=result[tap])
        else:
            result[tap] += grad * wins
    return by_image(result)


@derivatives(lambda g, y, x, size, stride: avg_pool_grad(g, x.shape, size, stride))
@primitive
def avg_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The mean of each window."""
    return _pool(np.add, x, size, stride) / (size[0] * size[1])


@derivatives(lambda g, y, grad, shape, size, stride: avg_pool(g, size, stride))
@primitive
def avg_pool_grad(grad: np.ndarray, shape: Shape, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient is shared equally among its places."""
    share = by_pixel(grad) / (size[0] * size[1])
    for width, line, step in ((grad.shape[2], (size[0], 1), (stride[0], 1)), (shape[2], (1, size[1]), (1, stride[1]))):
        result = np.zeros((shape[1], width, shape[3], shape[0]), grad.dtype)
        for tap in _taps((0, shape[1], width), line, step):
            result[tap] += share
        share = result
    return by_image(share)


@derivatives(lambda g, y, x, margins, _: g[:, margins[0][0] :, margins[1][0] :][:, : x.shape[1], : x.shape[2]])
@primitive
def pad(x: np.ndarray, margins: Margins, value: float) -> np.ndarray:
    """Surround each image with `value`."""
    (top, bottom), (left, right) = margins
    n, height, width, channels = x.shape
    result = by_image(np.empty((top + height + bottom, left + width + right, channels, n), x.dtype))
    result[:, :top] = result[:, top + height :] = result[:, :, :left] = result[:, :, left + width :] = value
    result[:, top : top + height, left : left + width] = x
    return result


@derivatives(lambda g, y, x, offsets: shift(g, -offsets), None)
@primitive
def shift(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move each image by its row of `offsets`, whole pixels (down, right), and fill in with zeros."""
    reach = np.abs(offsets).max(axis=0, initial=0).astype(int)
    padded = np.pad(x, [(0, 0), (reach[0],) * 2, (reach[1],) * 2, (0, 0)])
    top, left = (reach - offsets.astype(int)).T
    crops = sliding_window_view(padded, x.shape[1:], axis=(1, 2, 3))
    return crops[np.arange(len(x)), top, left, 0]
