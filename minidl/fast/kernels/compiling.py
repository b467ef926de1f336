"""The processor that the kernels are for, and the means of writing them with numba and LLVM."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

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

INT32, INT64 = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    pass


extending.register_model(_VectorType)(lambda manager, kind: extending.models.PrimitiveModel(manager, kind, VECTOR))

# Annotations that stand for numba's types. A pointer is indexed like an array, with no check.
type Vector = Annotated[Any, _VectorType("minidl.Vector")]
type Vectors = Annotated[Any, types.CPointer(numba_type(Vector))]
type Floats = Annotated[Any, types.CPointer(types.float32)]
type Table = Annotated[Any, types.CPointer(types.int32)]
type Words = Annotated[Any, types.CPointer(types.int64)]
type Int = Annotated[Any, types.int64]
type Float = Annotated[Any, types.float32]

#: Compiles a function that only other compiled functions call.
compiled: Callable[[Callable[..., Any]], Any] = numba.njit(  # type: ignore[call-overload]
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
#: For a function with one caller and large callees, which numba would optimise again at each level of calls.
inlined: Callable[[Callable[..., Any]], Any] = numba.njit(inline="always")
#: numba's decorator for a function that emits its own code. Callers leave out its first argument.
intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


def numba_type(annotation: Any) -> Any:
    """The numba type that one of the annotations above stands for, or a named tuple of them."""
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types([*map(numba_type, annotation.__annotations__.values())], annotation)
    return annotation.__value__.__metadata__[0] if annotation else types.void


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
