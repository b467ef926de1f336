"""Where a tape's arrays live."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from minidl.fast.kernels.machine import ABSOLUTE, ARENA
from minidl.fast.kernels.pointers import SLOT_BITS
from minidl.support.arguments import Pair, Shape

LINE = 64  # bytes in a cache line
FLOAT = np.dtype(np.float32)
LARGE = 2**16  # values
KEPT_BYTES = 256 << 20  # a larger workspace is freed after the call


type Axes = tuple[Pair, ...]  # the (size, stride) of each, outermost first


@dataclass(eq=False, slots=True)
class Buffer:
    """`size` values that begin `start` bytes after the address in a slot. Temporary ones are in the arena."""

    size: int = 0
    slot: int = ARENA
    start: int = 0
    dtype: np.dtype = FLOAT
    #: The other buffers that share some of its memory, as a pack does a parameter's.
    aliases: tuple[Buffer, ...] = ()
    #: Whether it holds scalars, each standing for a whole array; and the scalar, if there is one and it is known.
    is_splat: bool = False
    number: float | None = None
    #: If NumPy might order its values otherwise, so that a reshape might be a view or a copy: a count of the
    #: writes to it and to all its reshaped copies, and what the count was when it last had the right values.
    family_writes: list[int] | None = None
    writes_seen: int = 0


class Place(NamedTuple):
    """A position in a buffer, counted in values, and the axes of the array that begins there."""

    buffer: Buffer
    offset: int = 0
    axes: Axes = ((1, 1),)

    def word(self) -> int:
        """As `pointers.address` reads it."""
        start, slot = self.buffer.start + 4 * self.offset, self.buffer.slot
        return start if slot == ABSOLUTE else start << SLOT_BITS | slot << 1 | 1

    def is_plain(self) -> bool:
        """Whether the values lie side by side, in order."""
        return len(self.axes) == 1 and self.axes[0][1] == 1

    def is_whole(self) -> bool:
        """Whether they are also all that the buffer has."""
        return self.axes == ((self.buffer.size, 1),)

    def repeats(self) -> bool:
        """Whether it is a broadcast of fewer values."""
        return self.buffer.is_splat or any(stride == 0 for _, stride in self.axes)

    def may_overlap(self, other: Place) -> bool:
        """False only if the two arrays are sure to have no value in common."""
        if other.buffer is not self.buffer and other.buffer not in self.buffer.aliases:
            return False
        ahead = other.offset - self.offset + (other.buffer.start - self.buffer.start) // 4
        return _overlap(self.axes, other.axes, ahead)


def as_word(number: int) -> int:
    """What `pointers.address` reads as this number: an offset from address 0."""
    return number << SLOT_BITS | ABSOLUTE << 1 | 1


@functools.lru_cache(4096)
def _overlap(axes: Axes, other_axes: Axes, ahead: int) -> bool:
    """NumPy works it out on views with a byte for each value, which are never read."""
    byte = np.empty(1, np.uint8)
    first, second = (as_strided(byte, *np.transpose([(2, ahead), *each]).tolist()) for each in (axes, other_axes))
    return np.may_share_memory(first[0], second[1], 1000)


@functools.lru_cache(1024)
def layout(shape: Shape, strides: Shape | None) -> tuple[int, Shape, Axes]:
    """The size; the strides, by default C's; and the fewest axes that visit the same values in the same order."""
    total = math.prod(shape)
    if strides is None or 0 in shape:
        return total, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), ((total, 1),)
    axes: list[Pair] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return total, strides, tuple(axes) or ((1, 1),)


@functools.lru_cache(256)  # the chunks of a batch then share their tables, which saves cache
def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    """A table of the offset of each element of an array with this shape and these strides, in C order."""
    table = np.zeros(1, np.int32)
    for size, stride in zip(shape, strides, strict=True):
        table = np.add.outer(table, np.arange(size, dtype=np.int32) * stride).ravel()
    return table


def lay_out(uses: Sequence[Sequence[Buffer]], slot: int, end: int = 0) -> int:
    """Place the buffers that each call uses in this slot, from byte `end` on, and return where they end.

    A buffer takes the room of the last one like it to fall out of use, which is likely still in cache.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    vacant: dict[int, list[int]] = defaultdict(list)
    placed = set()
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in placed:
                placed.add(buffer)
                buffer.slot = slot
                if rooms := vacant[_room(buffer)]:
                    buffer.start = rooms.pop()
                else:
                    buffer.start, end = end, end + _room(buffer)
        for buffer in dict.fromkeys(buffers):
            if last_use[buffer] == index:
                vacant[_room(buffer)].append(buffer.start)
    return end


def _room(buffer: Buffer) -> int:
    """In bytes. Large buffers of nearly one size, such as a picture with and without its border, take equal rooms."""
    size = buffer.size if buffer.size < LARGE else 1 << (buffer.size - 1).bit_length()
    return (4 * size // LINE + 1) * LINE


def aligned(size: int) -> np.ndarray:
    """This many bytes, which start on a cache line."""
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size]


class Workspace(threading.local):
    """Memory that each thread keeps from call to call. Kernels assume nothing of what is in it."""

    kept = np.empty(0, np.uint8), 0

    def take(self, size: int) -> tuple[np.ndarray, int]:
        """An array of at least `size` bytes that starts on a cache line, and its address."""
        if len(self.kept[0]) >= size:
            return self.kept
        memory = aligned(size)
        taken = memory, memory.ctypes.data
        if size <= KEPT_BYTES:
            self.kept = taken
        return taken


arenas, scratches = Workspace(), Workspace()
