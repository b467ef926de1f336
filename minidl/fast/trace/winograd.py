"""Recording convolutions of 3 x 3 for `kernels/winograd.py`."""

import functools
import math

import numpy as np

from minidl.fast.kernels import winograd
from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.machine import SCRATCH, flattened
from minidl.fast.kernels.tiles import TALL
from minidl.fast.kernels.winograd import TERM, Size, Squares
from minidl.fast.passes.memory import Buffer, Place, offsets
from minidl.fast.trace.symbols import Symbol
from minidl.support.arguments import Pair, Shape
from minidl.support.lanes import MOST_LANES

BLOCK = 64  # the side of the matrices that are multiplied at a time


def is_quicker(image_shape: Shape, kernel_shape: Shape, stride: Pair) -> bool:
    """Whether it takes fewer cycles than the direct product."""
    (n, height, width, channels), filters = image_shape, kernel_shape[3]
    ins, outs, squares = -(-channels // LANES), -(-filters // LANES), n * ((height - 1) // 2) * ((width - 1) // 2)
    direct = n * (height - 2) * (width - 2) * 9 * channels * outs / 2
    products = -(-squares // TALL) * TALL * 8.5 * channels * outs
    conversions = squares * (ins * -(-filters // BLOCK) + outs) + -(-squares // BLOCK) * channels * outs
    return (kernel_shape[:2], stride) == ((3, 3), (1, 1)) and products + 55 * conversions < direct


@functools.lru_cache(64)
def _edges(n: int, height: int, width: int) -> np.ndarray:
    """Those of the squares in outputs of this shape."""
    edges = np.zeros((n, -(-height // 2), -(-width // 2)), np.int32)
    edges[:, -1] |= winograd.NO_BOTTOM * (height % 2)
    edges[:, :, -1] |= winograd.NO_RIGHT * (width % 2)
    edges[:, 0] |= winograd.TOPMOST
    edges[:, :, 0] |= winograd.LEFTMOST
    return edges


def _of_images(x: Symbol, side: int) -> Squares:
    edges, (image, row, column, _) = _edges(len(x), x.shape[1] + 2 - side, x.shape[2] + 2 - side), x.strides
    return Squares(x, offsets(edges.shape, (image, 2 * row, 2 * column)), edges, side, row, column, 2 * row)


def _of_kernels(kernels: Symbol) -> Squares:
    (stack, down, across, channel, _), rows = kernels.strides, (len(kernels), kernels.shape[3])
    return Squares(kernels, offsets(rows, (stack, channel)), offsets(rows, (0, 0)), 3, down, across, 6 * channel)


def _block(size: Size) -> Size:
    """With few rows it is wide, as the time then goes on reading the kernel, and memory delivers long runs fastest."""
    height, depth, width = (-(-length // 16) * 16 for length in size)
    height = min(height, BLOCK)
    width = min(width, BLOCK // height * BLOCK)
    return Size(height, min(depth, BLOCK, (TERM - height * width) // (height + width) // 16 * 16), width)


def _record(out: Squares, a: Squares, b: Squares, unit: int, pieces: int = 1, bias: Symbol | None = None) -> None:
    """Record `out = a @ b + bias`, whose rows threads may share in multiples of `unit`."""
    tape, size = out.values.tape, Size(len(out.starts) // pieces, len(b.starts), b.values.shape[-1])
    block = _block(size)
    zeros, in_turn = tape.symbol(np.zeros(size.width, np.float32)), offsets((max(block),), (1,))
    tape.call(
        winograd.winograd, 8 * size.height * size.depth * -(-size.width // LANES),
        **flattened(out=out, a=a, b=b, size=size, block=block), pieces=pieces, bias=zeros if bias is None else bias,
        zeros=zeros, row_unit=unit if size.height >= max(4 * unit, size.width) else 0, in_turn=in_turn,
        a_pitches=in_turn * (block.height if out.side == 3 else block.depth), pitches=in_turn * block.width,
        scratch=Place(Buffer(slot=SCRATCH)),
    )  # fmt: skip


def conv2d(x: Symbol, kernel: Symbol, bias: Symbol) -> Symbol:
    y = x.tape.new((len(x), x.shape[1] - 2, x.shape[2] - 2, len(bias)))
    _record(_of_images(y, 2), _of_images(x, 4), _of_kernels(kernel[None]), TALL, bias=bias)
    return y


def input_grad(grad: Symbol, kernel: Symbol, shape: Shape) -> Symbol:
    patches = _of_images(grad.tape.new(shape), 4)
    in_one_image = len(patches.starts) // len(grad)  # they overlap, so one thread adds them all
    _record(patches, _of_images(grad, 2), _of_kernels(kernel.mT.plain()[None]), in_one_image)
    return patches.values


def kernel_grad(x: Symbol, grad: Symbol) -> Symbol:
    patches, sizes = _of_images(x, 4), (x.shape[3], grad.shape[3])
    # Threads take pieces of the batch. Each piece has a kernel of its own, and must be worth that.
    worthwhile = max(len(patches.starts) // (4 * max(*sizes, BLOCK)), 1)
    pieces = min(2 ** int(math.log2(worthwhile)), MOST_LANES)
    kernels = x.tape.new((pieces, 3, 3, *sizes))
    _record(_of_kernels(kernels), patches, _of_images(grad, 2), LANES, pieces)
    return kernels.sum(axis=0)
