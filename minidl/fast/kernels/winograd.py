"""Convolutions of 3 x 3 by Winograd's method, which takes 16 multiplications for a square of four outputs, not 36.

With the matrices below, a square is `A' (B patch B' * G kernel G') A`, where the patch is the 4 x 4 inputs under it.
Over all patches and channels, each of the 16 terms is a matrix product. An output still depends on its window alone.
The gradients have the same form: any two of the three are spread into terms, and the third is collected from them.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from minidl.fast.kernels import pointers
from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import INT64, LANES, Floats, Int, Table, cases, compiled, instruction
from minidl.fast.kernels.pointers import at
from minidl.fast.kernels.tiles import TALL, TALL_VECTORS, add_tiles, tile_width

A = np.array([[1, 0], [1, 1], [1, -1], [0, 1]])
G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]])
IN_EVERY_OUTPUT = 5  # the term that A adds to all four, and so the one for the bias
#: The values that one term of `a`, `b` and `out` may have at a time. A power of two would crowd the cache.
TERM = 13_136
#: The bits of `edges`: a square's last row or column is outside the image, or no square is above it or left of it.
NO_BOTTOM, NO_RIGHT, TOPMOST, LEFTMOST = 1, 2, 4, 8


class Squares(NamedTuple):
    """A matrix whose entries are squares of values. It has a row for each start, and a column for each channel."""

    values: Floats
    starts: Table
    edges: Table
    side: Int  # 2 for outputs, 3 for a kernel, 4 for inputs
    down: Int  # the strides within a square
    across: Int
    ahead: Int  # how far on the values are that will soon be needed


class Size(NamedTuple):
    height: Int
    depth: Int
    width: Int


def _between(b: Any, matrix: np.ndarray, square: list[Any]) -> list[Any]:
    """`matrix @ square @ matrix.T`, for a square of vectors that is listed row by row."""

    def dot(factors: np.ndarray, vectors: Any) -> Any:
        pairs = zip(factors, vectors, strict=True)
        return functools.reduce(b.fadd, [b.fmul(v.constant(factor), vector) for factor, vector in pairs if factor])

    for _ in range(2):
        rows = [*itertools.batched(square, matrix.shape[1], strict=True)]
        square = [dot(factors, row) for factors in matrix for row in rows]
    return square


@instruction
def _convert_square(
    b: Any, case: Int, terms: Floats, square: Floats, down: Int, across: Int, ahead: Int, edges: Int, lanes: Int
) -> None:
    def unless(bits: int, count: Any) -> Any:
        """No lanes, if the square has all of these bits."""
        has_all = b.icmp_signed("==", b.and_(edges, INT64(bits)), INT64(bits))
        return b.select(has_all, INT64(0), count) if bits else count

    for collects, matrix in cases(b, case, [*itertools.product([False, True], [A, G, B])]):
        last, of_terms = matrix.shape[1] - 1, [INT64(term * TERM) for term in range(16)]
        pixels = [*itertools.product(range(last + 1), repeat=2)]
        places = [b.add(b.mul(down, INT64(i)), b.mul(across, INT64(j))) for i, j in pixels]
        counts = [unless(NO_BOTTOM * (i == last), unless(NO_RIGHT * (j == last), lanes)) for i, j in pixels]
        for place in places:
            v.prefetch.emit(b, b.gep(square, [ahead]), place)
        if not collects:
            values = [v.load_some.emit(b, square, *each) for each in zip(places, counts, strict=True)]
            for place, term in zip(of_terms, _between(b, matrix, values), strict=True):
                v.store.emit(b, terms, place, term)
            continue
        values = _between(b, matrix.T, [v.load.emit(b, terms, place) for place in of_terms])
        for (i, j), place, count, value in zip(pixels, places, counts, values, strict=True):
            if matrix is B and (is_first := TOPMOST * (i < 2) + LEFTMOST * (j < 2)):  # it overlaps earlier patches
                value = b.fadd(value, v.load_some.emit(b, square, place, unless(is_first, count)))
            v.store_some.emit(b, square, place, count, value)


@compiled
def _convert(terms: Floats, pitches: Table, x: Squares, rows: Any, columns: Any, collects: bool) -> None:
    """Spread these ranges of `x` into terms, or collect them from terms."""
    case = 3 * collects + x.side - 2
    for i, row in enumerate(rows):
        for j in range(0, len(columns), LANES):
            place, square = at(terms, pitches[i] + j), at(x.values, x.starts[row] + columns.start + j)
            _convert_square(case, place, square, x.down, x.across, x.ahead, x.edges[row], len(columns) - j)


def winograd(
    out: Squares, a: Squares, b: Squares, size: Size, block: Size, pieces: Int, bias: Floats, zeros: Floats,
    row_unit: Int, in_turn: Table, a_pitches: Table, pitches: Table, scratch: Floats, part: Int, parts: Int,
) -> None:  # fmt: skip
    """`out = a @ b + bias`, term by term. For kernels, `a` is transposed, and each of `pieces` of the depth gives one.

    Threads share out the pieces, or else the rows in multiples of `row_unit`, or the columns if that is 0.
    """
    height, depth, width = size
    first_piece, last_piece, is_transposed, held = 0, pieces, out.side == 3, (-1, -1)
    if pieces % parts == 0 or pieces > max(width // LANES, 1):
        (first_piece, last_piece), part, parts = pointers.share(pieces, 1, part, parts), 0, 1
    top, bottom = pointers.share(height, row_unit, part, parts) if row_unit else (0, height)
    left, right = (0, width) if row_unit else pointers.share(width, LANES, part, parts)
    sums, b_terms = scratch, at(scratch, block.height * block.width)
    a_terms = at(b_terms, block.depth * block.width)
    a_rows, a_columns = (in_turn, a_pitches) if is_transposed else (a_pitches, in_turn)
    for piece in range(first_piece, last_piece):
        first, last = pointers.share(depth, 1, piece, pieces)
        for m in range(top, bottom, block.height):
            for n in range(left, right, block.width):
                rows, columns = range(m, min(m + block.height, bottom)), range(n, min(n + block.width, right))
                for k in range(first, last, block.depth):
                    inner = range(k, min(k + block.depth, last))
                    squares, channels = (inner, rows) if is_transposed else (rows, inner)
                    _convert(a_terms, a_pitches, a, squares, channels, False)
                    if held != (k, n):
                        _convert(b_terms, pitches, b, inner, columns, False)
                    held = k, n
                    for term in range(16):
                        done = 0
                        while done < len(columns):
                            taken, shift = tile_width(len(columns) - done, TALL_VECTORS * LANES), term * TERM + done
                            start = at(bias, n + done) if term == IN_EVERY_OUTPUT else zeros
                            add_tiles(
                                at(sums, shift), pitches, at(sums, shift) if k > first else start, int(k > first),
                                at(a_terms, term * TERM), a_rows, a_columns, at(b_terms, shift), pitches, in_turn,
                                len(inner), len(rows), len(rows) + TALL, taken, False, b_terms, pitches, 0,
                            )  # fmt: skip
                            done += taken
                _convert(sums, pitches, out, range(piece * height + m, piece * height + rows.stop), columns, True)
