"""The processor's vector registers, as functions that numba can call.

Each function below emits an instruction or two of portable LLVM, which LLVM then maps onto this processor.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from minidl.fast.kernels.compiling import (
    INT32,
    INT64,
    LANES,
    REGISTERS,
    VECTOR,
    Float,
    Floats,
    Int,
    Table,
    Vector,
    Vectors,
    instruction,
)

_INTS = ir.VectorType(INT32, LANES)
_LANE_NUMBERS, ZEROS = ir.Constant(_INTS, list(range(LANES))), ir.Constant(VECTOR, None)


def _call(b: Any, name: str, gives: Any, *values: Any) -> Any:
    kind = ir.FunctionType(gives, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


@functools.cache
def constant(number: float) -> Any:
    """A vector of this number."""
    return ir.Constant(VECTOR, float(number))


def _spread(b: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return b.shuffle_vector(b.insert_element(empty, value, INT32(0)), empty, ir.Constant(_INTS, None))


def first_lanes(b: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    limited = b.trunc(_call(b, "smin.i64", INT64, count, INT64(LANES)), INT32)
    return b.icmp_signed("<", _LANE_NUMBERS, _spread(b, limited))


def _place(b: Any, pointer: Any, index: Any, kind: Any = VECTOR) -> Any:
    return b.bitcast(b.gep(pointer, [index]), kind.as_pointer())


@instruction
def registers(b: Any) -> Vectors:
    """Room for vectors. It ends up in registers, provided that every index into it unrolls to a constant."""
    return cgutils.alloca_once(b, VECTOR, size=REGISTERS)


@instruction
def splat(b: Any, value: Float) -> Vector:
    return _spread(b, value)


@instruction
def load(b: Any, source: Floats, index: Int) -> Vector:
    return b.load(_place(b, source, index), align=4)


@instruction
def store(b: Any, target: Floats, index: Int, value: Vector) -> None:
    b.store(value, _place(b, target, index), align=4)


def _prefetch(b: Any, array: Any, index: Any, is_written: bool, level: int) -> None:
    place = _place(b, array, index, ir.IntType(8))
    _call(b, "prefetch.p0", ir.VoidType(), place, INT32(int(is_written)), INT32(4 - level), INT32(1))


@instruction
def prefetch(b: Any, source: Floats, index: Int) -> None:
    """Start bringing a line into the second-level cache."""
    _prefetch(b, source, index, is_written=False, level=2)


def prefetch_to_write(b: Any, target: Any, index: Any) -> None:
    """Start taking a line over from the other cores."""
    _prefetch(b, target, index, is_written=True, level=1)


@instruction
def load_some(b: Any, source: Floats, index: Int, count: Int) -> Vector:
    """The first `count` lanes, and zeros. Memory beyond them is not touched."""
    place, name = _place(b, source, index), f"masked.load.v{LANES}f32.p0"
    if LANES >= 8:
        return _call(b, name, VECTOR, place, INT32(4), first_lanes(b, count), ZEROS)
    with b.if_else(b.icmp_signed(">=", count, INT64(LANES)), likely=True) as (if_whole, otherwise):  # no masks here
        with if_whole:
            whole = b.load(place, align=4), b.block
        with otherwise:
            some = _call(b, name, VECTOR, place, INT32(4), first_lanes(b, count), ZEROS), b.block
    (vector := b.phi(VECTOR)).incomings = [whole, some]
    return vector


@instruction
def store_some(b: Any, target: Floats, index: Int, count: Int, value: Vector) -> None:
    """Store the first `count` lanes, through a mask with AVX-512, and elsewhere as two pieces that overlap."""
    if LANES == 16:
        place = _place(b, target, index)
        _call(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, place, INT32(4), first_lanes(b, count))
        return
    target, done = b.gep(target, [index]), b.append_basic_block()
    with b.goto_entry_block():
        spill = b.alloca(VECTOR)
    for size in (LANES >> halvings for halvings in range(LANES.bit_length())):
        with b.if_then(b.icmp_signed(">=", count, INT64(size))):
            kind = ir.VectorType(ir.FloatType(), size)
            front = b.shuffle_vector(value, value, ir.Constant(ir.VectorType(INT32, size), list(range(size))))
            b.store(front, _place(b, target, INT64(0), kind), align=4)
            if 1 < size < LANES:
                b.store(value, spill)
                last = b.sub(count, INT64(size))
                back = b.load(_place(b, b.bitcast(spill, target.type), last, kind), align=4)
                b.store(back, _place(b, target, last, kind), align=4)
            b.branch(done)
    b.branch(done)
    b.position_at_end(done)


def gathered(b: Any, places: Sequence[Any]) -> Any:
    """A vector of the values at these addresses."""
    vector = ZEROS
    for lane, place in enumerate(places):
        vector = b.insert_element(vector, b.load(place), INT32(lane))
    return vector


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    def binary(b: Any, x: Vector, y: Vector) -> Vector:
        return emit(b, x, y)

    return instruction(binary)


def _unary(emit: Callable[[Any, Any], Any]) -> Any:
    def unary(b: Any, x: Vector) -> Vector:
        return emit(b, x)

    return instruction(unary)


def _comparison(symbol: str) -> Any:
    return _binary(lambda b, x, y: b.select(b.fcmp_ordered(symbol, x, y), constant(1), ZEROS))


def _extreme(symbol: str, either_nan: bool) -> Callable[[Any, Any, Any], Any]:
    def emit(b: Any, x: Any, y: Any) -> Any:
        result = b.select(b.fcmp_ordered(symbol, y, x), y, x)
        return b.select(b.fcmp_unordered("uno", y, y), y, result) if either_nan else result

    return emit


def _bits(b: Any, x: Any) -> Any:
    return b.bitcast(x, _INTS)


add, subtract, multiply, divide = (_binary(getattr(ir.IRBuilder, f)) for f in ("fadd", "fsub", "fmul", "fdiv"))
sqrt, absolute, floor, rint = (
    _unary(lambda b, x, name=name: _call(b, f"{name}.v{LANES}f32", VECTOR, x))  # type: ignore[misc]
    for name in ("sqrt", "fabs", "floor", "rint")
)
# These give 1 or 0.
greater, greater_equal, equal = (_comparison(symbol) for symbol in (">", ">=", "=="))
# The first pair passes on a NaN in either argument. The second, a single instruction, only one in the first.
maximum, minimum, at_least, at_most = (_binary(_extreme(symbol, nan)) for nan in (True, False) for symbol in "><")
not_equal = _binary(lambda b, x, y: b.select(b.fcmp_unordered("!=", x, y), constant(1), ZEROS))
either = _binary(lambda b, x, y: b.bitcast(b.or_(_bits(b, x), _bits(b, y)), VECTOR))
both = _binary(lambda b, x, y: b.bitcast(b.and_(_bits(b, x), _bits(b, y)), VECTOR))
as_exponent = _unary(lambda b, x: b.bitcast(b.shl(_bits(b, x), ir.Constant(_INTS, 23)), VECTOR))  # its lowest bits
# A float's bits as a number are 2**23 * (exponent + 127) plus a fraction: the start of log.
bits_of = _unary(lambda b, x: b.sitofp(_bits(b, x), VECTOR))
with_bits = _unary(lambda b, x: b.bitcast(b.fptosi(x, _INTS), VECTOR))


def _zipping(first: int) -> Any:
    """Lanes from `first` on, of two vectors in turn."""
    lanes = ir.Constant(_INTS, [first + i // 2 + i % 2 * LANES for i in range(LANES)])
    return _binary(lambda b, x, y: b.shuffle_vector(x, y, lanes))


zip_low, zip_high = _zipping(0), _zipping(LANES // 2)


@instruction
def where(b: Any, test: Vector, x: Vector, y: Vector) -> Vector:
    return b.select(b.fcmp_unordered("!=", test, ZEROS), x, y)


@instruction
def multiply_add(b: Any, x: Vector, y: Vector, z: Vector) -> Vector:
    return _call(b, f"fmuladd.v{LANES}f32", VECTOR, x, y, z)


def across_lanes(b: Any, combine: Any, x: Any) -> Any:
    """The lanes of `x`, joined into one float by an instruction such as `add`."""
    half = LANES
    while half := half // 2:
        x = combine.emit(b, x, b.shuffle_vector(x, x, ir.Constant(_INTS, [i ^ half for i in range(LANES)])))
    return b.extract_element(x, INT32(0))


def _nonzero(b: Any, x: Any) -> tuple[Any, Any]:
    mask = b.fcmp_unordered("!=", x, ZEROS)
    return mask, b.ctpop(b.zext(b.bitcast(mask, ir.IntType(LANES)), INT64))


@instruction
def count_nonzero(b: Any, x: Vector) -> Int:
    return _nonzero(b, x)[1]


@instruction
def list_nonzero(b: Any, x: Vector, first: Int, target: Table) -> Int:
    """Write `first + lane` for each lane that is not zero, and return how many. May write up to LANES."""
    mask, count = _nonzero(b, x)
    if LANES == 16:
        lanes = _call(b, "x86.avx512.mask.compress.v16i32", _INTS, _LANE_NUMBERS, _LANE_NUMBERS, mask)
    else:  # other processors have no such instruction, but their masks are few enough for a table
        rows = (sorted(range(LANES), key=lambda lane: not bits >> lane & 1) for bits in range(1 << LANES))
        lists = cgutils.global_constant(b, "lanes", cgutils.make_bytearray(b"".join(map(bytes, rows))))
        bits, row = b.zext(b.bitcast(mask, ir.IntType(LANES)), INT64), ir.VectorType(ir.IntType(8), LANES)
        lanes = b.zext(b.load(b.gep(b.bitcast(lists, row.as_pointer()), [bits]), align=1), _INTS)
    b.store(b.add(lanes, _spread(b, b.trunc(first, INT32))), b.bitcast(target, _INTS.as_pointer()), align=4)
    return count


def pinned(b: Any, x: Any) -> Any:
    """`x`, worked out before any later load. On x86, LLVM would otherwise load ahead until registers spill."""
    return b.asm(ir.FunctionType(VECTOR, [VECTOR]), "", "=v,0,~{memory}", [x], True) if LANES >= 8 else x
