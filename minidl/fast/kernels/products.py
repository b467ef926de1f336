"""One kernel for every matrix product and convolution.

    out[out.rows[m] + n] = start + sum over k of  a[a.rows[m] + a.columns[k]] * b[b.rows[k] + n]

The tables make `a` a matrix, its transpose, or the windows of some images, without a copy. The rows of `a` go
in bands and the columns of `b` in panels. Where it pays, a band is one tile, which skips the k at which it has zeros.
"""

from typing import NamedTuple

from minidl.fast.kernels import pointers, skipping
from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import LANES, Floats, Int, Table, compiled, inlined
from minidl.fast.kernels.pointers import at
from minidl.fast.kernels.skipping import ALONG_K, ALONG_M, SCATTERED
from minidl.fast.kernels.tiles import FLAT_VECTORS, TALL, TALL_VECTORS, add_tiles, tile_width

MOST_DEPTH, BLOCK_VALUES = 512, 100_000  # how much of `b` to work on at a time
LARGE = 4 * BLOCK_VALUES  # such a `b` is not in the cache
_PANEL, _STRIP = TALL_VECTORS * LANES, 3 * TALL  # how many columns of `b`, and rows of `a`, are packed side by side
_PANEL_LINES = (_PANEL + 30) // 16  # of the cache, in each of its rows, wherever they start
_BAND = 192  # the rows of `a` that meet one panel of `b` before the next; twice as many if they are short
# In the scratch memory: the list of k, six tables, a packed band of `a`, and packed panels of `b`.
_A_LIVE, _B_LIVE, _A_ROWS, _A_TABLE, _B_TABLE, _LINES, _PACKED_A = ((MOST_DEPTH + 80) * i for i in range(1, 8))
_PACKED_B = _PACKED_A + _BAND * (MOST_DEPTH + 8)
SCRATCH_VALUES = _PACKED_B + BLOCK_VALUES + 2 * _PANEL * MOST_DEPTH


class Result(NamedTuple):
    values: Floats
    rows: Table = None
    segment: Int = None  # how far apart the segments of a row are
    tallest: Int = None  # how many neighbouring rows are sure not to overlap


class Left(NamedTuple):
    values: Floats
    rows: Table
    columns: Table
    layout: Int = SCATTERED
    starts: Table = None  # of each matrix in the stack


class Right(NamedTuple):
    values: Floats
    rows: Table = None
    segment: Int = None
    starts: Table = None
    # The runs that must be found finite before a zero of `a` is dropped, as 0 * NaN is NaN.
    checked_starts: Table = None
    checked_runs: Int = None
    checked_length: Int = None


class Size(NamedTuple):
    matrices: Int
    rows: Int
    depth: Int
    width: Int
    segments: Int  # a row of `out` and of `b` may be several runs of `width`, as the rows of a window are


@compiled
def _pack_panel(packed: Floats, b: Floats, b_rows: Table, count: Int, width: Int) -> None:
    """Bring `count` rows of `b` together. They are a vector wide at least, and the last vector may overlap."""
    for k in range(count):
        for i in range(TALL_VECTORS):
            column = min(i * LANES, width - LANES)
            v.store(packed, k * _PANEL + column, v.load(b, b_rows[k] + column))


@compiled
def _pack_band(packed: Floats, pitch: Int, a: Floats, a_columns: Table, count: Int, rows: Int) -> None:
    """Cut a transposed `a` into strips, `pitch` apart. Each k overwrites what was too much of the one before."""
    for k in range(count):
        source, target, left = at(a, a_columns[k]), at(packed, k * _STRIP), rows
        for i in range(0, rows, 16):  # a layer's input has left the cache by the backward pass
            v.prefetch(a, a_columns[min(k + 8, count - 1)] + i)
        while left > 0:
            for i in range(0, _STRIP, LANES):
                v.store(target, i, v.load(source, i) if left >= _STRIP + LANES else v.load_some(source, i, left - i))
            source, target, left = at(source, _STRIP), at(target, pitch), left - _STRIP


@inlined
def _multiply(
    matrix: Int, out: Result, a: Left, b: Right, size: Size, start: Floats, start_moves: Int,
    depth_block: Int, row_unit: Int, every_k: Table, scratch: Floats, part: Int, parts: Int,
) -> None:  # fmt: skip
    _, rows, depth, width, segments = size
    a_values, b_values = at(a.values, a.starts[matrix]), at(b.values, b.starts[matrix])
    target, start = at(out.values, matrix * rows * width), at(start, matrix * rows * width * start_moves)
    top, bottom = pointers.share(rows, row_unit, part, parts) if row_unit else (0, rows)
    left, right = (0, width) if row_unit else pointers.share(width, LANES, part, parts)
    share = right - left
    # All threads choose alike, since the tiles' height sets the order in which overlapping rows of `out` add up.
    skips, all_flat = skipping.choice(a_values, a.rows, a.columns, a.layout, rows, depth, depth_block, share, segments)
    if skips and not skipping.is_finite(b_values, b.checked_starts, b.checked_runs, b.checked_length):
        skips = all_flat = False
    # Rows that lie far apart crowd each other out of the cache, so what will be read often is packed first.
    packs_a = not all_flat and a.layout == ALONG_M and rows >= 64 and depth > 32
    packs_a = packs_a and share > (_PANEL if (a.columns[1] - a.columns[0]) % 256 == 0 else 8 * LANES)
    packs_b = not all_flat and segments == 1 and share > 8 * LANES
    packs_b = packs_b and bottom - top >= (3 if width % 512 == 0 and depth_block > 2 * LANES else 12) * TALL
    is_far = depth * width > LARGE and segments == 1 and not skips and depth_block > 2 * LANES
    lists, packed_a, tile = pointers.table(scratch), at(scratch, _PACKED_A), min(out.tallest, TALL)
    band = _BAND * (2 if 2 * depth_block <= MOST_DEPTH else 1) // tile * tile
    columns = BLOCK_VALUES // (depth_block * _PANEL) * _PANEL if skips or is_far else width
    strip_pitch = (depth_block + 4) * _STRIP
    tall_rows = rows - rows % TALL if rows % TALL <= TALL // 4 and rows < 3 * TALL else rows  # a few more go flat
    for k in range(depth_block if packs_a or packs_b else 0):
        lists[_A_TABLE + k], lists[_B_TABLE + k] = k * _STRIP, k * _PANEL
    for i in range(min(band, bottom - top) if packs_a else 0):
        lists[_A_ROWS + i] = i // _STRIP * strip_pitch + i % _STRIP
    # While the tiles work on a panel of `b`, each fetches its share of the next, a line at each k. That pays if `b` is
    # far, and in a weight's gradient, which is added to memory that has long been out of use.
    fetches = is_far or (packs_a and not skips and segments == 1)
    pitch = b.rows[1] - b.rows[0] if fetches else 0
    fetched_rows = -(-depth_block * TALL // max(min(band, bottom - top), TALL))
    for k in range(depth_block if fetches else 0):
        row, line = divmod(k * min(fetched_rows * _PANEL_LINES, depth_block) // depth_block, _PANEL_LINES)
        lists[_LINES + k] = row * pitch + line * 16

    for first in range(0, depth, depth_block):
        count, low = min(depth_block, depth - first), left
        while low < right:
            high, m = right if right - low < columns + 2 * _PANEL else low + columns, top
            while m < bottom:
                # Bands begin at the same rows on any number of threads, which fixes the order of overlapping rows.
                band_top, band_end = max(m - m % band, top), min(m - m % band + band, bottom)
                is_flat, live, terms = all_flat or m >= tall_rows, every_k, count
                height = 1 if is_flat else min(tile if skips else band, min(band_end, tall_rows) - m)
                x, x_rows, x_columns = a_values, at(a.rows, m), at(a.columns, first)
                y_rows = at(lists, _B_TABLE) if packs_b else at(b.rows, first)
                if packs_a:
                    if m == band_top:
                        _pack_band(packed_a, strip_pitch, at(a_values, a.rows[m]), x_columns, count, band_end - m)
                    x, x_rows, x_columns = packed_a, at(lists, _A_ROWS + m - band_top), at(lists, _A_TABLE)
                if skips or (is_flat and a.layout == ALONG_K and not b.checked_runs):
                    live, terms = lists, skipping.list_live(lists, x, x_rows, x_columns, a.layout, height, count)
                    if not is_flat:
                        for i in range(terms):
                            lists[_A_LIVE + i], lists[_B_LIVE + i] = x_columns[live[i]], y_rows[live[i]]
                        x_columns, y_rows = at(lists, _A_LIVE), at(lists, _B_LIVE)
                packs_now = packs_b and (m == top or not skips)  # tiles that skip come back to the same panels
                adds_nothing = terms == 0 and pointers.same(start, target) and not packs_now
                for segment in range(0 if adds_nothing else segments):
                    n, panel = low, at(scratch, _PACKED_B)
                    while n < high:
                        taken = tile_width(high - n, FLAT_VECTORS * LANES if is_flat else _PANEL)
                        shift, y = segment * out.segment + n, at(b_values, segment * b.segment + n)
                        if packs_now:
                            _pack_panel(panel, y, at(b.rows, first), count, taken)
                        coming = at(y, b.rows[first] + (taken if n + taken < right else count * pitch + left - n))
                        add_tiles(
                            at(target, shift), at(out.rows, m), at(start, shift), start_moves, x, x_rows, x_columns,
                            panel if packs_b else y, y_rows, live, terms, height, out.tallest, taken, is_flat,
                            coming, at(lists, _LINES), fetched_rows * pitch,
                        )  # fmt: skip
                        n, panel = n + taken, at(panel, count * _PANEL * skips)
                m += height
            low = high
        start, start_moves = target, 1


def product(
    out: Result, a: Left, b: Right, size: Size, start: Floats, start_moves: Int,
    depth_block: Int, row_unit: Int, every_k: Table, scratch: Floats, part: Int, parts: Int,
) -> None:  # fmt: skip
    """The product described above, for each of a stack of matrices.

    Args:
        start: What to add to: laid out like `out` if `start_moves`, else a single row, such as a bias.
        depth_block: How many k to take at a time, so that their rows of `b` stay in cache.
        row_unit: Threads share out the rows in multiples of this, or share out the columns if it is 0.
    """
    first, last = 0, size.matrices
    if size.matrices >= 4 * parts or size.matrices % parts == 0:  # then threads take whole matrices
        (first, last), part, parts = pointers.share(size.matrices, 1, part, parts), 0, 1
    for matrix in range(first, last):
        _multiply(matrix, out, a, b, size, start, start_moves, depth_block, row_unit, every_k, scratch, part, parts)
