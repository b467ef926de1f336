"""The compiled forms of `minidl.ops`: each describes its work to a kernel as tables of offsets."""

import functools
import math
import operator
from typing import Any

import numpy as np

from minidl.fast.kernels import moves, products, skipping
from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.products import Left, Result, Right
from minidl.fast.passes.formulas import FAR
from minidl.fast.passes.memory import offsets
from minidl.fast.trace import winograd
from minidl.fast.trace.matrices import product
from minidl.fast.trace.symbols import Recorder, Symbol
from minidl.ops import activations, depthwise
from minidl.ops.convolution import by_mirroring
from minidl.ops.images import Margins, window_counts
from minidl.ops.taps import spans, under_each
from minidl.support.arguments import Pair, Shape
from minidl.support.lanes import MOST_LANES


def record(tape: Recorder, name: str, args: Any) -> Any:
    """The rule of every primitive: the function of its name below, with any plain array as a constant."""
    return globals()[name](*[tape.symbol(each) if isinstance(each, np.ndarray | Symbol) else each for each in args])


def _windows(x: Symbol, size: Shape, stride: Pair) -> tuple[Shape, Shape]:
    """The shape, (n, down, across), and the strides of the windows' first pixels."""
    if x.ndim != 4 or min(*size, *stride) < 1 or size[0] > x.shape[1] or size[1] > x.shape[2]:
        raise ValueError(f"A window of {size[:2]} with stride {stride} does not fit images of shape {x.shape}.")
    image, row, column, _ = x.strides
    return (len(x), *window_counts(x.shape[1:], size, stride)), (image, row * stride[0], column * stride[1])


def _filled(like: Symbol, shape: Shape, value: float | Symbol) -> Symbol:
    result = like.tape.new(shape)
    result[...] = value
    return result


def _expect(symbol: Symbol, shape: Shape) -> Symbol:
    """The kernels check no index, so a wrong shape must stop here."""
    if symbol.shape != shape or min(shape) < 1:
        raise ValueError(f"Expected an array of shape {shape}, but got one of shape {symbol.shape}.")
    return symbol.plain()


def _abreast(kernel_shape: Shape, across: int, step: int) -> int:
    """How many neighbouring windows to treat as one wide one, so that a few filters fill a tile."""
    height, width, channels, filters = kernel_shape

    def cycles(count: int) -> float:
        vectors = max(-(-count * filters // LANES), 8 // products.TALL)  # fewer leave the processor waiting
        return (height * (width + (count - 1) * step) * channels + 8) * vectors / count

    return min((n for n in range(1, max(3 * LANES // filters, 1) + 1) if across % n == 0), key=cycles)


def _within_wide(kernel_shape: Shape, abreast: int, step: int) -> tuple[Shape, list[Any]]:
    """The shape of the kernel for such a wide window, and where each narrow window's kernel lies in it."""
    height, width, channels, filters = kernel_shape
    every = slice(None)
    places = [
        (every, slice(i * step, i * step + width), every, slice(i * filters, (i + 1) * filters)) for i in range(abreast)
    ]
    return (height, width + (abreast - 1) * step, channels, abreast * filters), places


def _groups(shape: Shape, kernel_shape: Shape) -> int:
    groups, left_over = divmod(shape[3], kernel_shape[2])
    if left_over or not groups or kernel_shape[3] % groups:
        raise ValueError(f"A kernel of shape {kernel_shape} does not fit images of shape {shape}.")
    return groups


def _places(x: Symbol, kernel_shape: Shape, dilation: Pair) -> np.ndarray:
    """Where the values of a window are, in the first group."""
    return offsets(kernel_shape[:3], (x.strides[1] * dilation[0], x.strides[2] * dilation[1], 1))


def conv2d(x: Symbol, kernel: Symbol, bias: Symbol, stride: Pair, dilation: Pair = (1, 1)) -> tuple[Symbol, Symbol]:
    x, filters, groups = x.plain(), kernel.shape[3], _groups(x.shape, kernel.shape)
    kernel, bias = _expect(kernel, kernel.shape[:4]), _expect(bias, (filters,))
    grid, steps = _windows(x, spans(kernel.shape, dilation), stride)
    if depthwise.is_depthwise(kernel.shape, x.shape[3]):
        under = under_each(depthwise.for_each_filter(x, filters), kernel.shape, stride, dilation)
        return sum(map(operator.mul, under, kernel.reshape(-1, filters), strict=True), bias), x
    is_plain = groups == 1 and dilation == (1, 1)
    if is_plain and winograd.is_quicker(x.shape, kernel.shape, stride):
        return winograd.conv2d(x, kernel, bias), x
    if is_plain and (abreast := _abreast(kernel.shape, grid[2], stride[1])) > 1:
        shape, places = _within_wide(kernel.shape, abreast, stride[1])
        wide, biases = _filled(x, shape, 0), _filled(x, (abreast, filters), bias).reshape(-1)
        for place in places:
            wide[place] = kernel
        return conv2d(x, wide, biases, (stride[0], stride[1] * abreast))[0].reshape(*grid, filters), x
    width = filters // groups
    y, window = x.tape.new((groups, *grid, width)), _places(x, kernel.shape, dilation)
    windows = Left(x, offsets(grid, steps), window, starts=offsets((groups,), kernel.shape[2:3]))
    weights = Right(kernel, offsets(window.shape, (filters,)), starts=offsets((groups,), (width,)))
    if groups == 1:
        product(Result(y), windows, weights, filters, start=bias)
        return y[0], x
    product(Result(y), windows, weights, width)
    return (y.transpose(1, 2, 3, 0, 4) + bias.reshape(groups, width)).reshape(*grid, filters), x


def conv2d_weight_grads(
    x: Symbol, grad: Symbol, kernel_shape: Shape, stride: Pair, dilation: Pair = (1, 1)
) -> tuple[Symbol, Symbol]:
    grad = _expect(grad, (*_windows(x, spans(kernel_shape, dilation), stride)[0], kernel_shape[3]))
    bias_grad = grad.sum(axis=(0, 1, 2))  # first, so that it joins the formula that made the gradient
    return _kernel_grad(x.plain(), grad, kernel_shape, stride, dilation), bias_grad


def _kernel_grad(x: Symbol, grad: Symbol, kernel_shape: Shape, stride: Pair, dilation: Pair) -> Symbol:
    (height, width, channels, filters), groups = kernel_shape, _groups(x.shape, kernel_shape)
    grid, steps = _windows(x, spans(kernel_shape, dilation), stride)
    if depthwise.is_depthwise(kernel_shape, x.shape[3]):
        under = under_each(depthwise.for_each_filter(x, filters), kernel_shape, stride, dilation)
        sums: Any = np.stack([(pixels * grad).sum(axis=(0, 1, 2)) for pixels in under])
        return sums.reshape(kernel_shape)
    is_plain = groups == 1 and dilation == (1, 1)
    if is_plain and winograd.is_quicker(x.shape, kernel_shape, stride):
        return winograd.kernel_grad(x, grad)
    # Where memory sets the pace, each thread sums the images that it has just made, and reads no others.
    is_far = grad.size >= FAR and height * width * channels <= 20 * LANES
    pieces = math.gcd(len(x), MOST_LANES) if is_far else 1
    if is_plain and width * channels >= 2 * LANES and pieces == 1:
        # A window's rows fill the vectors, so the gradient goes on the left, where its many zeros are skipped.
        result, by_filter = x.tape.new((filters, height * width * channels)), grad.reshape(-1, filters).T.plain()
        starts = offsets(grid, steps)
        a = Left(by_filter, offsets((filters,), (len(starts),)), offsets((len(starts),), (1,)), skipping.ALONG_K)
        b = Right(x, starts, x.strides[1], checked_starts=offsets((), ()), checked_runs=1, checked_length=x.size)
        product(Result(result), a, b, width * channels, segments=height, row_unit=products.TALL)
        return result.T.plain().reshape(kernel_shape)
    if is_plain and (abreast := _abreast(kernel_shape, grid[2], stride[1])) > 1:
        shape, places = _within_wide(kernel_shape, abreast, stride[1])
        wide = _kernel_grad(x, grad, shape, (stride[0], stride[1] * abreast), dilation)
        return functools.reduce(operator.add, (wide[place] for place in places))
    stack, starts = (pieces, groups), offsets((len(x) // pieces, *grid[1:]), steps)
    result = x.tape.new((*stack, height * width * channels, filters // groups))
    a = Left(x, _places(x, kernel_shape, dilation), starts, starts=offsets(stack, (x.size // pieces, channels)))
    b = Right(grad, offsets(starts.shape, (filters,)), starts=offsets(stack, (grad.size // pieces, filters // groups)))
    in_short_runs = {"depth_block": 64} if pieces > 1 else {}  # which the processor learns to fetch ahead
    product(Result(result), a, b, filters // groups, **in_short_runs)
    return result.sum(axis=0).swapaxes(0, 1).reshape(kernel_shape)


def conv2d_input_grad(grad: Any, kernel: Any, shape: Shape, stride: Pair, dilation: Pair = (1, 1)) -> Any:
    height, width, channels, filters = kernel.shape
    result = _expect(grad.tape.new(shape), shape)
    (n, down, across), (image, row, column) = _windows(result, spans(kernel.shape, dilation), stride)
    grad = _expect(grad, (n, down, across, filters))
    if _groups(shape, kernel.shape) > 1:
        return by_mirroring(grad, kernel, shape, stride, dilation)
    if (height, width) == stride == (1, 1):  # nothing overlaps, so there is nothing to add to
        return grad @ kernel[0, 0].T.plain()
    if dilation == (1, 1) and winograd.is_quicker(shape, kernel.shape, stride):
        return winograd.input_grad(grad, kernel.plain(), shape)
    # Windows overlap, but not one kernel row of those at different heights: so go down the columns.
    # Where those are too short, as in a sequence, a tile takes the same window of several images.
    group = products.TALL if 2 * down <= products.TALL and n % products.TALL == 0 else 1
    order, tallest = (n // group, across, down, group), max(group, down)
    pixels = offsets(order, (group * grad.strides[0], grad.strides[2], grad.strides[1], grad.strides[0]))
    a = Left(grad, pixels, offsets((filters,), (1,)), skipping.ALONG_K)
    row_unit = math.lcm(group * down * across, min(tallest, products.TALL))
    result[...], run = 0, width if dilation[1] == 1 else 1  # the taps that lie side by side
    for first in range(0, width, run):
        met, by_filter = result[:, :, first * dilation[1] :], kernel[:, first : first + run].reshape(-1, filters).T
        out = Result(met, offsets(order, (group * image, column, row, image)), result.strides[1] * dilation[0], tallest)
        product(out, a, Right(by_filter.plain()), run * channels, height, start=met, start_moves=1, row_unit=row_unit)
    return result


def _pool(x: Symbol, size: Pair, stride: Pair, is_max: bool) -> Symbol:
    x = x.plain()
    grid, steps = _windows(x, size, stride)
    y, starts, taps = x.tape.new((*grid, x.shape[3])), offsets(grid, steps), offsets(size, x.strides[1:3])
    x.tape.call(
        moves.pool, y.size * len(taps) // 4,
        out=y, x=x, starts=starts, windows=len(starts), taps=taps, size=len(taps), channels=x.shape[3], is_max=is_max,
    )  # fmt: skip
    return y


def _unpool(grad: Symbol, shape: Shape, size: Pair, stride: Pair, **maxima: Any) -> Symbol:
    result = grad.tape.new(shape)
    grid, steps = _windows(result, size, stride)
    grad, taps = _expect(grad, (*grid, shape[3])), offsets(size, result.strides[1:3])
    overlaps = any(step < side and count > 1 for step, side, count in zip(stride, size, grid[1:], strict=True))
    grad.tape.call(
        moves.unpool, result.size // 2,
        out=result, grad=grad, starts=offsets(grid, steps), images=shape[0], windows=grid[1] * grid[2],
        image_size=result.strides[0], taps=taps, size=len(taps), channels=shape[3], is_max=bool(maxima),
        overlaps=overlaps, tiles=not overlaps and grad.size * len(taps) == result.size, **(maxima or {"x": 0, "y": 0}),
    )  # fmt: skip
    return result


def max_pool(x: Symbol, size: Pair, stride: Pair) -> Symbol:
    return _pool(x, size, stride, is_max=True)


def max_pool_grad(grad: Symbol, x: Symbol, y: Symbol, size: Pair, stride: Pair) -> Symbol:
    return _unpool(grad, x.shape, size, stride, x=x.plain(), y=_expect(y, grad.shape))


def avg_pool(x: Symbol, size: Pair, stride: Pair) -> Symbol:
    return _pool(x, size, stride, is_max=False) / (size[0] * size[1])


def avg_pool_grad(grad: Symbol, shape: Shape, size: Pair, stride: Pair) -> Symbol:
    share = grad / (size[0] * size[1])
    if size == shape[1:3]:  # one window, whose gradient can join a formula
        return _filled(grad, shape, _expect(share, (shape[0], 1, 1, shape[3])))
    return _unpool(share, shape, size, stride)


def pad(x: Any, margins: Margins, value: float) -> Any:
    return np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=value)


def shift(x: Symbol, by: Symbol) -> Symbol:
    n, height, width, channels = x.shape
    x, by, result = x.plain(), _expect(by, (n, 2)), _filled(x, x.shape, 0)
    x.tape.call(
        moves.shift, x.size // 2,
        out=result, x=x, offsets=by, images=n, height=height, width=width, channels=channels,
    )  # fmt: skip
    return result


def gather(source: Symbol, rows: Symbol, shape: Shape) -> Symbol:
    """The rows of `source` that the int32 numbers in `rows` name, as an array of this shape."""
    result = source.tape.new(shape)
    length = result.strides[0]
    source.tape.picks_rows(_expect(rows, shape[:1]), source, length)
    source.tape.call(
        moves.copy, result.size // 2,
        out=result, out_starts=offsets(shape[:1], (length,)),
        x=source, x_starts=rows, x_unit=length, runs=shape[0], length=length, adds=0,
    )  # fmt: skip
    return result


def _look_up(out: Symbol, x: Symbol, indices: Symbol, table: Symbol) -> Symbol:
    _expect(table, table.shape)
    if len(table) > 2**24:
        raise ValueError(
            f"Ids are compiled as float32, which tells {2**24:,} rows apart, but there are {len(table):,}."
        )
    length = table.size // len(table)
    if not out.is_plain:
        raise ValueError("A table that is added to must be in C order.")
    out.tape.call(
        moves.look_up, indices.size * length // 4,
        out=out, x=x.plain(), indices=indices.plain(), count=indices.size,
        rows=len(table), length=length, adds=out is table,
    )  # fmt: skip
    return out


def take_rows(table: Symbol, indices: Any) -> Symbol:
    indices = table.tape.symbol(indices)
    if indices.dtype == bool:
        raise ValueError("take_rows takes ids that are whole numbers, but these are bool.")
    return _look_up(table.tape.new((*indices.shape, *table.shape[1:]), table.dtype), table, indices, table)


def sum_rows(x: Symbol, ids: Symbol, count: int) -> Symbol:
    return add_to_rows(_filled(x, (count, *x.shape[ids.ndim :]), 0), ids, x).as_dtype(x.dtype)


def add_to_rows(table: Symbol, indices: Symbol, rows: Symbol) -> Symbol:
    if not indices.size:
        return table
    return _look_up(table, _expect(rows, (*indices.shape, *table.shape[1:])), indices, table)


def erf(x: Any) -> Symbol:
    return activations.erf.numpy_form(x.astype(np.float32, copy=False))  # type: ignore[attr-defined]
