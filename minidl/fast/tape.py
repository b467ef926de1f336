"""Recording kernel calls, and encoding them for `machine.replay`."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.fast import calls, elementwise, machine
from minidl.fast.calls import FIXED, SCALAR, STREAM, Call, Operand, Operation
from minidl.fast.elementwise import OPERATIONS
from minidl.fast.machine import ABSOLUTE, ARENA, BASES, FIRST_ARRAY, SCRATCH
from minidl.fast.memory import FLOAT, Buffer, Place, arenas, lay_out, misfit, scratches
from minidl.fast.sharing import SHARED_CALL, Sharing
from minidl.fast.symbols import PerStep, Symbol
from minidl.fast.vectors import LANES
from minidl.support.arguments import Shape
from minidl.support.threads import with_helpers

SCRATCH_BYTES = 1 << 19  # for lists of k, and the blocks of formulas


class Tape:
    """Calls on symbols. After `finish`, `run` replays them on real arrays, from any number of threads."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.lane: int | None = None
        self.per_step: list[PerStep] = []
        self._per_step_buffer = Buffer()
        self._arrays: list[np.ndarray] = []  # whatever the tape holds an address of
        self._given: list[Buffer] = []  # what stands for each of the arrays that `run` is given
        self._picks: set[tuple[int, int, int]] = set()
        self._zeros = self.constant(0)

    def new(self, shape: Shape) -> Symbol:
        """A temporary array."""
        if math.prod(shape) >= 2**31:
            raise ValueError(f"An array of shape {shape} is too large for one batch. Use a smaller batch_size.")
        return Symbol(self, Place(Buffer(math.prod(shape))), shape)

    def argument(self, shape: Shape) -> Symbol:
        """The next of the arrays that `run` is given."""
        symbol = self.new(shape)
        self._give_slot(symbol.place.buffer)
        return symbol

    def result(self, symbol: Symbol) -> Shape:
        """Have this symbol written to the next of the arrays that `run` is given."""
        symbol = symbol.plain()
        if symbol.place.buffer.slot != ARENA or symbol.place.buffer.size != symbol.size:
            symbol = symbol * 1
        self._give_slot(symbol.place.buffer)
        return symbol.shape

    def _give_slot(self, buffer: Buffer) -> None:
        buffer.slot = FIRST_ARRAY + len(self._given)
        self._given.append(buffer)

    def picks_rows(self, numbers: Symbol, source: Symbol, length: int) -> None:
        """Note that one argument holds int32 numbers of the rows of another, which has any number of them."""
        numbers.place.buffer.dtype = np.dtype(np.int32)
        self._picks.add((numbers.place.buffer.slot - FIRST_ARRAY, source.place.buffer.slot - FIRST_ARRAY, length))

    def existing(self, array: np.ndarray, dtype: np.dtype = FLOAT) -> Symbol:
        """A C-ordered array that stays where it is, such as a parameter's."""
        if not (
            isinstance(array, np.ndarray)
            and array.dtype == dtype
            and (flags := array.flags).c_contiguous
            and flags.aligned
        ):
            raise misfit(array, dtype, np.size(array), is_written=False)
        self._arrays.append(array)
        return Symbol(
            self, Place(Buffer(array.size, ABSOLUTE, array.ctypes.data, dtype, not flags.writeable)), array.shape
        )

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
            value = self.existing(value, np.dtype(np.int32)) if isinstance(value, np.ndarray) else value
            arguments[name] = value.place if isinstance(value, Symbol) else value
        self.calls.append(Call(kernel, cycles, arguments, self.lane))

    def operate(self, name: str, out: Symbol, inputs: Sequence[Any]) -> None:
        """Record an element-wise operation, whose inputs are broadcast to the shape of `out`."""
        cycles = out.size // (2 if name in ("exp", "log", "tanh") else 8)
        call = Call(elementwise.formula, cycles, {"size": out.size}, self.lane)
        operands = [self._operand(each, out.shape, call.operations) for each in inputs]
        call.operations.append(Operation(name, [(out.place, STREAM), operands[0], operands[-1]]))
        self.calls.append(call)

    def _operand(self, value: Any, shape: Shape, before: list[Operation]) -> Operand:
        if isinstance(value, PerStep):
            self.per_step.append(value)
            return Place(self._per_step_buffer, (len(self.per_step) - 1) * LANES), SCALAR
        if not isinstance(value, Symbol):
            if np.ndim(value) == 0:
                return self.constant(value).place, SCALAR
            value = self.constant(value)
        value = value.reshape((1,) * (len(shape) - value.ndim) + value.shape)
        if value.shape == shape:
            return value.place, STREAM
        if np.broadcast_shapes(value.shape, shape) != shape:
            raise ValueError(f"An array of shape {value.shape} does not fit one of shape {shape}.")
        for axis in range(len(shape) + 1):
            is_column = value.shape[:axis] == shape[:axis] and value.size == math.prod(shape[:axis])
            if is_column or (value.shape[axis:] == shape[axis:] and value.size == math.prod(shape[axis:])):
                spread, source = (self.new(shape).place, STREAM), (value.place, FIXED)
                name = "repeat" if is_column else "tile"
                before.append(Operation(name, [spread, source, source], math.prod(shape[axis:])))
                return spread
        strides = tuple(stride * (size > 1) for size, stride in zip(value.shape, value.strides, strict=True))
        return Symbol(self, value.place, shape, strides).plain().place, STREAM

    def finish(self) -> None:
        """Optimise the calls, give the temporary arrays their places, and encode it all."""
        if self.per_step:
            self._per_step_buffer.size = len(self.per_step) * LANES
            self._give_slot(self._per_step_buffer)
        final = calls.merge_formulas(calls.fold_sums(calls.without_dead(self.calls), self._zeros.place.buffer))
        written = {call.written() for call in self.calls}
        if any(buffer.read_only for buffer in written):
            raise ValueError("The kernels cannot write to a read-only array. Pass a copy of it.")
        self._needs = [(buffer.dtype, buffer.size, buffer in written) for buffer in self._given]
        del self.calls, self._zeros  # a symbol refers to its tape, and the cycle would keep weights alive
        # What a lane works on belongs to the thread that runs it.
        self._bases_at = lay_out([call.buffers() for call in final if call.lane is not None], SCRATCH, SCRATCH_BYTES)
        self._arena_bytes = lay_out([call.buffers() for call in final], ARENA)
        self.code, shared_cycles, row = np.zeros((len(final), machine.CALL_WORDS), np.int64), 0, 0
        for _, group in itertools.groupby(final, _stage_of):
            stage = list(group)
            parts = 0 if _is_shared(stage[0]) else 1 + max(call.lane or 0 for call in stage)
            shared_cycles += sum(call.cycles for call in stage) * (parts != 1)
            end = row + len(stage)
            for call in stage:
                words = [machine.KERNELS.index(call.kernel), end, parts, call.lane or 0, *self._words(call)]
                self.code[row, : len(words)], row = words, row + 1
        self._sharing = Sharing(shared_cycles)
        self._replay, self._start = machine.replay(), (self.code.ctypes.data, len(final))

    def _words(self, call: Call) -> list[int]:
        if call.operations:
            rows = [
                [OPERATIONS.index(op.name), op.period, *(n for at, how in op.operands for n in (at.word(), *how))]
                for op in call.operations
            ]
            operations = self.existing(np.array(rows, np.int64), np.dtype(np.int64)).place
            call.arguments.update(operations=operations, length=len(rows), bases=Place(Buffer(slot=BASES)))
        values = [call.arguments[name] for name in machine.parameters(call.kernel)]
        return [value.word() if isinstance(value, Place) else int(value) for value in values]

    def run(self, arrays: list[np.ndarray], steps: int = 1, strides: Sequence[int] = ()) -> None:
        """Replay the tape `steps` times. Each step, each of `arrays` moves on by its stride, in bytes."""
        self._check(arrays, steps, strides)
        arrays = [arenas.take(self._arena_bytes)[0], *arrays]
        slots = np.array([*map(id, arrays), 0, *(strides or [0] * (len(arrays) - 1))], np.int64)
        if self._sharing.is_worthwhile(steps):
            self._sharing.run(functools.partial(self._run_on_threads, arrays, slots, steps), steps)
        else:
            self._take_part(slots, steps, 0, 0, 1)

    def _check(self, arrays: list[np.ndarray], steps: int, strides: Sequence[int]) -> None:
        """The kernels check no index, so whatever they would misread must stop here."""
        if len(arrays) != len(self._needs) or (strides and len(strides) != len(arrays)):
            raise ValueError(f"The tape takes {len(self._needs)} arrays, but got {len(arrays)} with strides {strides}.")
        firsts = [_first_step(*each, steps) for each in zip(arrays, strides, strict=True)] if strides else arrays
        for array, (dtype, size, is_written) in zip(firsts, self._needs):  # noqa: B905  (a keyword takes time)
            if not (
                isinstance(array, np.ndarray) and array.dtype == dtype and array.size >= size
                and (flags := array.flags).c_contiguous and flags.aligned and (flags.writeable or not is_written)
            ):  # fmt: skip
                raise misfit(array, dtype, size, is_written)
        for numbers, source, length in self._picks:
            if (int(arrays[numbers].view(np.uint32).max()) + 1) * length > firsts[source].size:
                raise ValueError(
                    f"Row numbers must be from 0 to {firsts[source].size // length - 1}, but some are not."
                )

    def _run_on_threads(self, arrays: list[np.ndarray], slots: np.ndarray, steps: int, threads: int) -> None:
        counters = np.zeros((1 + max(threads, self.code[:, machine.PARTS].max())) * machine.COUNTER_WORDS, np.int64)

        def work(thread: int, in_use: Any = arrays) -> None:  # a helper may outlive a Ctrl-C
            self._take_part(slots, steps, counters.ctypes.data, thread, threads)

        with_helpers(work, threads)

    def _take_part(self, slots: np.ndarray, steps: int, counters: int, thread: int, threads: int) -> None:
        scratch = scratches.take(self._bases_at + 8 * (FIRST_ARRAY + len(self._needs)))
        self._replay(*self._start, slots, steps, scratch[1], scratch[1] + self._bases_at, counters, thread, threads)


def _first_step(array: np.ndarray, stride: int, steps: int) -> np.ndarray:
    """What the first step sees of an array. One that moves must have a row for each step."""
    if not stride or not isinstance(array, np.ndarray):
        return array
    if array.strides[:1] != (stride,) or len(array) < steps or stride % 4:
        raise ValueError(f"An array of shape {array.shape} does not have {steps} rows that are {stride} bytes apart.")
    return array[:1]


def _is_shared(call: Call) -> bool:
    return call.lane is None and call.cycles > SHARED_CALL


def _stage_of(call: Call) -> object:
    """Neighbours with the same key form a stage: one shared call, a run of small ones, or all the lanes."""
    return id(call) if _is_shared(call) else "small" if call.lane is None else "lanes"
