"""Finding the zeros in the left side of a product. Skipping them changes no bit, so long as the right is finite."""

from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import LANES, Floats, Int, Table, compiled
from minidl.fast.kernels.pointers import at
from minidl.fast.kernels.tiles import TALL

# Which way `a` is contiguous, and so how quickly its zeros can be found.
SCATTERED, ALONG_K, ALONG_M = 0, 1, 2


@compiled
def list_live(live: Table, a: Floats, a_rows: Table, a_columns: Table, layout: Int, rows: Int, depth: Int) -> Int:
    """List the k at which any of these rows of `a` is not zero, and count them."""
    count, row = 0, at(a, a_rows[0])
    if layout == ALONG_K:
        for k in range(0, depth, LANES):
            merged = v.load_some(row, a_columns[0] + k, depth - k)
            for i in range(1, TALL if rows > 1 else 1):
                merged = v.either(merged, v.load_some(a, a_rows[min(i, rows - 1)] + a_columns[0] + k, depth - k))
            count += v.list_nonzero(merged, k, at(live, count))
    elif rows == 1:
        for k in range(depth):
            live[count] = k
            count += row[a_columns[k]] != 0
    else:
        for k in range(depth):
            live[count], found = k, 0
            for i in range(0, TALL, LANES):
                found += v.count_nonzero(v.load_some(row, a_columns[k] + i, rows - i))
            count += found != 0
    return count


@compiled
def _densities(a: Floats, a_rows: Table, rows: Int, a_columns: Table, depth: Int) -> tuple[float, float]:
    """The share of k that would be live in a flat tile and in a tall one, from an evenly spread sample."""
    flat = tall = 0
    for sample in range(32):
        top, column, found = sample * rows >> 5, at(a, a_columns[(sample * 40503 & 65535) * depth >> 16]), 0
        for i in range(TALL):
            found += column[a_rows[min(top + i, rows - 1)]] != 0
        flat, tall = flat + found, tall + (found > 0)
    return flat / (32 * TALL), tall / 32


@compiled
def is_finite(x: Floats, starts: Table, runs: Int, length: Int) -> bool:
    found, whole = v.splat(0.0), length - length % LANES
    for run in range(runs):
        for i in range(starts[run], starts[run] + whole, LANES):
            found = v.either(found, v.subtract(v.load(x, i), v.load(x, i)))
        rest = v.load_some(x, starts[run] + whole, length - whole)
        found = v.either(found, v.subtract(rest, rest))
    return v.count_nonzero(found) == 0


@compiled
def choice(
    a: Floats, a_rows: Table, a_columns: Table, layout: Int, rows: Int, depth: Int, depth_block: Int, width: Int,
    segments: Int,
) -> tuple[bool, bool]:  # fmt: skip
    """Whether to drop zeros, and whether with flat tiles, by the cycles for one value of `a` on one processor."""
    vectors = (width + LANES - 1) // LANES
    if rows * depth * vectors * segments <= 10_000:
        return False, False
    flat_share, tall_share = _densities(a, a_rows, rows, a_columns, depth)
    tall_cycles = 0.55 * vectors * segments
    to_list = (0.1 if layout == ALONG_K else 0.5) + 20 / min(depth, depth_block)
    skipping_cycles = (tall_cycles + 0.3) * tall_share + to_list
    skips = layout != SCATTERED and skipping_cycles < tall_cycles
    to_list = 0.2 if layout == ALONG_K else 1.5
    flat_cycles = max(4, 1.2 * vectors) * segments * (flat_share + 4 / depth_block) + to_list
    all_flat = flat_cycles < (skipping_cycles if skips else tall_cycles)
    return skips or all_flat, all_flat
