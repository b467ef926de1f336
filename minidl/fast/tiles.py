"""The innermost loop of every product: a tile of the result, summed in registers."""

from typing import Any

from minidl.fast import vectors as v
from minidl.fast.vectors import LANES, REGISTERS, Floats, Int, Table, compiled

#: A tall tile is TALL rows by up to 3 vectors, which fills the registers. A flat one is one row.
TALL, TALL_VECTORS, FLAT_VECTORS = REGISTERS // 4, 3, 8


def _tile(height: int, count: int) -> Any:
    """For a tile of `count` vectors, of which the last may overlap the one before; or of less than one, if 0."""
    vectors, is_narrow = max(count, 1), count == 0

    @compiled
    def tile(
        out: Floats, out_rows: Table, start: Floats, start_moves: Int, a: Floats, a_rows: Table,
        a_columns: Table, b: Floats, b_rows: Table, live: Table, terms: Int, rows: Int, width: Int,
    ) -> None:  # fmt: skip
        sums, right, last = v.registers(), v.registers(), 0 if is_narrow else width - LANES
        for i in range(height * vectors):
            sums[i] = v.splat(0.0)
        index = 0
        while index < terms:
            k, index = live[index] if height == 1 else index, index + 1  # a tall tile is given shortened tables
            column, b_row = v.at(a, a_columns[k]), v.at(b, b_rows[k])
            for j in range(vectors - 1):
                right[j] = v.load(b_row, j * LANES)
            right[vectors - 1] = v.load_some(b_row, 0, width) if is_narrow else v.load(b_row, last)
            for i in range(height):
                left = v.splat(column[a_rows[min(i, rows - 1)]])
                for j in range(vectors):
                    sums[i * vectors + j] = v.multiply_add(left, right[j], sums[i * vectors + j])
        # Every load comes before any store, since vectors may overlap and rows may repeat.
        for i in range(height):
            source = v.at(start, out_rows[min(i, rows - 1)] * start_moves)
            for j in range(vectors):
                at = j * LANES if j < vectors - 1 else last
                before = v.load_some(source, 0, width) if is_narrow else v.load(source, at)
                sums[i * vectors + j] = v.add(sums[i * vectors + j], before)
        for i in range(height):
            target = v.at(out, out_rows[min(i, rows - 1)])
            for j in range(vectors):
                if is_narrow:
                    v.store_some(target, 0, width, sums[i])
                else:
                    v.store(target, j * LANES if j < vectors - 1 else last, sums[i * vectors + j])

    return tile


run_tile = v.switch([_tile(TALL, n) for n in range(TALL_VECTORS + 1)] + [_tile(1, n) for n in range(FLAT_VECTORS + 1)])


@compiled
def tile_width(remaining: Int, widest: Int) -> Int:
    """The last two tiles share evenly, as a thin one would leave the processor waiting."""
    if remaining <= widest:
        return remaining
    return min(widest, (remaining + 2 * LANES - 1) // (2 * LANES) * LANES)
