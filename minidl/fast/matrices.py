"""Recording matrix products."""

from typing import Any

import numpy as np

from minidl.fast import products, skipping
from minidl.fast.compiling import LANES
from minidl.fast.machine import ABSOLUTE, SCRATCH
from minidl.fast.memory import Buffer, Place, layout, offsets
from minidl.fast.symbols import Symbol

LONG_PRODUCT = 1 << 18  # a longer sum is made in pieces, as float32 would lose its last terms
PIECES = 8
_SCRATCH = Place(Buffer(slot=SCRATCH))


def _is_streamed(rows: int, size: int) -> bool:
    """Whether a product of these rows only waits for its right side, of this size, to come from memory."""
    return rows <= 8 and size > products.LARGE


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` for symbols of any rank. The kernel needs the rows of `b` contiguous, which may take a transposition."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    stack, (depth, width) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    out = a.tape.new((*stack, a.shape[-2], width))
    if not (a.size and b.size):
        out[...] = 0
        return out
    if depth == 1:
        return (a * b).copy()
    if width == 1:  # a formula fills its vectors, where the kernel would use one lane
        sums = (a.mT * b).sum(axis=-2) if a.strides[-2] == 1 < a.strides[-1] else (a * b.mT).sum(axis=-1)
        return sums.copy().reshape(out.shape)
    if b.strides[-1] != 1:
        if out.ndim == 2 and len(a) * (depth + width) < b.size and b.strides[0] == 1:
            return matmul(b.T, a.T.plain()).T.plain()  # two small transpositions instead of a large one
        b = b.copy()
    if b.ndim == 2 and _is_streamed(a.size // depth, b.size) and depth % PIECES == 0:  # a run of it for each thread
        pieces = a.reshape(-1, PIECES, depth // PIECES).swapaxes(0, 1) @ b.reshape(PIECES, -1, width)
        return pieces.sum(axis=0).copy().reshape(out.shape)
    if b.size == depth * width:  # one matrix on the right, so all the rows on the left are one matrix too
        row_axes, stacked = (a.shape[:-1], a.strides[:-1]), {}
    else:
        a, b = (np.broadcast_to(each, (*stack, *each.shape[-2:])) for each in (a, b))
        row_axes = a.shape[-2:-1], a.strides[-2:-1]
        stacked = {"a_starts": offsets(stack, a.strides[:-2]), "b_starts": offsets(stack, b.strides[:-2])}
    is_along_m = layout(*row_axes)[2][0][1] == 1 == len(layout(*row_axes)[2])
    product(
        out, a, offsets(*row_axes), offsets((depth,), a.strides[-1:]), b, width, **stacked,
        b_rows=offsets((depth,), b.strides[-2:-1]),
        layout=skipping.ALONG_K if a.strides[-1] == 1 else skipping.ALONG_M if is_along_m else skipping.SCATTERED,
    )  # fmt: skip
    return out


def product(
    out: Symbol, a: Symbol, a_rows: np.ndarray, a_columns: np.ndarray, b: Symbol, width: int, **given: Any
) -> None:
    """Record `products.product`. Arguments that are not given are those of one pair of plain matrices."""
    rows, depth, whole_width = len(a_rows), len(a_columns), width * given.get("segments", 1)
    b_rows = given.pop("b_rows") if "b_rows" in given else offsets((depth,), (whole_width,))
    if depth > LONG_PRODUCT and "start" not in given:
        firsts = range(0, depth, LONG_PRODUCT)
        pieces = out.tape.new((len(firsts), *out.shape))
        for piece, first in zip(pieces, firsts, strict=True):
            some, skipped = slice(first, first + LONG_PRODUCT), int(a_columns[first])
            rest = Symbol(a.tape, Place(a.place.buffer, a.place.offset + skipped), ())
            product(piece, rest, a_rows, a_columns[some] - skipped, b, width, **given, b_rows=b_rows[some])
        out[...] = pieces.sum(axis=0)
        return
    # For a few rows, checking the weights would take as long as the product. Training keeps them finite.
    is_trusted = b.place.buffer.slot == ABSOLUTE and b.writable and rows < 128
    blocks = -(-depth // min(max(products.BLOCK_VALUES // whole_width, 256), products.MOST_DEPTH))
    if _is_streamed(rows, b.size) and depth < 16 * width:  # memory delivers a few long rows fastest
        blocks = -(-depth // 8)
    shares_columns = width >= 2 * LANES and rows < (width if depth * width > products.LARGE else min(width, 64))
    arguments = {
        "out_rows": offsets((rows,), (whole_width,)),
        "start": out.tape.symbol(np.zeros(whole_width, np.float32)),
        "start_moves": 0,
        "starts_at_zero": "start" not in given,
        "layout": skipping.SCATTERED,
        "checked_starts": b_rows,
        "checked_runs": 0 if is_trusted else depth,
        "checked_length": whole_width,
        "a_starts": offsets((), ()),
        "b_starts": offsets((), ()),
        "segments": 1,
        "out_segment": width,
        "b_segment": width,
        "depth_block": -(-depth // (blocks * LANES)) * LANES,
        "row_unit": 0 if shares_columns else products.TALL,
        "tallest": rows,
        "every_k": offsets((products.MOST_DEPTH,), (1,)),
        "scratch": _SCRATCH,
    } | given
    matrices = len(arguments["a_starts"])
    out.tape.call(
        products.product, matrices * max(rows, 4) * (depth + 4) * -(-whole_width // LANES) // 2,
        out=out, a=a, a_rows=a_rows, a_columns=a_columns, b=b, b_rows=b_rows,
        matrices=matrices, rows=rows, depth=depth, width=width, **arguments,
    )  # fmt: skip
