"""Raw pointers and atomic counters, as functions that numba can call."""

from typing import Any

from llvmlite import ir
from numba import types

from minidl.fast.kernels.compiling import (
    INT32,
    INT64,
    Floats,
    Int,
    Table,
    Words,
    compiled,
    instruction,
    intrinsic,
    numba_type,
)

SLOT_BITS = 24
LOOP = ir.FunctionType(ir.VoidType(), [INT64.as_pointer(), *[INT64] * 4])


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """The pointer `index` elements further on."""
    return pointer(pointer, types.int64), lambda _, b, __, values: b.gep(values[0], [values[1]])


@intrinsic
def words_in(_: Any, data: Any) -> Any:
    """The contents of a bytes object."""

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        return b.bitcast(context.make_helper(b, data, values[0]).data, INT64.as_pointer())

    return numba_type(Words)(data), emit


@instruction
def table(b: Any, pointer: Floats) -> Table:
    return b.bitcast(pointer, INT32.as_pointer())


@instruction
def words(b: Any, address: Int) -> Words:
    return b.inttoptr(address, INT64.as_pointer())


@instruction
def address(b: Any, word: Words, bases: Words) -> Int:
    """An even word is an address. An odd one has the number of a slot in `bases`, and above it an offset."""
    is_relative = b.neg(b.and_(word := b.load(word), INT64(1)))  # all ones, or all zeros
    slot = b.and_(b.lshr(word, INT64(1)), b.and_(is_relative, INT64((1 << SLOT_BITS - 1) - 1)))
    return b.add(b.load(b.gep(bases, [slot])), b.ashr(word, b.and_(is_relative, INT64(SLOT_BITS))))


@instruction
def same(b: Any, first: Floats, second: Floats) -> Int:
    """Whether two pointers are equal."""
    return b.zext(b.icmp_unsigned("==", first, second), INT64)


@instruction
def run_loop(b: Any, address: Int, words: Words, top: Int, bottom: Int, left: Int, right: Int) -> None:
    """Call a function that `loops` has compiled."""
    b.call(b.inttoptr(address, LOOP.as_pointer()), [words, top, bottom, left, right])


@instruction
def atomic_read(b: Any, counter: Words) -> Int:
    return b.load_atomic(counter, "acquire", 8, typ=INT64)


@instruction
def atomic_increment(b: Any, counter: Words) -> None:
    b.atomic_rmw("add", counter, INT64(1), "acq_rel")


@instruction
def atomic_raise(b: Any, counter: Words, value: Int) -> Int:
    """Raise the counter to at least `value`, and return what it was."""
    return b.atomic_rmw("max", counter, value, "acq_rel")


@compiled
def share(count: Int, unit: Int, part: Int, parts: Int) -> tuple[Int, Int]:
    """Where one of `parts` equal shares of `count` things starts and ends, in whole `unit`s."""
    if parts == 1:
        return 0, count
    units = (count + unit - 1) // unit
    return min(units * part // parts * unit, count), min(units * (part + 1) // parts * unit, count)
