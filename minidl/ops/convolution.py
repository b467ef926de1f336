"""Convolution in NumPy, on images stored by pixel: each pixel of a result is one matrix product.

The work is cut into tiles, which minidl's threads share. They depend on the shapes alone, so the bits do not depend
on the number of threads.
"""

# The rules of these primitives name each other, which mypy cannot follow.
# mypy: disable-error-code="has-type"

import itertools
from types import ModuleType

import numpy as np

from minidl.ops import depthwise, taps
from minidl.ops.forms import derivatives, primitive
from minidl.ops.images import Tile, by_image, by_pixel, matching, pad, runs, tiles, window_counts
from minidl.ops.sums import feature_sums, sum_across
from minidl.support import Pair, Shape
from minidl.support.threads import share_out

FEW_IMAGES = 12  # with fewer, a product for each pixel spends its time reading a large kernel again


def _neighbours(pixels: np.ndarray, count: int, step: int) -> np.ndarray:
    """A view of each `count` pixels in a row as one matrix of shape (count * channels, n)."""
    height, width, channels, n = pixels.shape
    shape = height, (width - count) // step + 1, count * channels, n
    row, column = width * channels * n, step * channels * n
    return np.ndarray(shape, pixels.dtype, pixels, 0, [pixels.itemsize * size for size in (row, column, n, 1)])


def _other_method(kernel_shape: Shape, channels: int, dilation: Pair) -> ModuleType | None:
    """What does the work if there are groups or a dilation, with which a window does not lie in memory as a matrix."""
    if depthwise.is_depthwise(kernel_shape, channels):
        return depthwise
    return taps if kernel_shape[2] != channels or dilation != (1, 1) else None


def _windows(pixels: np.ndarray, size: Shape, stride: Pair, tile: Tile) -> np.ndarray:
    """The windows of one tile of the output, as `(rows, columns, width * height * channels, n)`.

    Once each pixel has those below it stacked onto its channels, every window is a matrix that already lies in memory.
    """
    (rows, columns), (_, _, channels, n), (row, column, *inner) = tile, pixels.shape, pixels.strides
    shape = rows.stop - rows.start, (columns.stop - columns.start - 1) * stride[1] + size[1], size[0], channels, n
    start = rows.start * stride[0] * row + columns.start * stride[1] * column
    below = np.ndarray(shape, pixels.dtype, pixels, start, (stride[0] * row, column, row, *inner))
    return _neighbours(np.ascontiguousarray(below).reshape(*shape[:2], -1, n), size[1], stride[1])


def _times(matrix: np.ndarray, pixels: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`matrix` times each pixel."""
    if pixels.shape[3] >= min(FEW_IMAGES, len(matrix) / 2):
        return np.matmul(matrix, pixels, out=out)
    by_row = out.swapaxes(2, 3)
    by_row[...] = (_as_rows(pixels) @ matrix.T).reshape(by_row.shape)
    return out


def _as_rows(pixels: np.ndarray) -> np.ndarray:
    """One matrix, with a row for each pixel of each image."""
    return np.ascontiguousarray(pixels.swapaxes(2, 3)).reshape(-1, pixels.shape[2])


def _linear_part(x: np.ndarray, kernel: np.ndarray, *spacing: Pair) -> np.ndarray:
    return conv2d(x, kernel, np.zeros_like(kernel, shape=kernel.shape[3:]), *spacing)[0]


# A convolution is linear in its input and in its kernel, so the derivatives of each of these three are the other two.
# --8<-- [start:rules]
@derivatives(
    (lambda g, y, x, kernel, bias, *spacing: conv2d_input_grad(g, kernel, x.shape, *spacing), lambda g, *_: g),
    (lambda g, y, x, kernel, bias, *spacing: conv2d_weight_grads(x, g, kernel.shape, *spacing)[0], None),
    (lambda g, *_: feature_sums(g), None),
)
@primitive
def conv2d(
    x: np.ndarray, kernel: np.ndarray, bias: np.ndarray, stride: Pair, dilation: Pair = (1, 1)
) -> tuple[np.ndarray, np.ndarray]:
    """The convolution, and `x` again, laid out as `conv2d_weight_grads` reads it."""
    # --8<-- [end:rules]
    if method := _other_method(kernel.shape, x.shape[3], dilation):
        y, saved = method.convolve(x, kernel, stride, dilation)
        y += matching(bias, y)
        return y, saved
    pixels, filters = by_pixel(x), kernel.shape[3]
    y = np.empty((*window_counts(pixels.shape, kernel.shape, stride), filters, len(x)), np.result_type(x, kernel))
    matrix, biases = kernel.swapaxes(0, 1).reshape(-1, filters).T, bias.repeat(len(x)).reshape(filters, -1)

    def convolve(tile: Tile) -> None:
        part = _times(matrix, _windows(pixels, kernel.shape, stride, tile), y[tile])
        part += biases

    share_out(convolve, tiles(y.shape, y.size * matrix.shape[1]))
    return by_image(y), by_image(pixels)


@derivatives(
    (lambda g, y, x, grad, _, *spacing: conv2d_input_grad(grad, g, x.shape, *spacing), None),
    (
        lambda g, y, x, grad, _, *spacing: _linear_part(x, g, *spacing),
        lambda g, y, x, grad, *_: np.broadcast_to(g, grad.shape),
    ),
)
@primitive
def conv2d_weight_grads(
    saved: np.ndarray, grad: np.ndarray, kernel_shape: Shape, stride: Pair, dilation: Pair = (1, 1)
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the kernel and of the bias."""
    if method := _other_method(kernel_shape, saved.shape[3], dilation):
        return method.kernel_grad(saved, grad, kernel_shape, stride, dilation), feature_sums(grad)
    (height, width, channels, filters), saved, grad = kernel_shape, by_pixel(saved), by_pixel(grad)
    parts = tiles(grad.shape, grad.size * width * height * channels)
    kernels = np.empty((len(parts), width * height * channels, filters), np.result_type(saved, grad))
    biases = np.empty((len(parts), filters), grad.dtype)

    def add_up(i: int) -> None:
        windows, part = _windows(saved, kernel_shape, stride, parts[i]), grad[parts[i]]
        if 4 * part.shape[3] >= filters:
            kernels[i] = _sum_pixels(windows @ part.swapaxes(2, 3))
        else:  # the pixels' products would be far larger than their windows
            np.matmul(_as_rows(windows).T, _as_rows(part), out=kernels[i])
        biases[i] = _sum_pixels(part).sum(axis=1)

    share_out(add_up, range(len(parts)))
    return kernels.sum(axis=0).reshape(width, height, channels, filters).swapaxes(0, 1), biases.sum(axis=0)


def _sum_pixels(pixels: np.ndarray) -> np.ndarray:
    return feature_sums(pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)).reshape(pixels.shape[2:])


@derivatives(
    lambda g, y, grad, kernel, _, *spacing: _linear_part(g, kernel, *spacing),
    lambda g, y, grad, kernel, _, *spacing: conv2d_weight_grads(g, grad, kernel.shape, *spacing)[0],
)
@primitive
def conv2d_input_grad(
    grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair, dilation: Pair = (1, 1)
) -> np.ndarray:
    """The gradient of the input, which had this `shape`: `conv2d`'s steps undone, last first.

    Along a row, that is a convolution with the mirrored kernel. With a stride of s, every s-th column of the input
    met only every s-th column of the kernel, so there are s smaller convolutions.
    """
    if method := _other_method(kernel.shape, shape[3], dilation):
        return (by_mirroring if method is depthwise else taps.input_grad)(grad, kernel, shape, stride, dilation)
    if kernel.shape[:2] == stride == (1, 1):  # nothing overlaps, so there is nothing to add to
        return _linear_part(grad, kernel.mT, stride)
    (height, width, channels, _), (n, _, across, _), step = kernel.shape, grad.shape, stride[1]
    margin = (width - 1) // step
    padded = by_pixel(pad(grad, ((0, 0), (margin, -(-shape[2] // step) - across)), 0.0))
    result = np.zeros((*shape[1:], n), grad.dtype)
    for first in range(min(step, width)):
        mirrored = kernel[:, first::step][:, ::-1]
        windows = _neighbours(padded, mirrored.shape[1], 1)[:, margin + 1 - mirrored.shape[1] :]
        _add_columns(mirrored.swapaxes(1, 2).reshape(height * channels, -1), windows, result[:, first::step], stride[0])
    return by_image(result)


def _add_columns(matrix: np.ndarray, windows: np.ndarray, result: np.ndarray, step: int) -> None:
    """Add `matrix` times each window to the pixels that `_windows` would have stacked there."""
    down, (_, across, channels, n) = len(windows), result.shape

    def add(columns: slice) -> None:
        stacked = np.empty((down, columns.stop - columns.start, len(matrix), n), result.dtype)
        _times(matrix, windows[:, columns], stacked)
        for row in range(len(matrix) // channels):
            result[row::step, columns][:down] += stacked[:, :, row * channels : (row + 1) * channels]

    share_out(add, runs(across, down * across * n * matrix.size))


def by_mirroring(grad: np.ndarray, kernel: np.ndarray, shape: Shape, stride: Pair, dilation: Pair) -> np.ndarray:
    """`conv2d_input_grad` as convolutions of `grad`: one for each set of taps that met the same pixels."""
    height, width, inputs, filters = kernel.shape
    if inputs == 1 and filters > shape[3]:  # as `depthwise.for_each_filter` had it
        of_copies = by_mirroring(grad, kernel, (*shape[:3], filters), stride, dilation)
        return sum_across(of_copies.reshape(*shape, -1))[..., 0]
    swapped = kernel.reshape(height, width, inputs, shape[3] // inputs, -1).swapaxes(2, 4)
    swapped = swapped.reshape(height, width, -1, shape[3])
    common = np.gcd(stride, dilation)
    (down, across), gaps = (stride // common).tolist(), tuple((dilation // common).tolist())

    def of_taps(i: int, j: int) -> np.ndarray:
        mirrored = swapped[i::down, j::across][::-1, ::-1]
        rows, columns = ((span - 1, span - 1) for span in taps.spans(mirrored.shape, gaps))
        return _linear_part(pad(grad, (rows, columns), 0.0), mirrored, (1, 1), gaps)

    if stride == (1, 1):
        return of_taps(0, 0)
    result = np.zeros_like(grad, shape=shape)
    for i, j in itertools.product(range(min(down, height)), range(min(across, width))):
        met, part = result[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]], of_taps(i, j)
        met[:, : part.shape[1], : part.shape[2]] = part
    return result
