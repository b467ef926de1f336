"""Convolution, pooling, padding and shifting in NumPy.

Images are indexed `(n, height, width, channels)`, but these functions store their results by *pixel*,
`(height, width, channels, n)`, and return a transposed view. Each pixel is then one long contiguous run,
which is what NumPy is fast at, and element-wise layers keep that order by themselves.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ops.forms import primitive
from minidl.ops.sums import feature_sums
from minidl.support import Pair, Shape

Margins = tuple[Pair, Pair]  # (top, bottom), (left, right)
LONG_WINDOW = 64  # a longer side is summed in float64


def window_counts(image: Shape, size: Shape, stride: Pair) -> Pair:
    """How many windows fit down and across an image of `(height, width, ...)`."""
    return (image[0] - size[0]) // stride[0] + 1, (image[1] - size[1]) // stride[1] + 1


def _by_pixel(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.transpose(1, 2, 3, 0))


def _by_image(pixels: np.ndarray) -> np.ndarray:
    return pixels.transpose(3, 0, 1, 2)


def _neighbours(pixels: np.ndarray, count: int, step: int) -> np.ndarray:
    """A view of each `count` pixels in a row as one matrix of shape (count * channels, n)."""
    height, width, channels, n = pixels.shape
    shape = height, (width - count) // step + 1, count * channels, n
    row, column = width * channels * n, step * channels * n
    return np.ndarray(shape, pixels.dtype, pixels, 0, [pixels.itemsize * size for size in (row, column, n, 1)])


@primitive
def conv2d(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, stride: Pair) -> tuple[np.ndarray, np.ndarray]:
    """The convolution, and what `conv2d_weight_grads` needs of `x`.

    Once each pixel has those below it stacked onto its channels, every window is a matrix that already lies
    in memory, and an output pixel is one matrix product.
    """
    height, width, _, filters = kernel.shape
    below = sliding_window_view(_by_pixel(x), height, axis=0)[:: stride[0]].transpose(0, 1, 4, 2, 3)
    stacked = np.ascontiguousarray(below).reshape(*below.shape[:2], -1, len(x))
    windows = _neighbours(stacked, width, stride[1])
    y = kernel.transpose(3, 1, 0, 2).reshape(filters, -1) @ windows
    y += bias.repeat(len(x)).reshape(filters, -1)
    return _by_image(y), windows


@primitive
def conv2d_weight_grads(
    saved: np.ndarray, grad: np.ndarray, kernel_shape: Shape, stride: Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the kernel and of the bias."""
    height, width, channels, filters = kernel_shape
    grad = _by_pixel(grad)
    total = _sum_pixels(saved @ grad.swapaxes(2, 3))
    return total.reshape(width, height, channels, filters).swapaxes(0, 1), _sum_pixels(grad).sum(axis=1)


def _sum_pixels(pixels: np.ndarray) -> np.ndarray:
    return feature_sums(pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)).reshape(pixels.shape[2:])


@primitive
def conv2d_input_grad(grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair) -> np.ndarray:
    """The gradient of the input, which had this `shape`: `conv2d`'s steps undone, last first."""
    (height, width, channels, filters), (n, down, across, _) = kernel.shape, grad.shape
    # Along a row, the gradient of a convolution is a convolution with the mirrored kernel.
    spread = np.zeros((down, shape[2] + width - 1, filters, n), grad.dtype)
    spread[:, width - 1 :: stride[1]][:, :across] = grad.transpose(1, 2, 3, 0)
    mirrored = kernel[:, ::-1].swapaxes(1, 2).reshape(height * channels, -1)
    stacked = (mirrored @ _neighbours(spread, width, 1)).reshape(down, shape[2], height, channels, n)
    result = np.zeros((*shape[1:], n), grad.dtype)
    for row in range(height):
        result[row :: stride[0]][:down] += stacked[:, :, row]
    return _by_image(result)


def _taps(shape: Shape, size: Pair, stride: Pair) -> Iterator[tuple[slice, slice]]:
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


@primitive
def max_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The maximum of each window."""
    return _pool(np.maximum, x, size, stride)


@primitive
def max_pool_grad(grad: np.ndarray, x: np.ndarray, y: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient goes to the first place that held its maximum."""
    pixels, maxima, grad = _by_pixel(x), _by_pixel(y), _by_pixel(grad)
    result, unclaimed = np.zeros(pixels.shape, grad.dtype), np.ones(maxima.shape, bool)
    for tap in _taps(x.shape, size, stride):
        wins = (pixels[tap] == maxima) & unclaimed
        unclaimed ^= wins
        if size == stride:  # the windows do not overlap, so there is nothing to add to
            np.multiply(grad, wins, out=result[tap])
        else:
            result[tap] += grad * wins
    return _by_image(result)


@primitive
def avg_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The mean of each window."""
    return _pool(np.add, x, size, stride) / (size[0] * size[1])


@primitive
def avg_pool_grad(grad: np.ndarray, shape: Shape, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient is shared equally among its places."""
    share = _by_pixel(grad) / (size[0] * size[1])
    for width, line, step in ((grad.shape[2], (size[0], 1), (stride[0], 1)), (shape[2], (1, size[1]), (1, stride[1]))):
        result = np.zeros((shape[1], width, shape[3], shape[0]), grad.dtype)
        for tap in _taps((0, shape[1], width), line, step):
            result[tap] += share
        share = result
    return _by_image(share)


@primitive
def pad(x: np.ndarray, margins: Margins, value: float) -> np.ndarray:
    """Surround each image with `value`."""
    (top, bottom), (left, right) = margins
    n, height, width, channels = x.shape
    result = _by_image(np.full((top + height + bottom, left + width + right, channels, n), value, x.dtype))
    result[:, top : top + height, left : left + width] = x
    return result


@primitive
def shift(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move each image by its row of `offsets`, whole pixels (down, right), and fill in with zeros."""
    reach = np.abs(offsets).max(axis=0, initial=0).astype(int)
    padded = np.pad(x, [(0, 0), (reach[0],) * 2, (reach[1],) * 2, (0, 0)])
    top, left = (reach - offsets.astype(int)).T
    crops = sliding_window_view(padded, x.shape[1:], axis=(1, 2, 3))
    return crops[np.arange(len(x)), top, left, 0]
