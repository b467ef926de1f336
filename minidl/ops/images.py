"""Convolution, pooling, padding and shifting in NumPy.

Images are indexed `(n, height, width, channels)`, but these functions store their results as *planes*,
`(channels, height, width, n)`, and return a transposed view. Any slice of a plane is then made of long
contiguous runs, which is what NumPy is fast at, and element-wise layers keep that order by themselves.
"""

from collections.abc import Iterator
from types import EllipsisType

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ops.backend import primitive
from minidl.settings import Pair, Shape

Margins = tuple[Pair, Pair]  # (top, bottom), (left, right)


def window_counts(image: Shape, size: Shape, stride: Pair) -> Pair:
    """How many windows fit down and across an image of `(height, width, ...)`."""
    return (image[0] - size[0]) // stride[0] + 1, (image[1] - size[1]) // stride[1] + 1


def _planes(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images.swapaxes(0, 3))


def _images(planes: np.ndarray) -> np.ndarray:
    return planes.swapaxes(0, 3)


def _taps(shape: Shape, size: Shape, stride: Pair) -> Iterator[tuple[EllipsisType, slice, slice, slice]]:
    """For each place in a window, the index that picks that place out of every window."""
    down, across = window_counts(shape[1:], size, stride)
    for i, j in np.ndindex(size):
        rows = slice(i, i + down * stride[0], stride[0])
        columns = slice(j, j + across * stride[1], stride[1])
        yield ..., rows, columns, slice(None)


@primitive
def conv2d(
    x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, stride: Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The convolution, and what `conv2d_weight_grads` needs of `x`.

    With every window copied out as a column, a convolution is one matrix product.
    """
    filters = kernel.shape[3]
    windows = sliding_window_view(_planes(x), kernel.shape[:2], axis=(1, 2))[:, :: stride[0], :: stride[1]]
    windows = windows.transpose(4, 5, 0, 1, 2, 3)  # (kh, kw, channels, down, across, n)
    columns = np.empty((kernel.size // filters + 1, windows[0, 0, 0].size), x.dtype)
    columns[:-1].reshape(windows.shape)[...] = windows
    columns[-1] = 1  # the bias is a weight on an input that is always 1
    y = np.vstack([kernel.reshape(-1, filters), bias]).T @ columns
    return _images(y.reshape(filters, *windows.shape[3:])), columns


@primitive
def conv2d_weight_grads(
    grad: np.ndarray, saved: np.ndarray, kernel_shape: Shape, stride: Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the kernel and of the bias."""
    both = saved @ _planes(grad).reshape(kernel_shape[3], -1).T
    return both[:-1].reshape(kernel_shape), both[-1]


@primitive
def conv2d_input_grad(grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair) -> np.ndarray:
    """The gradient of the input, which had this `shape`: each window's share, added back where it lay."""
    planes = _planes(grad)
    flat = planes.reshape(len(planes), -1)
    result = np.zeros((shape[3], *shape[1:3], shape[0]), grad.dtype)
    shares = (kernel.reshape(-1, len(planes)) @ flat).reshape(-1, shape[3], *planes.shape[1:])
    for tap, share in zip(_taps(shape, kernel.shape[:2], stride), shares, strict=True):
        result[tap] += share
    return _images(result)


def _pool(combine: np.ufunc, x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    planes = _planes(x)
    first, *others = (planes[tap] for tap in _taps(x.shape, size, stride))
    y = first.copy()
    for other in others:
        combine(y, other, out=y)
    return _images(y)


@primitive
def max_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The maximum of each window."""
    return _pool(np.maximum, x, size, stride)


@primitive
def max_pool_grad(grad: np.ndarray, x: np.ndarray, y: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient goes to the first place that held its maximum."""
    planes, maxima, grad = _planes(x), _planes(y), _planes(grad)
    result, unclaimed = np.zeros(planes.shape, grad.dtype), np.ones(maxima.shape, bool)
    for tap in _taps(x.shape, size, stride):
        wins = (planes[tap] == maxima) & unclaimed
        unclaimed ^= wins
        result[tap] += grad * wins
    return _images(result)


@primitive
def avg_pool(x: np.ndarray, size: Pair, stride: Pair) -> np.ndarray:
    """The mean of each window."""
    return _pool(np.add, x, size, stride) / (size[0] * size[1])


@primitive
def avg_pool_grad(grad: np.ndarray, shape: Shape, size: Pair, stride: Pair) -> np.ndarray:
    """Each window's gradient is shared equally among its places."""
    share = _planes(grad) / (size[0] * size[1])
    result = np.zeros((shape[3], *shape[1:3], shape[0]), grad.dtype)
    for tap in _taps(shape, size, stride):
        result[tap] += share
    return _images(result)


@primitive
def pad(x: np.ndarray, margins: Margins, value: float) -> np.ndarray:
    """Surround each image with `value`."""
    (top, bottom), (left, right) = margins
    n, height, width, channels = x.shape
    result = _images(np.full((channels, top + height + bottom, left + width + right, n), value, x.dtype))
    result[:, top : top + height, left : left + width] = x
    return result


@primitive
def shift(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Move each image by its row of `offsets`, whole pixels (down, right), and fill in with zeros."""
    reach = int(np.abs(offsets).max(initial=0))
    padded = np.pad(x, [(0, 0), (reach, reach), (reach, reach), (0, 0)])
    top, left = reach - offsets.astype(int).T
    crops = sliding_window_view(padded, x.shape[1:], axis=(1, 2, 3))
    return crops[np.arange(len(x)), top, left, 0]
