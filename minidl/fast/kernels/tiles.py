"""The innermost loop of every product: a tile of the result, summed in registers.

It is written as LLVM instructions, with Python's loops spelling out each register, because numba would take
several seconds over that for all the tiles' sizes.
"""

from typing import Any

from numba.core import cgutils

from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import (
    INT64,
    LANES,
    REGISTERS,
    Floats,
    Int,
    Table,
    cases,
    compiled,
    inlined,
    instruction,
    new_function,
    rolled_loop,
)

#: A tall tile is TALL rows by up to 3 vectors, which fills the registers. A flat one is one row.
TALL, TALL_VECTORS, FLAT_VECTORS = REGISTERS // 4, 3, 8
#: With few registers, two vectors need more rows to keep the processor busy.
TALLER = max(TALL, 6)
#: Each tile's height, and its vectors, of which the last may overlap the one before. 0 is less than one vector.
SIZES = [(TALL, n) for n in range(TALL_VECTORS + 1)] + [(1, n) for n in range(FLAT_VECTORS + 1)] + [(TALLER, 2)]
_FIRST_FLAT, _TALLER = TALL_VECTORS + 1, len(SIZES) - 1
#: After those come the two that do most of the work, in a form that also fetches what is needed next.
_KINDS = [*SIZES, (TALLER, 2, True), (TALL, TALL_VECTORS, True)]


def _write_tiles(ir: Any, height: int, vectors: int, fetches: bool = False) -> None:
    """The function for tiles of one size. A flat one takes its k from `live`, a tall one in turn."""
    out, out_rows, start, start_moves, a, a_rows, a_columns, b, b_rows, live, terms, *rest = ir.function.args
    top, bottom, step, width, coming, lines, coming_step = rest
    columns = [INT64(j * LANES) if j < vectors - 1 else ir.sub(width, INT64(LANES)) for j in range(vectors)]

    def row_of(array: Any, table: Any, index: Any, scale: Any = None) -> Any:
        offset = ir.sext(ir.load(ir.gep(table, [index])), INT64)
        return ir.gep(array, [ir.mul(offset, scale) if scale else offset])

    def load(row: Any) -> list[Any]:
        return [v.load.emit(ir, row, at) for at in columns] or [v.load_some.emit(ir, row, INT64(0), width)]

    with rolled_loop(ir, top, bottom, step) as first:
        numbers = [ir.add(first, INT64(i)) for i in range(height)]
        if height == TALL:  # where there are too few rows, the first stands in for the others
            end = ir.select(ir.icmp_signed("<", end := ir.add(first, step), bottom), end, bottom)
            numbers = [ir.select(ir.icmp_signed("<", number, end), number, first) for number in numbers]
        lefts = [row_of(a, a_rows, number) for number in numbers]
        for number in numbers if fetches else ():  # where the results go is then seldom in the cache either
            for column in columns:
                v.prefetch_to_write(ir, row_of(out, out_rows, number), column)
        sums = [[cgutils.alloca_once_value(ir, v.ZEROS) for _ in columns or [0]] for _ in numbers]
        ahead = ir.gep(coming, [ir.mul(ir.udiv(first, INT64(TALL)), coming_step)])
        with rolled_loop(ir, INT64(0), terms, INT64(1)) as index:
            k = ir.load(ir.gep(live, [index])) if height == 1 else index
            right = load(row_of(b, b_rows, k))
            if fetches:
                v.prefetch.emit(ir, row_of(ahead, lines, k), INT64(0))
            for left, totals in zip(lefts, sums, strict=True):
                factor = v.splat.emit(ir, ir.load(row_of(left, a_columns, k)))
                for vector, total in zip(right, totals, strict=True):
                    result = v.multiply_add.emit(ir, factor, vector, ir.load(total))
                    ir.store(v.pinned(ir, result) if height * vectors > REGISTERS // 2 else result, total)
        # Every load comes before any store, since vectors may overlap, and rows may repeat.
        befores = [load(row_of(start, out_rows, number, start_moves)) for number in numbers]
        targets = [row_of(out, out_rows, number) for number in numbers]
        for target, totals, before in zip(targets, sums, befores, strict=True):
            results = [ir.fadd(ir.load(total), each) for total, each in zip(totals, before, strict=True)]
            for at, result in zip(columns, results, strict=False):
                v.store.emit(ir, target, at, result)
            if not columns:
                v.store_some.emit(ir, target, INT64(0), width, results[0])
    ir.ret_void()


@instruction
def _add_alike(
    ir: Any, size: Int, out: Floats, out_rows: Table, start: Floats, start_moves: Int, a: Floats, a_rows: Table,
    a_columns: Table, b: Floats, b_rows: Table, live: Table, terms: Int, top: Int, bottom: Int, step: Int, width: Int,
    coming: Floats, lines: Table, coming_step: Int,
) -> None:  # fmt: skip
    """Tiles of `_KINDS[size]`, one for each `step` rows. Each size is a function, with all the registers to itself."""
    given = out, out_rows, start, start_moves, a, a_rows, a_columns, b, b_rows, live, terms, top, bottom, step, width
    fetching = coming, lines, coming_step
    for kind in cases(ir, size, _KINDS):
        _write_tiles(inner := new_function(ir.module, "tiles", [each.type for each in given + fetching]), *kind)
        inner.function.linkage = "internal"
        ir.call(inner.function, given + fetching)


@inlined
def add_tiles(
    out: Floats, out_rows: Table, start: Floats, start_moves: Int, a: Floats, a_rows: Table, a_columns: Table,
    b: Floats, b_rows: Table, live: Table, terms: Int, rows: Int, tallest: Int, width: Int, is_flat: bool,
    coming: Floats, lines: Table, coming_step: Int,
) -> None:  # fmt: skip
    """`out = start + a @ b` for one tile's width of these rows. Each tile reads the same `b`, which stays in cache.

    Unless `coming_step` is 0, the largest tiles fetch `coming + lines[k]`, each of them that much further on.
    """
    vectors, top = (width + LANES - 1) // LANES if width >= LANES else 0, 0
    while top < rows:
        size, bottom, step = vectors + _FIRST_FLAT * is_flat, rows, min(tallest, TALL)
        if vectors == 2 and tallest >= TALLER and rows - top >= 2 * TALLER:
            size, bottom, step = _TALLER + (coming_step != 0), rows - rows % (2 * TALLER), TALLER
        elif size == TALL_VECTORS and coming_step:
            size = _TALLER + 2
        _add_alike(
            size, out, out_rows, start, start_moves, a, a_rows, a_columns, b, b_rows, live, terms,
            top, bottom, step, width, coming, lines, coming_step,
        )  # fmt: skip
        top = bottom


@compiled
def tile_width(remaining: Int, widest: Int) -> Int:
    """The last two tiles share evenly, as a thin one would leave the processor waiting."""
    if remaining <= widest:
        return remaining
    return min(widest, (remaining + 2 * LANES - 1) // (2 * LANES) * LANES)
