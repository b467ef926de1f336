"""Kernels that pool and move values. A window is a start in `starts` plus each offset in `taps`."""

import math

from minidl.fast.kernels import pointers
from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import LANES, Floats, Int, Table, Vector, compiled
from minidl.fast.kernels.pointers import at

LARGE_WINDOW = 1024  # a sum of more values than this is compensated
PREFETCHED = 1024  # how many values are asked for ahead of their use
_ZIPS = LANES.bit_length() - 1


@compiled
def copy_run(out: Floats, x: Floats, length: Int) -> None:
    if length < LANES:
        v.store_some(out, 0, length, v.load_some(x, 0, length))
        return
    i = 0
    while i < length - LANES:
        v.store(out, i, v.load(x, i))
        i += LANES
    v.store(out, length - LANES, v.load(x, length - LANES))


@compiled
def _add_run(out: Floats, x: Floats, length: Int) -> None:
    for i in range(0, length, LANES):
        v.store_some(out, i, length - i, v.add(v.load_some(out, i, length - i), v.load_some(x, i, length - i)))


def copy(
    out: Floats, out_starts: Table, x: Floats, x_starts: Table, x_unit: Int, runs: Int, length: Int, adds: Int,
    part: Int, parts: Int,
) -> None:  # fmt: skip
    """Copy, or add, runs of `length` values. This gathers a batch's rows, and indexes with arrays."""
    for run in range(*pointers.share(runs, 1, part, parts)):
        target, source = at(out, out_starts[run]), at(x, x_starts[run] * x_unit)
        for i in range(0, min(length, PREFETCHED), 16):  # shuffled rows are seldom in the cache
            v.prefetch(x, x_starts[min(run + 1 + PREFETCHED // (length + 16), runs - 1)] * x_unit + i)
        if adds:
            _add_run(target, source, length)
        else:
            copy_run(target, source, length)


def look_up(
    out: Floats, x: Floats, indices: Floats, count: Int, rows: Int, length: Int, adds: Int, part: Int, parts: Int
) -> None:
    """`out = x[indices]` or, if it `adds`, `out[indices] += x`, where the table has this many `rows`.

    An index that names no row writes NaN: to its own row of `out` or, if it `adds`, to row 0.
    """
    for i in range(*pointers.share(count, count if adds else 1, part, parts)):  # one thread adds, as indices repeat
        index = indices[i] if 0 <= indices[i] < rows else 0.0  # as a float, since NaN and inf have no int
        row = int(index) * length
        if int(index) != indices[i]:
            for j in range(length):
                out[j if adds else i * length + j] = math.nan
        elif adds:
            _add_run(at(out, row), at(x, i * length), length)
        else:
            copy_run(at(out, i * length), at(x, row), length)


def shift(
    out: Floats, x: Floats, offsets: Floats, images: Int, height: Int, width: Int, channels: Int, part: Int, parts: Int
) -> None:
    """Move each image by its (down, right) offsets onto `out`, which starts as zeros."""
    for image in range(*pointers.share(images, 1, part, parts)):
        if not (abs(offsets[2 * image]) < height and abs(offsets[2 * image + 1]) < width):
            continue
        down, right = int(offsets[2 * image]), int(offsets[2 * image + 1])
        for row in range(max(down, 0), min(height + down, height)):
            target = (image * height + row) * width + max(right, 0)
            source = (image * height + row - down) * width + max(-right, 0)
            copy_run(at(out, target * channels), at(x, source * channels), (width - abs(right)) * channels)


@compiled
def _long_sum(x: Floats, taps: Table, size: Int, count: Int) -> Vector:
    """The sum of a window, a few taps at a time, where what each addition loses joins the next (Kahan's sum)."""
    total = lost = v.splat(0.0)
    for first in range(0, size, 32):
        some = lost
        for tap in range(first, min(first + 32, size)):
            some = v.add(some, v.load_some(x, taps[tap], count))
        before, total = total, v.add(total, some)
        is_finite = v.greater(v.splat(math.inf), v.absolute(total))
        lost = v.where(is_finite, v.subtract(some, v.subtract(total, before)), v.splat(0.0))
    return total


def pool(
    out: Floats, x: Floats, starts: Table, windows: Int, taps: Table, size: Int, channels: Int, is_max: Int,
    part: Int, parts: Int,
) -> None:  # fmt: skip
    """The maximum or the sum of each window."""
    for window in range(*pointers.share(windows, LANES, part, parts)):
        for c in range(0, channels, LANES):
            source, count = at(x, starts[window] + c), channels - c
            result, ahead = v.load_some(source, 0, count), at(source, PREFETCHED)
            v.prefetch(ahead, 0)
            if is_max or size <= LARGE_WINDOW:
                for tap in range(1, size):
                    value = v.load_some(source, taps[tap], count)
                    v.prefetch(ahead, taps[tap])
                    result = v.maximum(result, value) if is_max else v.add(result, value)
            else:
                result = _long_sum(source, taps, size, count)
            v.store_some(out, window * channels + c, count, result)


def unpool(
    out: Floats, grad: Floats, x: Floats, y: Floats, starts: Table, images: Int, windows: Int, image_size: Int,
    taps: Table, size: Int, channels: Int, is_max: Int, overlaps: Int, tiles: Int, part: Int, parts: Int,
) -> None:  # fmt: skip
    """Give each window's gradient to all its places or, if `is_max`, to the first where `x` equals `y`."""
    for image in range(*pointers.share(images, 1, part, parts)):
        for i in range(0, 0 if tiles else image_size, LANES):  # unless the windows cover each place just once
            v.store_some(out, image * image_size + i, image_size - i, v.splat(0.0))
        for window in range(image * windows, (image + 1) * windows):
            for c in range(0, channels, LANES):
                count, left = channels - c, v.load_some(grad, window * channels + c, channels - c)
                best = v.load_some(y, window * channels + c, count) if is_max else left
                for tap in range(size):
                    place, given = starts[window] + taps[tap] + c, left
                    if is_max:
                        given = v.multiply(left, v.equal(v.load_some(x, place, count), best))
                        left = v.subtract(left, given)
                    if overlaps:
                        given = v.add(given, v.load_some(out, place, count))
                    v.store_some(out, place, count, given)


def transpose(
    out: Floats, x: Floats, starts: Table, matrices: Int, rows: Int, columns: Int, pitch: Int, part: Int, parts: Int
) -> None:
    """`out[matrix, column, row] = x[starts[matrix] + row * pitch + column]`, a square of vectors at a time."""
    square, zipped, strips = v.registers(), v.registers(), (columns + LANES - 1) // LANES
    for strip in range(*pointers.share(matrices * strips, 1, part, parts)):
        matrix, column = strip // strips, strip % strips * LANES
        source, target = at(x, starts[matrix] + column), at(out, (matrix * columns + column) * rows)
        for row in range(0, rows, LANES):
            for i in range(LANES):
                square[i] = v.load_some(source, min(row + i, rows - 1) * pitch, columns - column)
            for _ in range(_ZIPS):  # zipping the two halves together log2(LANES) times transposes a square
                for i in range(LANES // 2):
                    zipped[2 * i] = v.zip_low(square[i], square[i + LANES // 2])
                    zipped[2 * i + 1] = v.zip_high(square[i], square[i + LANES // 2])
                for i in range(LANES):
                    square[i] = zipped[i]
            for i in range(LANES):
                if column + i < columns:
                    v.store_some(target, i * rows + row, rows - row, square[i])


KERNELS = [transpose, copy, look_up, shift, pool, unpool]
