"""Compiling a formula into one loop over rows and columns, which keeps what it works out in registers.

A loop does not know its arrays' sizes or strides, so one serves every formula of the same structure.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from minidl.fast.kernels import pointers
from minidl.fast.kernels import vectors as v
from minidl.fast.kernels.compiling import INT64, LANES, TARGET, new_function
from minidl.fast.kernels.maths import OPERATIONS, Values

#: What joins the values of a row, and what it starts from.
ALONG_ROWS = {"row_sum": (v.add, 0.0), "row_maximum": (v.maximum, -math.inf)}
#: "column_sum" gives a row of sums, in whole vectors, for each so many rows.
SUMMED_ROWS = 128
REDUCTIONS = {*ALONG_ROWS, "column_sum"}
#: Stands for any stride but 0 and 1, and, between rows, for a table of where each starts.
OTHER, LISTED = "other", "listed"
WRITTEN_SOON = 128  # values ahead. A store must otherwise wait for its line, which another core may have.
FETCHED_SOON = 512  # the same for arrays that are not in the cache, both to read and to write
_FLOATS, _TABLE = ir.FloatType().as_pointer(), ir.IntType(32).as_pointer()


class Loop(NamedTuple):
    """The structure of a formula. Its function takes `(words, top, bottom, left, right)`.

    The words are the address of each operand, and then each walk's stride between rows and between columns.
    """

    #: The ways in which operands move: between rows, and between columns.
    walks: tuple[tuple[int | str, int | str], ...]
    #: Each is ("load", operand, walk), (operation, earlier steps...), or ("store" or a reduction, operand, walk, step).
    steps: tuple[tuple[Any, ...], ...]
    operands: int
    #: How many vectors it takes at a time, and whether any columns are then left over.
    abreast: int
    is_ragged: bool
    #: Whether its arrays are too large for the cache.
    is_far: bool
    #: Whether it is optimised. If not, it is compiled in half the time, and runs about a fifth slower.
    is_hot: bool = True

    def quick_to_compile(self) -> Loop:
        """The form for a loop that takes little of the time."""
        return self._replace(abreast=min(self.abreast, 1), is_far=False, is_hot=False)


def _repeat(b: Any, start: Any, stop: Any, stride: int, carried: list[Any], body: Callable[..., list[Any]]) -> Any:
    """Emit `for i in range(start, stop, stride): carried = body(i, carried)`. Gives the last `i` and `carried`."""
    before, (test, inside, after) = b.block, [b.append_basic_block() for _ in range(3)]
    b.branch(test)
    b.position_at_end(test)
    index, *values = state = [b.phi(value.type) for value in (start, *carried)]
    b.cbranch(b.icmp_signed("<", index, stop), inside, after)
    b.position_at_end(inside)
    changed = [*body(index, values)]
    for phi, first, then in zip(state, [start, *carried], [b.add(index, INT64(stride)), *changed], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(then, b.block)
    b.branch(test)
    b.position_at_end(after)
    return index, values


class _Writer:
    """Emits one loop's function."""

    def __init__(self, loop: Loop, b: Any) -> None:
        self.loop, self.b = loop, b
        if not loop.is_hot:
            b.function.attributes.add("optnone")
        first_word, top, bottom, self.left, self.right = b.function.args
        words = [b.load(b.gep(first_word, [INT64(i)])) for i in range(loop.operands + 2 * len(loop.walks))]
        self.operands = [b.inttoptr(word, _FLOATS) for word in words[: loop.operands]]
        self.pitches, self.strides = words[loop.operands :: 2], words[loop.operands + 1 :: 2]
        self.along_rows = [step for step in loop.steps if step[0] in ALONG_ROWS]
        _repeat(b, top, bottom, 1, [], self.write_row)
        b.ret_void()

    def write_row(self, row: Any, _: Any) -> list[Any]:
        b, loop, self.row = self.b, self.loop, row
        self.starts = [
            self.row_start(between, word) for (between, _), word in zip(loop.walks, self.pitches, strict=True)
        ]
        # No store can change a value that is repeated along the row, so it is read once.
        repeated = [step for step in loop.steps if step[0] == "load" and loop.walks[step[2]][1] == 0]
        self.repeated = {
            operand: v.splat.emit(b, b.load(b.gep(self.operands[operand], [self.starts[walk]])))
            for _, operand, walk in repeated
        }
        column, totals = self.left, [v.constant(ALONG_ROWS[name][1]) for name, *_ in self.along_rows]
        if width := loop.abreast * LANES:
            stop = b.sub(self.right, INT64(width - 1))
            column, totals = _repeat(b, column, stop, width, totals, functools.partial(self.write_columns, False))
        if loop.is_ragged:
            _, totals = _repeat(b, column, self.right, LANES, totals, functools.partial(self.write_columns, True))
        for (name, operand, *_), total in zip(self.along_rows, totals, strict=True):
            b.store(v.across_lanes(b, ALONG_ROWS[name][0], total), b.gep(self.operands[operand], [row]))
        return []

    def row_start(self, between: int | str, word: Any) -> Any:
        b = self.b
        if between == LISTED:
            return b.sext(b.load(b.gep(b.inttoptr(word, _TABLE), [self.row])), INT64)
        return b.mul(self.row, word) if between else INT64(0)

    def write_columns(self, is_partial: bool, column: Any, totals: list[Any]) -> list[Any]:
        b, self.count = self.b, self.b.sub(self.right, column) if is_partial else None
        self.columns = [b.add(column, INT64(i * LANES)) for i in range(1 if is_partial else self.loop.abreast)]
        self.indices = functools.cache(functools.partial(self.indices_of, column))
        results: list[Any] = []
        joined, waiting = [], iter(totals)
        for name, *given in self.loop.steps:
            result = None
            if name == "load":
                result = Values(b, self.load(*given))
            elif name in OPERATIONS:
                result = OPERATIONS[name](*(results[step] for step in given))
            elif name in ALONG_ROWS:
                joined.append(self.join(*ALONG_ROWS[name], next(waiting), results[given[2]].vectors))
            else:
                (self.store if name == "store" else self.add_to_columns)(given[0], given[1], results[given[2]].vectors)
            results.append(result)
        return joined

    def indices_of(self, column: Any, walk: int) -> list[Any]:
        """Hidden from LLVM, which would otherwise keep a pointer for each operand, and update them all at each row."""
        b = self.b
        first = b.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [b.add(self.starts[walk], column)], False)
        return [b.add(first, INT64(i * LANES)) if i else first for i in range(len(self.columns))]

    def load(self, operand: int, walk: int) -> list[Any]:
        b, source, stride = self.b, self.operands[operand], self.loop.walks[walk][1]
        if stride == 0:
            return [self.repeated[operand]] * len(self.columns)
        if stride == OTHER:
            return [v.gathered(b, self.places(source, walk, column)) for column in self.columns]
        if self.count:
            return [v.load_some.emit(b, source, *self.indices(walk), self.count)]
        for index in self.indices(walk) if self.loop.is_far and self.loop.walks[walk][0] else ():
            v.prefetch.emit(b, source, b.add(index, INT64(FETCHED_SOON)))
        return [v.load.emit(b, source, index) for index in self.indices(walk)]

    def store(self, operand: int, walk: int, vectors: list[Any]) -> None:
        b, target = self.b, self.operands[operand]
        for column, index, vector in zip(self.columns, self.indices(walk), vectors, strict=True):
            if self.loop.walks[walk][1] == OTHER:  # last lane first, as those beyond the end repeat a place
                for lane, place in reversed([*enumerate(self.places(target, walk, column))]):
                    b.store(b.extract_element(vector, INT64(lane)), place)
            elif self.count:
                v.store_some.emit(b, target, index, self.count, vector)
            else:
                v.store.emit(b, target, index, vector)
                if self.loop.is_hot:
                    ahead = FETCHED_SOON if self.loop.is_far else WRITTEN_SOON
                    v.prefetch_to_write(b, target, b.add(index, INT64(ahead)))

    def places(self, array: Any, walk: int, column: Any) -> list[Any]:
        """Where each lane's value is."""
        b, last = self.b, self.b.sub(self.right, INT64(1))
        columns = [b.add(column, INT64(lane)) for lane in range(LANES)]
        if self.count:
            columns = [b.select(b.icmp_signed("<", each, last), each, last) for each in columns]
        return [b.gep(array, [b.add(self.starts[walk], b.mul(each, self.strides[walk]))]) for each in columns]

    def join(self, combine: Any, neutral: float, total: Any, vectors: list[Any]) -> Any:
        for vector in vectors:
            if self.count:
                vector = self.b.select(v.first_lanes(self.b, self.count), vector, v.constant(neutral))
            total = combine.emit(self.b, total, vector)
        return total

    def add_to_columns(self, operand: int, walk: int, vectors: list[Any]) -> None:
        """The first row of a group adds to zeros, whatever is in memory."""
        b, group = self.b, INT64(SUMMED_ROWS)
        sums = b.gep(self.operands[operand], [b.mul(b.udiv(self.row, group), self.pitches[walk])])
        is_first = b.icmp_signed("==", b.urem(self.row, group), INT64(0))
        kept = v.splat.emit(b, b.bitcast(b.sext(b.not_(is_first), ir.IntType(32)), ir.FloatType()))
        for column, vector in zip(self.columns, vectors, strict=True):
            v.store.emit(b, sums, column, b.fadd(v.both.emit(b, v.load.emit(b, sums, column), kept), vector))


_addresses: dict[Loop, int] = {}
_numbers = itertools.count()


@functools.cache
def _engine() -> Any:
    triple, processor, features = TARGET
    machine = binding.Target.from_triple(triple).create_target_machine(processor, features, opt=1, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def loop_at(address: int) -> Loop:
    """The loop whose function this is."""
    return next(loop for loop, each in _addresses.copy().items() if each == address)


def addresses_of(loops: Iterable[Loop]) -> dict[Loop, int]:
    """Where the function of each loop is. New ones are compiled together, which takes a few milliseconds each."""
    with global_compiler_lock:
        if names := {loop: f"loop{next(_numbers)}" for loop in dict.fromkeys(loops) if loop not in _addresses}:
            source = ir.Module()
            source.triple = TARGET[0]
            for loop, name in names.items():
                _Writer(loop, new_function(source, name, pointers.LOOP.args))
            _engine().add_module(module := binding.parse_assembly(str(source)))
            _engine().finalize_object()
            _addresses.update({loop: _engine().get_function_address(name) for loop, name in names.items()})
            _engine().remove_module(module)  # the machine code stays
    return _addresses
