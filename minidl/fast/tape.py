"""Recording kernel calls, tidying them, and encoding them for `machine.replay`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.fast import elementwise, machine, products
from minidl.fast.elementwise import BLOCK, OPERATIONS, SLOT_BITS
from minidl.fast.machine import ABSOLUTE, ARENA, BASES, FIRST_ARRAY, SCRATCH
from minidl.fast.memory import Buffer, Place, arenas, lay_out, scratches
from minidl.fast.symbols import PerStep, Symbol
from minidl.fast.vectors import LANES
from minidl.ops.threads import thread_count, with_helpers
from minidl.settings import Shape

SHARE_CYCLES = 6_000  # a call that takes longer is worth sharing among threads
WAKE_CYCLES = 1_000_000  # and a run that takes longer is worth waking them for
MOST_OPERATIONS = 60  # in one formula, so that its intermediate blocks fit in the scratch memory
# How an operand of a formula is read: (bytes that it moves for each value, index mask).
STREAM, FIXED, SCALAR = (4, -1), (0, -1), (0, 0)


@dataclass
class Operation:
    """One element-wise operation. The first operand is its result."""

    name: str
    operands: list[tuple[Place, tuple[int, int]]]
    period: int = 0


@dataclass
class Call:
    """One call of a kernel, which writes to its argument `out`, or one formula."""

    kernel: Any
    cycles: int
    arguments: dict[str, Any]
    operations: list[Operation] = field(default_factory=list)

    def buffers(self) -> list[Buffer]:
        """The temporary buffers that it uses."""
        places = [
            *self.arguments.values(),
            *(place for each in self.operations for place, _ in each.operands),
        ]
        return [place.buffer for place in places if isinstance(place, Place) and place.buffer.slot == ARENA]


class Tape:
    """Calls on symbols. After `finish`, `run` replays them on real arrays, from any number of threads."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.arrays: list[np.ndarray] = []  # whatever the tape holds an address of
        self.slot_count = FIRST_ARRAY
        self.per_step: list[PerStep] = []
        self.per_step_buffer = Buffer()
        self._zeros = self.constant(0)

    def new(self, shape: Shape) -> Symbol:
        """A temporary array."""
        if math.prod(shape) >= 2**31:
            raise ValueError(
                f"An array of shape {shape} is too large for one batch. Use a smaller batch_size."
            )
        return Symbol(self, Place(Buffer(math.prod(shape))), shape)

    def slot(self, buffer: Buffer) -> None:
        """Make this buffer the next of the arrays that `run` is given."""
        buffer.slot, self.slot_count = self.slot_count, self.slot_count + 1

    def input(self, shape: Shape) -> Symbol:
        """The next of the arrays that `run` is given."""
        symbol = self.new(shape)
        self.slot(symbol.place.buffer)
        return symbol

    def output(self, symbol: Symbol) -> Shape:
        """Have this symbol written to the next of the arrays that `run` is given."""
        symbol = symbol.plain()
        if symbol.place.buffer.slot != ARENA or symbol.place.buffer.size != symbol.size:
            symbol = symbol * 1
        self.slot(symbol.place.buffer)
        return symbol.shape

    def existing(self, array: np.ndarray) -> Symbol:
        """A C-ordered array that stays where it is, such as a parameter's."""
        assert array.flags.c_contiguous
        self.arrays.append(array)
        return Symbol(self, Place(Buffer(array.size, ABSOLUTE, array.ctypes.data)), array.shape)

    def constant(self, value: Any) -> Symbol:
        """A copy of an array, or a vector full of one number."""
        return self.existing(np.full(np.shape(value) or LANES, value, np.float32))

    def zeros(self, size: int) -> Symbol:
        """At least this many zeros, in the one buffer that stands for nothing to add."""
        if size > self._zeros.place.buffer.size:
            vars(self._zeros.place.buffer).update(vars(self.constant(np.zeros(size)).place.buffer))
        return self._zeros

    def call(self, kernel: Any, cycles: int, **arguments: Any) -> None:
        """Record a call that takes roughly this many cycles."""
        for name, value in arguments.items():
            value = self.existing(value) if isinstance(value, np.ndarray) else value
            arguments[name] = value.place if isinstance(value, Symbol) else value
        self.calls.append(Call(kernel, cycles, arguments))

    def operate(self, name: str, out: Symbol, inputs: Sequence[Any]) -> None:
        """Record an element-wise operation, whose inputs are broadcast to the shape of `out`."""
        call = Call(
            elementwise.formula, out.size // (2 if name in ("exp", "log", "tanh") else 8), {"size": out.size}
        )
        operands = [self._operand(each, out.shape, call.operations) for each in inputs]
        call.operations.append(Operation(name, [(out.place, STREAM), operands[0], operands[-1]]))
        self.calls.append(call)

    def _operand(self, value: Any, shape: Shape, before: list[Operation]) -> tuple[Place, tuple[int, int]]:
        if isinstance(value, PerStep):
            self.per_step.append(value)
            return Place(self.per_step_buffer, (len(self.per_step) - 1) * LANES), SCALAR
        if not isinstance(value, Symbol):
            if np.ndim(value) == 0:
                return self.constant(value).place, SCALAR
            value = self.constant(value)
        value = value.plain()
        own = (1,) * (len(shape) - value.ndim) + value.shape
        if np.broadcast_shapes(own, shape) != shape:
            raise ValueError(f"An array of shape {value.shape} does not fit one of shape {shape}.")
        size = math.prod(shape)
        if value.size == size:
            return value.place, STREAM
        for axis in range(len(shape) + 1):
            is_column = own[:axis] == shape[:axis] and math.prod(own[axis:]) == 1
            if is_column or (own[axis:] == shape[axis:] and math.prod(own[:axis]) == 1):
                spread, source = (self.new(shape).place, STREAM), (value.place, FIXED)
                before.append(
                    Operation(
                        "repeat" if is_column else "tile", [spread, source, source], math.prod(shape[axis:])
                    )
                )
                return spread
        strides = tuple(
            stride * (n > 1) for n, stride in zip(own, Symbol(self, value.place, own).strides, strict=True)
        )
        return Symbol(self, value.place, shape, strides).plain().place, STREAM

    def finish(self) -> None:
        """Optimise and encode the calls."""
        if self.per_step:
            self.slot(self.per_step_buffer)
        calls = _merge_formulas(_fold_sums(_without_dead(self.calls), self._zeros.place.buffer))
        self.arena_bytes = lay_out([call.buffers() for call in calls])
        self.code = np.zeros((len(calls), machine.CALL_WORDS), np.int64)
        stage_end = len(calls)
        for index, call in reversed(list(enumerate(calls))):
            is_shared = call.cycles > SHARE_CYCLES
            stage_end = index + 1 if is_shared else stage_end
            words = self._words(call)
            self.code[index, : 3 + len(words)] = (
                machine.KERNELS.index(call.kernel),
                stage_end,
                is_shared,
                *words,
            )
            stage_end = index if is_shared else stage_end
        shared = sum(call.cycles for call in calls if call.cycles > SHARE_CYCLES)
        self.shared_cycles = shared if shared > MIN_SHARED else 0
        self._replay, self._start = machine.replay(), (self.code.ctypes.data, len(calls))
        self._scratch_bytes = machine.SCRATCH_BYTES + 8 * self.slot_count
        self.calls = []

    def _words(self, call: Call) -> list[int]:
        if call.operations:
            rows = [
                [
                    OPERATIONS.index(each.name),
                    each.period,
                    *(n for place, how in each.operands for n in (place.word(), *how)),
                ]
                for each in call.operations
            ]
            operations = self.existing(np.array(rows, np.int64)).place
            call.arguments.update(operations=operations, length=len(rows), bases=Place(Buffer(slot=BASES)))
        values = [call.arguments[name] for name in machine.parameters(call.kernel)]
        return [value.word() if isinstance(value, Place) else int(value) << SLOT_BITS for value in values]

    def run(self, arrays: list[np.ndarray], steps: int = 1, strides: Sequence[int] = ()) -> None:
        """Replay the tape `steps` times. Each step, each of `arrays` moves on by its stride, in bytes."""
        arena, arena_address = arenas.take(self.arena_bytes)
        numbers = [arena_address, 0]
        for index, array in enumerate(arrays):
            numbers += address_of(array), strides[index] if strides else 0
        slots = np.array(numbers, np.int64)
        threads = 1 if self.shared_cycles * steps < WAKE_CYCLES else thread_count()
        if threads == 1:
            return self._replay(*self._start, slots, steps, scratches.take(self._scratch_bytes)[1], 0, 0, 1)
        counters = np.zeros((threads + 1) * machine.COUNTER_WORDS, np.int64)

        def work(thread: int, in_use: Any = (arena, arrays)) -> None:
            scratch = scratches.take(self._scratch_bytes)[1]
            self._replay(*self._start, slots, steps, scratch, counters.ctypes.data, thread, threads)

        with_helpers(work, threads)


MIN_SHARED = 100_000


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def _written(call: Call) -> Buffer:
    return (call.operations[-1].operands[0][0] if call.operations else call.arguments["out"]).buffer


def _without_dead(calls: list[Call]) -> list[Call]:
    """Drop calls whose results nothing reads, such as the loss's gradient in `evaluate`."""
    needed: set[Buffer] = set()
    kept = []
    for call in reversed(calls):
        if _written(call).slot != ARENA or _written(call) in needed:
            needed.update(call.buffers())
            kept.append(call)
    return kept[::-1]


def _fold_sums(calls: list[Call], zeros: Buffer) -> list[Call]:
    """Turn `a @ b + bias` and `grad += a @ b` into one call each."""
    last_use = {buffer: call for call in calls for buffer in call.buffers()}
    kept: list[Call] = []
    for call in calls:
        product = kept[-1].arguments if kept and kept[-1].kernel is products.product else None
        if (
            product
            and product["start"].buffer is zeros
            and call.operations
            and last_use.get(product["out"].buffer) is call
        ):
            *before, last = call.operations
            (out, _), *inputs = last.operands
            others = [operand for operand in inputs if operand != (product["out"], STREAM)]
            is_bias = [(each.name, each.period) for each in before] == [("tile", product["width"])]
            if last.name == "add" and len(others) == 1 and others[0][1] == STREAM and (is_bias or not before):
                start = before[0].operands[1][0] if is_bias else others[0][0]
                product.update(out=out, start=start, start_moves=not is_bias)
                continue
        kept.append(call)
    return kept


def _merge_formulas(calls: list[Call]) -> list[Call]:
    """Join neighbouring operations of one size, and keep what only they use in scratch blocks."""
    merged: list[Call] = []
    for call in calls:
        last = merged[-1] if merged else call
        if (
            last is not call
            and call.operations
            and last.arguments == call.arguments
            and len(last.operations) < MOST_OPERATIONS
        ):
            last.operations += call.operations
            last.cycles += call.cycles
        else:
            merged.append(call)
    users: dict[Buffer, set[int]] = {}
    for index, call in enumerate(merged):
        for buffer in call.buffers():
            users.setdefault(buffer, set()).add(index)
    for call in merged:
        if call.operations:
            private = {buffer for buffer in call.buffers() if len(users[buffer]) == 1}
            uses = [
                [place.buffer for place, _ in each.operands if place.buffer in private]
                for each in call.operations
            ]
            for buffer in private:
                buffer.slot, buffer.size = SCRATCH, BLOCK + LANES
            lay_out(uses)
            for each in call.operations:
                each.operands = [
                    (place, FIXED if place.buffer in private else how) for place, how in each.operands
                ]
    return merged
