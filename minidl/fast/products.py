"""One kernel for every matrix product and convolution.

    out[out_rows[m] + n] = start + sum over k of  a[a_rows[m] + a_columns[k]] * b[b_rows[k] + n]

The tables make `a` a matrix, its transpose, or the windows of some images, without a copy. The sum runs over
a list of k, from which those where `a` is zero are dropped when that pays. Dropping them changes no bit.
"""

from typing import Any

from minidl.fast import vectors as v
from minidl.fast.vectors import LANES, REGISTERS, Floats, Int, Table, compiled

#: A tall tile of `out` is TALL rows by up to 3 vectors, which fills the registers. A flat one is a single row.
TALL, TALL_VECTORS, FLAT_VECTORS = REGISTERS // 4, 3, 8
MOST_DEPTH = 1024
# Which way `a` is contiguous, and so how quickly its zeros can be found.
SCATTERED, ALONG_K, ALONG_M = 0, 1, 2


def _tile(height: int, vectors: int) -> Any:
    @compiled
    def tile(
        out: Floats, out_rows: Table, start: Floats, start_moves: Int, a: Floats, a_rows: Table, a_columns: Table,
        b: Floats, b_rows: Table, live: Table, depth: Int, rows: Int, width: Int,
    ) -> None:  # fmt: skip
        sums, last_width = v.registers(), width - (vectors - 1) * LANES
        for i in range(height * vectors):
            sums[i] = v.splat(0.0)
        for index in range(depth):
            k = live[index]
            column, b_row = a_columns[k], v.at(b, b_rows[k])
            for j in range(vectors):
                right = (
                    v.load(b_row, j * LANES) if j < vectors - 1 else v.load_some(b_row, j * LANES, last_width)
                )
                for i in range(height):
                    left = v.at(a, a_rows[min(i, rows - 1)])[column]
                    sums[i * vectors + j] = v.multiply_add(v.splat(left), right, sums[i * vectors + j])
        for i in range(height):
            if i < rows:
                target, source = v.at(out, out_rows[i]), v.at(start, out_rows[i] * start_moves)
                for j in range(vectors - 1):
                    v.store(target, j * LANES, v.add(sums[i * vectors + j], v.load(source, j * LANES)))
                last = (vectors - 1) * LANES
                total = v.add(sums[(i + 1) * vectors - 1], v.load_some(source, last, last_width))
                v.store_some(target, last, last_width, total)

    return tile


_run_tile = v.switch(
    [_tile(TALL, n + 1) for n in range(TALL_VECTORS)] + [_tile(1, n + 1) for n in range(FLAT_VECTORS)]
)


@compiled
def _list_live(
    live: Table, a: Floats, a_rows: Table, a_columns: Table, layout: Int, rows: Int, first: Int, last: Int
) -> Int:
    """List the k from `first` to `last` at which any of these rows of `a` is not zero."""
    count = 0
    if layout == ALONG_K:
        for k in range(first, last, LANES):
            merged = v.splat(0.0)
            for i in range(rows):
                merged = v.either(merged, v.load_some(a, a_rows[i] + k, last - k))
            count += v.list_nonzero(merged, k, v.at(live, count))
    elif rows == 1:
        row = v.at(a, a_rows[0])
        for k in range(first, last):
            live[count] = k
            count += row[a_columns[k]] != 0
    else:
        row = v.at(a, a_rows[0])
        for k in range(first, last):
            live[count] = k
            found = 0
            for i in range(0, TALL, LANES):
                found += v.count_nonzero(v.load_some(row, a_columns[k] + i, rows - i))
            count += found != 0
    return count


@compiled
def _density(a: Floats, a_rows: Table, rows: Int, a_columns: Table, depth: Int) -> float:
    """The share of `a` that is not zero, judged from a sample that is spread evenly over it."""
    found = 0
    for i in range(128):
        found += a[a_rows[i * rows >> 7] + a_columns[(i * 40503 & 65535) * depth >> 16]] != 0
    return found / 128


def product(
    out: Floats, out_rows: Table, start: Floats, start_moves: Int,
    a: Floats, a_rows: Table, a_columns: Table, layout: Int, b: Floats, b_rows: Table,
    rows: Int, depth: Int, width: Int, segments: Int, out_segment: Int, b_segment: Int,
    depth_block: Int, row_unit: Int, every_k: Table, scratch: Table, part: Int, parts: Int,
) -> None:  # fmt: skip
    """The product described above.

    Args:
        start: What to add to: laid out like `out` if `start_moves`, else a single row, such as a bias.
        segments: A row of `out` and of `b` may be several runs of `width`, as the rows of a window are.
        depth_block: How many k to take at a time, so that their rows of `b` stay in cache.
        row_unit: Threads share out the rows in multiples of this, or share out the columns if it is 0.
    """
    top, bottom = v.share(rows, row_unit, part, parts) if row_unit else (0, rows)
    left, right = (0, width) if row_unit else v.share(width, LANES, part, parts)
    vectors = (right - left + LANES - 1) // LANES
    if top == bottom or vectors == 0:
        return
    # Rough cycles for one value of `a`: skipping each zero in flat tiles, or only common zeros in tall ones.
    is_large = (bottom - top) * depth * vectors * segments > 8000
    density = _density(a, v.at(a_rows, top), bottom - top, a_columns, depth) if is_large else 1.0
    flat_cycles = (density + 5 / min(depth, depth_block)) * max(4, 1.2 * vectors) * segments
    flat_cycles += 0.2 if layout == ALONG_K else 1.5
    skips = density < 0.6 and layout != SCATTERED
    all_flat = flat_cycles < 0.5 * vectors * segments * (min(1.0, 0.2 + 1.5 * density) if skips else 1.0)

    for first in range(0, depth, depth_block):
        last, m = min(first + depth_block, depth), top
        while m < bottom:
            is_flat = all_flat or bottom - m <= TALL // 4
            height = 1 if is_flat else min(TALL, bottom - m)
            live, count = v.at(every_k, first), last - first
            if skips or all_flat or (is_flat and layout == ALONG_K):
                live, count = (
                    scratch,
                    _list_live(scratch, a, v.at(a_rows, m), a_columns, layout, height, first, last),
                )
            most, first_code = (FLAT_VECTORS, TALL_VECTORS - 1) if is_flat else (TALL_VECTORS, -1)
            # With nothing to add, a tile that adds to itself is already done.
            for segment in range(segments if count or not v.same(start, out) else 0):
                n, remaining = left, vectors
                while remaining:
                    taken = (
                        remaining
                        if remaining <= most
                        else most
                        if remaining >= 2 * most
                        else (remaining + 1) // 2
                    )
                    shift = segment * out_segment + n
                    arguments = (
                        v.at(out, shift), v.at(out_rows, m), v.at(start, shift), start_moves,
                        a, v.at(a_rows, m), a_columns, v.at(b, segment * b_segment + n), b_rows,
                        live, count, height, min(taken * LANES, right - n),
                    )  # fmt: skip
                    _run_tile(first_code + taken, arguments)
                    n, remaining = n + taken * LANES, remaining - taken
            m += height
        start, start_moves = out, 1


def transpose(out: Floats, x: Floats, rows: Int, columns: Int, part: Int, parts: Int) -> None:
    """`out[column, row] = x[row, column]`, a square of vectors at a time."""
    square, zipped = v.registers(), v.registers()
    first, last = v.share(columns, LANES, part, parts)
    for column in range(first, last, LANES):
        for row in range(0, rows, LANES):
            for i in range(LANES):
                square[i] = v.load_some(x, min(row + i, rows - 1) * columns + column, columns - column)
            for _ in range(_ZIPS):  # zipping the two halves together log2(LANES) times transposes a square
                for i in range(LANES // 2):
                    zipped[2 * i] = v.zip_low(square[i], square[i + LANES // 2])
                    zipped[2 * i + 1] = v.zip_high(square[i], square[i + LANES // 2])
                for i in range(LANES):
                    square[i] = zipped[i]
            for i in range(LANES):
                if column + i < columns:
                    v.store_some(out, (column + i) * rows + row, rows - row, square[i])


_ZIPS = LANES.bit_length() - 1
