"""The compiled forms of `minidl.ops`: each describes its work to a kernel as tables of offsets."""

import functools
import math
import operator
from typing import Any

import numpy as np

from minidl.fast.kernels import moves, products, skipping
from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.products import Left, Result, Right
from minidl.fast.passes.memory import offsets
from minidl.fast.trace import winograd
from minidl.fast.trace.matrices import product
from minidl.fast.trace.symbols import Recorder, Symbol
from minidl.ops import activations
from minidl.ops.images import Margins, window_counts
from minidl.support.arguments import Pair, Shape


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


def conv2d(x: Symbol, kernel: Symbol, bias: Symbol, stride: Pair) -> tuple[Symbol, Symbol]:
    x, filters = x.plain(), kernel.shape[3]
    kernel, bias = _expect(kernel, (*kernel.shape[:2], x.shape[3], filters)), _expect(bias, (filters,))
    grid, steps = _windows(x, kernel.shape, stride)
    if winograd.is_quicker(x.shape, kernel.shape, stride):
        return winograd.conv2d(x, kernel, bias), x
    if (abreast := _abreast(kernel.shape, grid[2], stride[1])) > 1:
        shape, places = _within_wide(kernel.shape, abreast, stride[1])
        wide, biases = _filled(x, shape, 0), _filled(x, (abreast, filters), bias).reshape(-1)
        for place in places:
            wide[place] = kernel
        return conv2d(x, wide, biases, (stride[0], stride[1] * abreast))[0].reshape(*grid, filters), x
    y = x.tape.new((*grid, filters))
    windows = Left(x, offsets(grid, steps), offsets(kernel.shape[:3], x.strides[1:]))
    product(Result(y), windows, Right(kernel), filters, start=bias)
    return y, x


def conv2d_weight_grads(x: Symbol, grad: Symbol, kernel_shape: Shape, stride: Pair) -> tuple[Symbol, Symbol]:
    grad = _expect(grad, (*_windows(x, kernel_shape, stride)[0], kernel_shape[3]))
    return _kernel_grad(x.plain(), grad, kernel_shape, stride), grad.sum(axis=(0, 1, 2))


def _kernel_grad(x: Symbol, grad: Symbol, kernel_shape: Shape, stride: Pair) -> Symbol:
    height, width, channels, filters = kernel_shape
    grid, steps = _windows(x, kernel_shape, stride)
    if winograd.is_quicker(x.shape, kernel_shape, stride):
        return winograd.kernel_grad(x, grad)
    starts = offsets(grid, steps)
    if width * channels >= 2 * LANES:
        # A window's rows fill the vectors, so the gradient goes on the left, where its many zeros are skipped.
        result, by_filter = x.tape.new((filters, height * width * channels)), grad.reshape(-1, filters).T.plain()
        a = Left(by_filter, offsets((filters,), (len(starts),)), offsets((len(starts),), (1,)), skipping.ALONG_K)
        b = Right(x, starts, x.strides[1], checked_starts=offsets((), ()), checked_runs=1, checked_length=x.size)
        product(Result(result), a, b, width * channels, segments=height, row_unit=products.TALL)
        return result.T.plain().reshape(kernel_shape)
    if (abreast := _abreast(kernel_shape, grid[2], stride[1])) > 1:
        shape, places = _within_wide(kernel_shape, abreast, stride[1])
        wide = _kernel_grad(x, grad, shape, (stride[0], stride[1] * abreast))
        return functools.reduce(operator.add, (wide[place] for place in places))
    result = x.tape.new(kernel_shape)
    product(Result(result), Left(x, offsets(kernel_shape[:3], x.strides[1:]), starts), Right(grad), filters)
    return result


def conv2d_input_grad(grad: Symbol, kernel: Symbol, shape: Shape, stride: Pair) -> Symbol:
    height, width, channels, filters = kernel.shape
    result = _expect(grad.tape.new(shape), (*shape[:3], channels))
    (n, down, across), (image, row, column) = _windows(result, kernel.shape, stride)
    grad = _expect(grad, (n, down, across, filters))
    if winograd.is_quicker(shape, kernel.shape, stride):
        return winograd.input_grad(grad, kernel.plain(), shape)
    result[...], by_filter = 0, kernel.reshape(-1, filters).T.plain()
    # Windows overlap, but not one kernel row of those at different heights: so go down the columns.
    # Where those are too short, as in a sequence, a tile takes the same window of several images.
    group = products.TALL if 2 * down <= products.TALL and n % products.TALL == 0 else 1
    order, tallest = (n // group, across, down, group), max(group, down)
    pixels = offsets(order, (group * grad.strides[0], grad.strides[2], grad.strides[1], grad.strides[0]))
    out = Result(result, offsets(order, (group * image, column, row, image)), result.strides[1], tallest)
    a = Left(grad, pixels, offsets((filters,), (1,)), skipping.ALONG_K)
    row_unit = math.lcm(group * down * across, min(tallest, products.TALL))
    product(out, a, Right(by_filter), width * channels, segments=height, start=result, start_moves=1, row_unit=row_unit)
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
    return _unpool(grad / (size[0] * size[1]), shape, size, stride)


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
