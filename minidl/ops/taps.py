"""Convolution with groups or dilation, as a sum over the kernel's *taps*: its places, each of which is a small matrix.

The calls are as many as the taps, however many groups there are, and no product is taken with the zeros between groups
or between taps. The channels come last in memory too, or each tap would have to transpose them.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.ops.products import matmul
from minidl.support import Pair, Shape


def spans(kernel_shape: Shape, dilation: Pair) -> Pair:
    """How many rows and columns a window reaches over."""
    return (kernel_shape[0] - 1) * dilation[0] + 1, (kernel_shape[1] - 1) * dilation[1] + 1


def under_each(x: Any, kernel_shape: Shape, stride: Pair, dilation: Pair) -> Iterator[Any]:
    """For each tap in turn, a view of its pixel in every window."""
    lines = [
        [slice(i * gap, length - (size - 1 - i) * gap, step) for i in range(size)]
        for length, size, step, gap in zip(x.shape[1:3], kernel_shape[:2], stride, dilation, strict=True)
    ]
    return (x[:, rows, columns] for rows, columns in itertools.product(*lines))


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """The last axis cut into groups, as `(groups, all the other axes, part)`."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _mixed(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each group of a pixel's channels times its own one of the `(groups, inputs, outputs)` matrices."""
    if len(matrices) == 1:
        return matmul(x.reshape(-1, x.shape[3]), matrices[0]).reshape(*x.shape[:3], -1)
    return (_by_group(x, len(matrices)) @ matrices).swapaxes(0, 1).reshape(*x.shape[:3], -1)


def _matrices(kernel: np.ndarray, channels: int) -> Any:
    """The kernel as `(taps, groups, inputs, outputs)`."""
    height, width, inputs, _ = kernel.shape
    return kernel.reshape(height * width, inputs, channels // inputs, -1).swapaxes(1, 2)


def convolve(x: np.ndarray, kernel: np.ndarray, stride: Pair, dilation: Pair) -> tuple[np.ndarray, np.ndarray]:
    """As `conv2d`, with no bias."""
    x = np.ascontiguousarray(x)
    terms = map(_mixed, under_each(x, kernel.shape, stride, dilation), _matrices(kernel, x.shape[3]), strict=True)
    return functools.reduce(operator.iadd, terms), x


def kernel_grad(x: np.ndarray, grad: np.ndarray, kernel_shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """The gradient of the kernel."""
    groups = x.shape[3] // kernel_shape[2]
    grad, under = _by_group(np.ascontiguousarray(grad), groups), under_each(x, kernel_shape, stride, dilation)
    return np.stack([_by_group(pixels, groups).mT @ grad for pixels in under]).swapaxes(1, 2).reshape(kernel_shape)


def input_grad(grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """The gradient of the input, which had this `shape`."""
    grad, result = np.ascontiguousarray(grad), np.zeros(shape, grad.dtype)
    under = under_each(result, kernel.shape, stride, dilation)
    for pixels, matrices in zip(under, _matrices(kernel, shape[3]), strict=True):
        pixels += _mixed(grad, matrices.mT)
    return result
