"""One kernel for every matrix product and convolution.

    out[out_rows[m] + n] = start + sum over k of  a[a_rows[m] + a_columns[k]] * b[b_rows[k] + n]

The tables make `a` a matrix, its transpose, or the windows of some images, without a copy. The sum runs over
a list of k, from which those where `a` is zero are dropped when that pays. Dropping them changes no bit,
so long as `b` is finite.
"""

from typing import Any

from minidl.fast import vectors as v
from minidl.fast.vectors import LANES, REGISTERS, Floats, Int, Table, compiled

#: A tall tile of `out` is TALL rows by up to 3 vectors, which fills the registers. A flat one is one row.
TALL, TALL_VECTORS, FLAT_VECTORS = REGISTERS // 4, 3, 8
MOST_DEPTH = 512
# Which way `a` is contiguous, and so how quickly its zeros can be found.
SCATTERED, ALONG_K, ALONG_M = 0, 1, 2
_ZIPS = LANES.bit_length() - 1


def _tile(height: int, vectors: int) -> Any:
    last = vectors - 1

    @compiled
    def tile(
        out: Floats, out_rows: Table, start: Floats, start_moves: Int, a: Floats, a_rows: Table,
        a_columns: Table, b: Floats, b_rows: Table, live: Table, end: Int, rows: Int, width: Int,
    ) -> None:  # fmt: skip
        sums, right, last_width = v.registers(), v.registers(), width - last * LANES
        for i in range(height * vectors):
            sums[i] = v.splat(0.0)
        index = 0
        while live[index] < end:  # not a counted loop, which LLVM would unroll until registers spill
            k, index = live[index], index + 1
            column, b_row = v.at(a, a_columns[k]), v.at(b, b_rows[k])
            for j in range(last):
                right[j] = v.load(b_row, j * LANES)
            right[last] = v.load_some(b_row, last * LANES, last_width)
            for i in range(height):
                left = v.splat(column[a_rows[min(i, rows - 1)]])
                for j in range(vectors):
                    sums[i * vectors + j] = v.multiply_add(left, right[j], sums[i * vectors + j])
        # Every load comes before any store, which would stall a load of the same cache line.
        for i in range(height):
            source = v.at(start, out_rows[min(i, rows - 1)] * start_moves)
            for j in range(vectors):
                before = v.load_some(source, j * LANES, last_width if j == last else LANES)
                sums[i * vectors + j] = v.add(sums[i * vectors + j], before)
        for i in range(height):
            target = v.at(out, out_rows[min(i, rows - 1)])
            for j in range(vectors):
                v.store_some(target, j * LANES, last_width if j == last else LANES, sums[i * vectors + j])

    return tile


_run_tile = v.switch([_tile(TALL, n + 1) for n in range(TALL_VECTORS)] + [_tile(1, n + 1) for n in range(FLAT_VECTORS)])


@compiled
def _list_live(
    live: Table, a: Floats, a_rows: Table, a_columns: Table, layout: Int, rows: Int, first: Int, end: Int
) -> None:
    """List the k from `first` up to `end` at which any of these rows of `a` is not zero, and then `end`."""
    count, row = 0, v.at(a, a_rows[0])
    if layout == ALONG_K:
        for k in range(first, end, LANES):
            merged = v.load_some(row, k, end - k)
            for i in range(1, TALL if rows > 1 else 1):
                merged = v.either(merged, v.load_some(a, a_rows[min(i, rows - 1)] + k, end - k))
            count += v.list_nonzero(merged, k, v.at(live, count))
    elif rows == 1:
        for k in range(first, end):
            live[count] = k
            count += row[a_columns[k]] != 0
    else:
        for k in range(first, end):
            live[count], found = k, 0
            for i in range(0, TALL, LANES):
                found += v.count_nonzero(v.load_some(row, a_columns[k] + i, rows - i))
            count += found != 0
    live[count] = end


@compiled
def _densities(a: Floats, a_rows: Table, rows: Int, a_columns: Table, depth: Int) -> tuple[float, float]:
    """The share of k that would be live in a flat tile and in a tall one, from an evenly spread sample."""
    flat = tall = 0
    for sample in range(32):
        top, column, found = sample * rows >> 5, v.at(a, a_columns[(sample * 40503 & 65535) * depth >> 16]), 0
        for i in range(TALL):
            found += column[a_rows[min(top + i, rows - 1)]] != 0
        flat, tall = flat + found, tall + (found > 0)
    return flat / (32 * TALL), tall / 32


@compiled
def _is_finite(x: Floats, starts: Table, runs: Int, length: Int) -> bool:
    found, whole = v.splat(0.0), length - length % LANES
    for run in range(runs):
        for i in range(starts[run], starts[run] + whole, LANES):
            found = v.either(found, v.subtract(v.load(x, i), v.load(x, i)))
        rest = v.load_some(x, starts[run] + whole, length - whole)
        found = v.either(found, v.subtract(rest, rest))
    return v.count_nonzero(found) == 0


@v.inlined
def _multiply(
    out: Floats, out_rows: Table, start: Floats, start_moves: Int,
    a: Floats, a_rows: Table, a_columns: Table, layout: Int, b: Floats, b_rows: Table, checked: tuple[Table, Int, Int],
    rows: Int, depth: Int, width: Int, segments: Int, out_segment: Int, b_segment: Int,
    depth_block: Int, row_unit: Int, tallest: Int, every_k: Table, scratch: Table, part: Int, parts: Int,
) -> None:  # fmt: skip
    top, bottom = v.share(rows, row_unit, part, parts) if row_unit else (0, rows)
    left, right = (0, width) if row_unit else v.share(width, LANES, part, parts)
    vectors = (right - left + LANES - 1) // LANES
    skips, all_flat = False, False
    if (bottom - top) * depth * vectors * segments > 10_000:
        # Compare the cycles for one value of `a`, as measured roughly on one processor.
        flat_share, tall_share = _densities(a, v.at(a_rows, top), bottom - top, a_columns, depth)
        tall_cycles, flat_cycles = 0.55 * vectors * segments, max(4, 1.2 * vectors) * segments
        skipping_cycles = tall_cycles * tall_share + (0.1 if layout == ALONG_K else 0.3)
        skips = layout != SCATTERED and skipping_cycles < tall_cycles
        flat_cycles = flat_cycles * (flat_share + 4 / depth_block) + (0.2 if layout == ALONG_K else 1.5)
        all_flat = flat_cycles < (skipping_cycles if skips else tall_cycles)
        if (skips or all_flat) and not _is_finite(b, checked[0], checked[1], checked[2]):
            skips = all_flat = False

    for first in range(0, depth if vectors else 0, depth_block):
        end, m = min(first + depth_block, depth), top
        while m < bottom:
            is_flat = all_flat or bottom - m <= TALL // 4
            height, live = 1 if is_flat else min(tallest, bottom - m), v.at(every_k, first)
            if skips or all_flat or (is_flat and layout == ALONG_K and not checked[1]):
                live = scratch
                _list_live(live, a, v.at(a_rows, m), a_columns, layout, height, first, end)
            most, first_tile = (FLAT_VECTORS, TALL_VECTORS - 1) if is_flat else (TALL_VECTORS, -1)
            is_done = live[0] == end and v.same(start, out)  # it would add nothing to itself
            for segment in range(0 if is_done else segments):
                n, remaining = left, vectors
                while remaining:
                    # The last two tiles share evenly, as a thin one would leave the processor waiting.
                    taken = (remaining + 1) // 2 if most < remaining < 2 * most else min(remaining, most)
                    shift = segment * out_segment + n
                    arguments = (
                        v.at(out, shift), v.at(out_rows, m), v.at(start, shift), start_moves,
                        a, v.at(a_rows, m), a_columns, v.at(b, segment * b_segment + n), b_rows,
                        live, end, height, min(taken * LANES, right - n),
                    )  # fmt: skip
                    _run_tile(first_tile + taken, arguments)
                    n, remaining = n + taken * LANES, remaining - taken
            m += height
        start, start_moves = out, 1


def product(
    out: Floats, out_rows: Table, start: Floats, start_moves: Int,
    a: Floats, a_rows: Table, a_columns: Table, layout: Int, b: Floats, b_rows: Table,
    checked_starts: Table, checked_runs: Int, checked_length: Int, matrices: Int, a_starts: Table, b_starts: Table,
    rows: Int, depth: Int, width: Int, segments: Int, out_segment: Int, b_segment: Int,
    depth_block: Int, row_unit: Int, tallest: Int, every_k: Table, scratch: Table, part: Int, parts: Int,
) -> None:  # fmt: skip
    """The product described above, for each of a stack of `matrices`, which begin at `a_starts` and `b_starts`.

    Args:
        start: What to add to: laid out like `out` if `start_moves`, else a single row, such as a bias.
        checked_starts: Runs of `b` that must be found finite before a zero is dropped, as 0 * NaN is NaN.
        segments: A row of `out` and of `b` may be several runs of `width`, as the rows of a window are.
        depth_block: How many k to take at a time, so that their rows of `b` stay in cache.
        row_unit: Threads share out the rows in multiples of this, or share out the columns if it is 0.
        tallest: How many neighbouring rows of `out` are sure not to overlap, up to TALL.
    """
    first, last = 0, matrices
    if matrices >= 4 * parts or matrices % parts == 0:  # then threads take whole matrices
        (first, last), part, parts = v.share(matrices, 1, part, parts), 0, 1
    for i in range(first, last):
        _multiply(
            v.at(out, i * rows * width), out_rows, v.at(start, i * rows * width * start_moves), start_moves,
            v.at(a, a_starts[i]), a_rows, a_columns, layout, v.at(b, b_starts[i]), b_rows,
            (checked_starts, checked_runs, checked_length), rows, depth, width, segments, out_segment, b_segment,
            depth_block, row_unit, tallest, every_k, scratch, part, parts,
        )  # fmt: skip


def transpose(
    out: Floats, x: Floats, starts: Table, matrices: Int, rows: Int, columns: Int, pitch: Int, part: Int, parts: Int
) -> None:
    """`out[matrix, column, row] = x[starts[matrix] + row * pitch + column]`, a square of vectors at a time."""
    square, zipped, strips = v.registers(), v.registers(), (columns + LANES - 1) // LANES
    for strip in range(*v.share(matrices * strips, 1, part, parts)):
        matrix, column = strip // strips, strip % strips * LANES
        source, target = v.at(x, starts[matrix] + column), v.at(out, (matrix * columns + column) * rows)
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
