"""The processor's vector registers, raw pointers and atomic counters, as functions that numba can call.

Each function below emits an instruction or two of portable LLVM, which LLVM then maps onto this processor.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeAlias

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry


def register_file(triple: str, features: str) -> tuple[int, int]:
    """How many floats a register holds, and how many registers there are, on one of LLVM's targets."""
    if triple.startswith(("aarch64", "arm64")):  # by name, since LLVM lists no features on macOS
        return 4, 32
    return (16, 32) if "+avx512" in features else (8, 16) if "+avx" in features else (4, 16)


# numba's target, which its settings may make another processor than this one.
TARGET = registry.cpu_target.target_context.codegen().magic_tuple()  # its triple, its name and its features
LANES, REGISTERS = register_file(TARGET[0], TARGET[2])
SLOT_BITS = 24

_I32, INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_LANE_NUMBERS, ZEROS = ir.Constant(_INTS, list(range(LANES))), ir.Constant(_VECTOR, None)
LOOP = ir.FunctionType(ir.VoidType(), [INT64.as_pointer(), *[INT64] * 4])


class _VectorType(types.Type):
    pass


extending.register_model(_VectorType)(lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _VECTOR))

# Annotations that stand for numba's types. A pointer is indexed like an array, with no check.
Vector: TypeAlias = Annotated[Any, _VectorType("minidl.Vector")]
Vectors: TypeAlias = Annotated[Any, types.CPointer(Vector.__metadata__[0])]
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Table: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Words: TypeAlias = Annotated[Any, types.CPointer(types.int64)]
Int: TypeAlias = Annotated[Any, types.int64]
Float: TypeAlias = Annotated[Any, types.float32]

#: Compiles a function that only other compiled functions call.
compiled: Callable[[Callable[..., Any]], Any] = numba.njit(  # type: ignore[call-overload]
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
#: For a function with one caller and large callees, which numba would optimise again at each level of calls.
inlined: Callable[[Callable[..., Any]], Any] = numba.njit(inline="always")
#: numba's decorator for a function that emits its own code. Callers leave out its first argument.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def numba_type(annotation: Any) -> Any:
    """The numba type that one of the annotations above stands for."""
    return annotation.__metadata__[0] if annotation else types.void


def instruction(emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *values)` callable from compiled code, with the types that it is annotated with."""
    signature = inspect.signature(emit)
    takes = [numba_type(parameter.annotation) for parameter in list(signature.parameters.values())[1:]]
    gives = numba_type(signature.return_annotation)

    @functools.wraps(emit)
    def typed(*_: Any) -> Any:
        return gives(*takes), lambda context, b, _, values: emit(b, *values) or context.get_dummy_value()

    function = intrinsic(typed)
    function.emit = emit  # for other instructions to use
    return function


def _call(b: Any, name: str, gives: Any, *values: Any) -> Any:
    kind = ir.FunctionType(gives, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), values)


@functools.cache
def constant(number: float) -> Any:
    """A vector of this number."""
    return ir.Constant(_VECTOR, float(number))


def _spread(b: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return b.shuffle_vector(b.insert_element(empty, value, _I32(0)), empty, ir.Constant(_INTS, None))


def first_lanes(b: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    limited = b.trunc(_call(b, "smin.i64", INT64, count, INT64(LANES)), _I32)
    return b.icmp_signed("<", _LANE_NUMBERS, _spread(b, limited))


def _place(b: Any, pointer: Any, index: Any, kind: Any = _VECTOR) -> Any:
    return b.bitcast(b.gep(pointer, [index]), kind.as_pointer())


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
def floats(b: Any, address: Int) -> Floats:
    return b.inttoptr(address, ir.FloatType().as_pointer())


@instruction
def table(b: Any, pointer: Floats) -> Table:
    return b.bitcast(pointer, _I32.as_pointer())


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
def registers(b: Any) -> Vectors:
    """Room for vectors. It ends up in registers, provided that every index into it unrolls to a constant."""
    return cgutils.alloca_once(b, _VECTOR, size=REGISTERS)


@instruction
def splat(b: Any, value: Float) -> Vector:
    return _spread(b, value)


@instruction
def load(b: Any, source: Floats, index: Int) -> Vector:
    return b.load(_place(b, source, index), align=4)


@instruction
def store(b: Any, target: Floats, index: Int, value: Vector) -> None:
    b.store(value, _place(b, target, index), align=4)


@instruction
def prefetch(b: Any, source: Floats, index: Int) -> None:
    """Start bringing a line into the second-level cache."""
    place = b.bitcast(b.gep(source, [index]), ir.IntType(8).as_pointer())
    _call(b, "prefetch.p0", ir.VoidType(), place, _I32(0), _I32(2), _I32(1))


@instruction
def load_some(b: Any, source: Floats, index: Int, count: Int) -> Vector:
    """The first `count` lanes, and zeros. Memory beyond them is not touched."""
    place, name = _place(b, source, index), f"masked.load.v{LANES}f32.p0"
    if LANES >= 8:
        return _call(b, name, _VECTOR, place, _I32(4), first_lanes(b, count), ZEROS)
    with b.if_else(b.icmp_signed(">=", count, INT64(LANES)), likely=True) as (if_whole, otherwise):  # no masks here
        with if_whole:
            whole = b.load(place, align=4), b.block
        with otherwise:
            some = _call(b, name, _VECTOR, place, _I32(4), first_lanes(b, count), ZEROS), b.block
    (vector := b.phi(_VECTOR)).incomings = [whole, some]
    return vector


@instruction
def store_some(b: Any, target: Floats, index: Int, count: Int, value: Vector) -> None:
    """Store the first `count` lanes, through a mask with AVX-512, and elsewhere as two pieces that overlap."""
    if LANES == 16:
        place = _place(b, target, index)
        _call(b, f"masked.store.v{LANES}f32.p0", ir.VoidType(), value, place, _I32(4), first_lanes(b, count))
        return
    target, done = b.gep(target, [index]), b.append_basic_block()
    with b.goto_entry_block():
        spill = b.alloca(_VECTOR)
    for size in (LANES >> halvings for halvings in range(LANES.bit_length())):
        with b.if_then(b.icmp_signed(">=", count, INT64(size))):
            kind = ir.VectorType(ir.FloatType(), size)
            front = b.shuffle_vector(value, value, ir.Constant(ir.VectorType(_I32, size), list(range(size))))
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
        vector = b.insert_element(vector, b.load(place), _I32(lane))
    return vector


@instruction
def run_loop(b: Any, address: Int, words: Words, top: Int, bottom: Int, left: Int, right: Int) -> None:
    """Call a function that `loops` has compiled."""
    b.call(b.inttoptr(address, LOOP.as_pointer()), [words, top, bottom, left, right])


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
    _unary(lambda b, x, name=name: _call(b, f"{name}.v{LANES}f32", _VECTOR, x))  # type: ignore[misc]
    for name in ("sqrt", "fabs", "floor", "rint")
)
# These give 1 or 0.
greater, greater_equal, equal = (_comparison(symbol) for symbol in (">", ">=", "=="))
# The first pair passes on a NaN in either argument. The second, a single instruction, only one in the first.
maximum, minimum, at_least, at_most = (_binary(_extreme(symbol, nan)) for nan in (True, False) for symbol in "><")
not_equal = _binary(lambda b, x, y: b.select(b.fcmp_unordered("!=", x, y), constant(1), ZEROS))
either = _binary(lambda b, x, y: b.bitcast(b.or_(_bits(b, x), _bits(b, y)), _VECTOR))
both = _binary(lambda b, x, y: b.bitcast(b.and_(_bits(b, x), _bits(b, y)), _VECTOR))
as_exponent = _unary(lambda b, x: b.bitcast(b.shl(_bits(b, x), ir.Constant(_INTS, 23)), _VECTOR))  # its lowest bits
# A float's bits as a number are 2**23 * (exponent + 127) plus a fraction: the start of log.
bits_of = _unary(lambda b, x: b.sitofp(_bits(b, x), _VECTOR))
with_bits = _unary(lambda b, x: b.bitcast(b.fptosi(x, _INTS), _VECTOR))
zip_low, zip_high = (
    _binary(
        lambda b, x, y, first=first: b.shuffle_vector(  # type: ignore[misc]
            x, y, ir.Constant(_INTS, [first + i // 2 + i % 2 * LANES for i in range(LANES)])
        )
    )
    for first in (0, LANES // 2)
)


@instruction
def where(b: Any, test: Vector, x: Vector, y: Vector) -> Vector:
    return b.select(b.fcmp_unordered("!=", test, ZEROS), x, y)


@instruction
def multiply_add(b: Any, x: Vector, y: Vector, z: Vector) -> Vector:
    return _call(b, f"fmuladd.v{LANES}f32", _VECTOR, x, y, z)


def across_lanes(b: Any, combine: Any, x: Any) -> Any:
    """The lanes of `x`, joined into one float by an instruction such as `add`."""
    half = LANES
    while half := half // 2:
        x = combine.emit(b, x, b.shuffle_vector(x, x, ir.Constant(_INTS, [i ^ half for i in range(LANES)])))
    return b.extract_element(x, _I32(0))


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
    b.store(b.add(lanes, _spread(b, b.trunc(first, _I32))), b.bitcast(target, _INTS.as_pointer()), align=4)
    return count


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


def pinned(b: Any, x: Any) -> Any:
    """`x`, worked out before any later load. On x86, LLVM would otherwise load ahead until registers spill."""
    return b.asm(ir.FunctionType(_VECTOR, [_VECTOR]), "", "=v,0,~{memory}", [x], True) if LANES >= 8 else x


@contextlib.contextmanager
def rolled_loop(b: Any, start: Any, stop: Any, step: Any) -> Iterator[Any]:
    """A loop that gives its index. LLVM may not unroll it, which it would do until registers spill."""
    with cgutils.for_range_slice(b, start, stop, step) as (index, _):
        yield index
        last = b.block
    rule = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    mark = ir.MDValue(b.module, [], name=str(len(b.module.metadata)))
    mark.operands = mark, rule  # LLVM wants a loop's mark to begin with itself
    last.terminator.set_metadata("llvm.loop", mark)


def new_function(module: Any, name: str, takes: Sequence[Any]) -> Any:
    """A builder at the start of a function that returns nothing, and is never inlined."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), takes), module.get_unique_name(name))
    function.attributes.add("noinline")
    function.attributes.add("nounwind")
    return ir.IRBuilder(function.append_basic_block())


def cases(b: Any, number: Any, choices: Sequence[Any]) -> Iterator[Any]:
    """A jump table: the code that is emitted in the loop over these runs only for `choices[number]`."""
    after = b.append_basic_block()
    jumps = b.switch(number, after)
    for case, choice in enumerate(choices):
        jumps.add_case(INT64(case), block := b.append_basic_block())
        b.position_at_end(block)
        yield choice
        b.branch(after)
    b.position_at_end(after)


def emit_call(context: Any, b: Any, function: Any, kinds: Sequence[Any], values: Sequence[Any]) -> None:
    """Call a compiled function on values of these numba types."""
    kind = numba.typeof(function)
    context.get_function(kind, kind.get_call_type(context.typing_context, tuple(kinds), {}))(b, values)


def switch(functions: Sequence[Any]) -> Any:
    """`call(number, arguments)` runs `functions[number](*arguments)`."""

    def call(_: Any, number: Any, arguments: Any) -> Any:
        def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
            for function in cases(b, values[0], functions):
                emit_call(context, b, function, arguments, cgutils.unpack_tuple(b, values[1]))
            return context.get_dummy_value()

        return types.void(types.int64, arguments), emit

    return intrinsic(call)


@compiled
def share(count: Int, unit: Int, part: Int, parts: Int) -> tuple[Int, Int]:
    """Where one of `parts` equal shares of `count` things starts and ends, in whole `unit`s."""
    if parts == 1:
        return 0, count
    units = (count + unit - 1) // unit
    return min(units * part // parts * unit, count), min(units * (part + 1) // parts * unit, count)


@instruction
def same(b: Any, first: Floats, second: Floats) -> Int:
    """Whether two pointers are equal."""
    return b.zext(b.icmp_unsigned("==", first, second), INT64)
