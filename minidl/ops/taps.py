"""Convolution with groups or dilation, as a sum over the kernel's *taps*: its places, each of which is a small matrix.

It is ordinary NumPy, so it is recorded and differentiated as it stands. The calls are as many as the taps, however
many groups there are, and no product is taken with the zeros between groups or between taps.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.ops.products import matmul
from minidl.ops.sums import feature_sums, sum_across
from minidl.support import Pair, Shape


def _taps(shape: Shape, kernel_shape: Shape, stride: Pair, dilation: Pair) -> Iterator[tuple[slice, ...]]:
    """For each tap in turn, the index that picks its pixel out of every window."""
    lines = [
        [slice(i * gap, length - (size - 1 - i) * gap, step) for i in range(size)]
        for length, size, step, gap in zip(shape[1:3], kernel_shape[:2], stride, dilation, strict=True)
    ]
    return itertools.product([slice(None)], *lines)


def _channels_last(x: np.ndarray) -> np.ndarray:
    """In memory too: other layers leave arrays by pixel, and each tap would have to transpose them."""
    return np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """The last axis cut into groups, as `(groups, all the other axes, part)`."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _mixed(x: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each group of a pixel's channels times its own one of the `(groups, inputs, outputs)` matrices."""
    if matrices.shape[1:] == (1, 1):
        return x * matrices.reshape(-1)
    if len(matrices) == 1:
        return matmul(x.reshape(-1, x.shape[3]), matrices[0]).reshape(*x.shape[:3], -1)
    return (_by_group(x, len(matrices)) @ matrices).swapaxes(0, 1).reshape(*x.shape[:3], -1)


def _matrices(kernel: np.ndarray, channels: int) -> Any:
    """The kernel as `(taps, groups, inputs, outputs)`."""
    height, width, inputs, _ = kernel.shape
    return kernel.reshape(height * width, inputs, channels // inputs, -1).swapaxes(1, 2)


def convolve(x: np.ndarray, kernel: np.ndarray, stride: Pair, dilation: Pair) -> tuple[np.ndarray, np.ndarray]:
    """As `conv2d`, with no bias, for a kernel of `(height, width, channels / groups, filters)`."""
    if kernel.shape[2] == 1 and (copies := kernel.shape[3] // x.shape[3]) > 1:  # a channel for each filter
        x = np.broadcast_to(x[..., None], (*x.shape, copies)).reshape(*x.shape[:3], -1)
    x = _channels_last(x)
    pairs = zip(_taps(x.shape, kernel.shape, stride, dilation), _matrices(kernel, x.shape[3]), strict=True)
    return functools.reduce(operator.add, (_mixed(x[tap], matrices) for tap, matrices in pairs)), x


def kernel_grad(x: np.ndarray, grad: np.ndarray, kernel_shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """The gradient of the kernel, given the `x` that `convolve` returned."""
    grad, groups = _channels_last(grad), x.shape[3] // kernel_shape[2]

    def of_tap(pixels: np.ndarray) -> np.ndarray:
        if groups == x.shape[3] == grad.shape[3]:
            return feature_sums(pixels * grad)
        return (_by_group(pixels, groups).mT @ _by_group(grad, groups)).swapaxes(0, 1)

    return np.stack([of_tap(x[tap]) for tap in _taps(x.shape, kernel_shape, stride, dilation)]).reshape(kernel_shape)


def input_grad(grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """The gradient of the input, which had this `shape`."""
    if kernel.shape[2] == 1 and kernel.shape[3] > shape[3]:
        of_copies = input_grad(grad, kernel, (*shape[:3], kernel.shape[3]), stride, dilation)
        return sum_across(of_copies.reshape(*shape, -1))[..., 0]
    grad = _channels_last(grad)
    result = np.zeros_like(grad, shape=shape)
    for tap, matrices in zip(_taps(shape, kernel.shape, stride, dilation), _matrices(kernel, shape[3]), strict=True):
        pixels = result[tap]
        pixels += _mixed(grad, matrices.mT)
    return result
