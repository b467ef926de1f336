"""Recording matrix products."""

from typing import Any

import numpy as np

from minidl.fast.kernels import products, skipping
from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.machine import ABSOLUTE, SCRATCH, flattened
from minidl.fast.kernels.products import Left, Result, Right, Size
from minidl.fast.passes.memory import Buffer, Place, layout, offsets
from minidl.fast.trace.symbols import Symbol

LONG_PRODUCT = 1 << 18  # a longer sum is made in pieces, as float32 would lose its last terms
#: A product is streamed if it has this few rows. Its depth is then cut into pieces, and those into blocks of a few k.
STREAMED_ROWS, PIECES, STREAMED_BLOCK = 8, 8, 8
_SCRATCH = Place(Buffer(slot=SCRATCH))


def _is_streamed(rows: int, size: int) -> bool:
    """Whether a product of these rows only waits for its right side, of this size, to come from memory."""
    return rows <= STREAMED_ROWS and size > products.LARGE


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
    _by_kernel(out, a, b)
    return out


def _by_kernel(out: Symbol, a: Any, b: Any) -> None:
    stack, (depth, width) = out.shape[:-2], b.shape[-2:]
    if b.size == depth * width:  # one matrix on the right, so all the rows on the left are one matrix too
        row_axes, a_starts, b_starts = (a.shape[:-1], a.strides[:-1]), None, None
    else:
        a, b = (np.broadcast_to(each, (*stack, *each.shape[-2:])) for each in (a, b))
        row_axes = a.shape[-2:-1], a.strides[-2:-1]
        a_starts, b_starts = offsets(stack, a.strides[:-2]), offsets(stack, b.strides[:-2])
    if a.strides[-1] == 1:
        order = skipping.ALONG_K
    else:
        order = skipping.ALONG_M if [stride for _, stride in layout(*row_axes)[2]] == [1] else skipping.SCATTERED
    left = Left(a, offsets(*row_axes), offsets((depth,), a.strides[-1:]), order, a_starts)
    product(Result(out), left, Right(b, offsets((depth,), b.strides[-2:-1]), starts=b_starts), width)


def product(out: Result, a: Left, b: Right, width: int, segments: int = 1, **given: Any) -> None:
    """Record `products.product`. Whatever is not given is as for one pair of plain matrices."""
    tape, rows, depth, whole_width = out.values.tape, len(a.rows), len(a.columns), width * segments
    b_rows = offsets((depth,), (whole_width,)) if b.rows is None else b.rows
    if depth > LONG_PRODUCT and "start" not in given:
        firsts = range(0, depth, LONG_PRODUCT)
        pieces = tape.new((len(firsts), *out.values.shape))
        for piece, first in zip(pieces, firsts, strict=True):
            some, skipped = slice(first, first + LONG_PRODUCT), int(a.columns[first])
            rest = Symbol(tape, Place(a.values.place.buffer, a.values.place.offset + skipped), ())
            left = a._replace(values=rest, columns=a.columns[some] - skipped)
            product(out._replace(values=piece), left, b._replace(rows=b_rows[some]), width, segments, **given)
        out.values[...] = pieces.sum(axis=0)
        return
    # For a few rows, checking the weights would take as long as the product. Training keeps them finite.
    is_trusted = b.values.place.buffer.slot == ABSOLUTE and b.values.writable and rows < 128
    blocks = -(-depth // min(max(products.BLOCK_VALUES // whole_width, 256), products.MOST_DEPTH))
    if _is_streamed(rows, b.values.size) and depth < 16 * width:  # memory delivers a few long rows fastest
        blocks = -(-depth // STREAMED_BLOCK)
    shares_columns = width >= 2 * LANES and rows < (width if depth * width > products.LARGE else min(width, 64))
    matrices = 1 if a.starts is None else len(a.starts)
    defaults = {
        "out_rows": offsets((rows,), (whole_width,)),
        "out_segment": width,
        "out_tallest": rows,
        "a_starts": offsets((), ()),
        "b_rows": b_rows,
        "b_segment": width,
        "b_starts": offsets((), ()),
        "b_checked_starts": b_rows,
        "b_checked_runs": 0 if is_trusted else depth,
        "b_checked_length": whole_width,
        "start": tape.symbol(np.zeros(whole_width, np.float32)),
        "start_moves": 0,
        "starts_at_zero": "start" not in given,
        "depth_block": -(-depth // (blocks * LANES)) * LANES,
        "row_unit": 0 if shares_columns else products.TALL,
        "every_k": offsets((products.MOST_DEPTH,), (1,)),
        "scratch": _SCRATCH,
    }
    groups = flattened(out=out, a=a, b=b, size=Size(matrices, rows, depth, width, segments))
    cycles = matrices * max(rows, 4) * (depth + 4) * -(-whole_width // LANES) // 2
    tape.call(products.product, cycles, **(defaults | groups | given))
