"""Convolution in which each filter reads one channel. On images stored by pixel, a tap multiplies whole pixels."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ops.images import Tile, by_image, by_pixel, tiles
from minidl.ops.taps import spans
from minidl.support import Pair, Shape
from minidl.support.threads import for_each, has_idle_threads, share_out

SLOWER = 16  # a multiplication takes this many times as long here as in a matrix product


def is_depthwise(kernel_shape: Shape, channels: int) -> bool:
    """Whether there are several groups, of one channel each."""
    return kernel_shape[2] == 1 < channels


def for_each_filter(x: Any, filters: int) -> Any:
    """The images with a channel for each filter: the one that it reads."""
    return x if filters == x.shape[3] else np.repeat(x, filters // x.shape[3], axis=3)


def _windows(x: np.ndarray, kernel_shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """A view of them as `(down, across, filters * n, height, width)`."""
    pixels = by_pixel(for_each_filter(x, kernel_shape[3])).reshape(*x.shape[1:3], -1)
    every = sliding_window_view(pixels, spans(kernel_shape, dilation), axis=(0, 1))
    return every[:: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def convolve(x: np.ndarray, kernel: np.ndarray, stride: Pair, dilation: Pair) -> tuple[np.ndarray, np.ndarray]:
    """As `conv2d`, with no bias."""
    x, weights = by_image(by_pixel(x)), kernel[:, :, 0].repeat(len(x), axis=2)
    windows = _windows(x, kernel.shape, stride, dilation)
    y = np.empty(windows.shape[:3], np.result_type(x, kernel))

    def add_up(tile: Tile) -> None:
        np.einsum("ijcuv,uvc->ijc", windows[tile], weights, out=y[tile])

    share_out(add_up, tiles(y.shape, SLOWER * windows.size))
    return by_image(y.reshape(*y.shape[:2], -1, len(x))), x


def kernel_grad(x: np.ndarray, grad: np.ndarray, kernel_shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """The gradient of the kernel."""
    windows = _windows(x, kernel_shape, stride, dilation)
    grad = by_pixel(grad).reshape(windows.shape[:3])

    def add_up(tile: Tile) -> np.ndarray:
        return np.einsum("ijcuv,ijc->uvc", windows[tile], grad[tile])

    sums = for_each(add_up, tiles(grad.shape, SLOWER * windows.size), has_idle_threads())
    return np.sum(sums, axis=0).reshape(*kernel_shape, len(x)).sum(axis=4)
