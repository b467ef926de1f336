"""Recording kernel calls, and encoding them for `machine.replay`."""

import functools
import math
import os
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.fast.checks import Needs, misfit
from minidl.fast.kernels import machine
from minidl.fast.kernels.machine import ABSOLUTE, ARENA, FIRST_ARRAY, SCRATCH
from minidl.fast.kernels.maths import COSTLY
from minidl.fast.listing import Listing
from minidl.fast.passes import encoding
from minidl.fast.passes.calls import Call, Inclusion
from minidl.fast.passes.memory import FLOAT, Buffer, Place, aligned, arenas, scratches
from minidl.fast.passes.merging import merge_formulas
from minidl.fast.passes.shortening import shortened
from minidl.fast.sharing import Sharing
from minidl.fast.trace.rules import RULES
from minidl.fast.trace.symbols import PerStep, Symbol, TraceError, held_as
from minidl.support.arguments import Shape
from minidl.support.threads import with_helpers

_TABLE = np.dtype(np.int32)


class Tape:
    """Calls on symbols. After `finish`, `run` replays them on real arrays, from any number of threads."""

    def __init__(self) -> None:
        self.rules = RULES
        self.calls: list[Call] = []
        self.lane: int | None = None
        self.per_step: list[PerStep] = []
        self._per_step_buffer = Buffer(is_splat=True)
        self._arrays: list[np.ndarray] = []  # whatever the tape holds an address of
        self._kept: dict[Any, Place] = {}  # tables and constants, by identity and by content
        self._numbers: dict[tuple[type, float], Symbol] = {}
        self._scalars: dict[int, float] = {}  # by address, to be shown
        self._existing: dict[tuple[int, int], Buffer] = {}
        self._given: list[Buffer] = []  # what stands for each of the arrays that `run` is given
        self._picks: set[tuple[int, int, int]] = set()

    def new(self, shape: Shape, dtype: np.dtype = FLOAT) -> Symbol:
        """A temporary array."""
        if (size := math.prod(shape)) >= 2**31:
            raise ValueError(f"An array of shape {shape} is too large for one batch. Use a smaller batch_size.")
        return Symbol(self, Place(Buffer(size), 0, ((size, 1),)), tuple(shape), None, dtype)

    def argument(self, shape: Shape) -> Symbol:
        """The next of the arrays that `run` is given."""
        symbol = self.new(shape)
        self._give_slot(symbol.place.buffer)
        return symbol

    def result(self, value: Any) -> Shape:
        """Have this symbol, or constant, written to the next of the arrays that `run` is given."""
        symbol = self.symbol(value)
        if symbol.place.buffer.slot != ARENA or not symbol.place.is_whole():
            symbol = symbol.copy()
        _check_fresh(symbol.place.buffer)
        self._give_slot(symbol.place.buffer)
        return symbol.shape

    def _give_slot(self, buffer: Buffer) -> None:
        buffer.slot = FIRST_ARRAY + len(self._given)
        self._given.append(buffer)

    def picks_rows(self, numbers: Symbol, source: Symbol, length: int) -> None:
        """Note that one argument holds int32 numbers of the rows of another, which has any number of them."""
        numbers.place.buffer.dtype = _TABLE
        self._picks.add((numbers.place.buffer.slot - FIRST_ARRAY, source.place.buffer.slot - FIRST_ARRAY, length))

    def existing(self, array: np.ndarray) -> Symbol:
        """A C-ordered array that stays where it is, such as a parameter's."""
        flags = array.flags if isinstance(array, np.ndarray) and array.dtype == FLOAT else None
        if not (flags and flags.c_contiguous and flags.aligned):
            raise misfit(array, FLOAT, np.size(array), is_written=False)
        start, end = span = array.ctypes.data, array.ctypes.data + array.nbytes
        if span not in self._existing:
            buffer = self._keep(array).buffer
            buffer.aliases = tuple(other for (low, high), other in self._existing.items() if low < end and start < high)
            for other in buffer.aliases:
                other.aliases += (buffer,)
            self._existing[span] = buffer
        return Symbol(self, Place(self._existing[span]), array.shape, writable=flags.writeable)

    def _keep(self, array: np.ndarray) -> Place:
        if id(array) not in self._kept:
            self._arrays.append(array)
            self._kept[id(array)] = Place(Buffer(array.size, ABSOLUTE, array.ctypes.data))
        return self._kept[id(array)]

    def symbol(self, value: Any) -> Symbol:
        """The symbol for anything that may meet one in a formula. A constant is copied as it is now."""
        if isinstance(value, Symbol):
            if value.tape is not self:
                raise TraceError("an array that was kept from another call")
            return value
        if isinstance(value, PerStep):
            self.per_step.append(value)
            return Symbol(self, Place(self._per_step_buffer, len(self.per_step) - 1), (), writable=False)
        if type(value) in (int, float) and value:  # most constants are these, over and over
            if (kind := (type(value), value)) not in self._numbers:
                self._numbers[kind] = self._constant(value)
            return self._numbers[kind]
        return self._constant(value)

    def _constant(self, value: Any) -> Symbol:
        given = np.asarray(value)
        dtype = held_as(np.dtype(int) if given.dtype.kind in "iu" else given.dtype)
        if isinstance(value, np.ndarray | np.generic) and given.dtype != FLOAT and not _fits_float32(given):
            raise TraceError("a constant beyond the range of float32")
        data = given.astype(FLOAT).tobytes()
        if data not in self._kept:
            place = self._kept[data] = self._keep(values := aligned(len(data)).view(FLOAT))
            values[...] = np.frombuffer(data, FLOAT)
            if given.size == 1:
                place.buffer.is_splat, place.buffer.number = True, float(values[0])
                self._scalars[place.buffer.start] = float(values[0])
        return Symbol(self, self._kept[data], given.shape, None, dtype, writable=False)

    def call(self, kernel: Any, cycles: int, out: Symbol, **arguments: Any) -> None:
        """Record a call that takes roughly this many cycles. Any array among its arguments is a table."""
        places, numbers = {"out": out.place}, {}
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                if value.dtype != _TABLE or not value.flags.c_contiguous:
                    raise misfit(value, _TABLE, value.size, is_written=False)
                places[name] = self._keep(value)
            elif type(value) is Symbol:
                places[name] = value.place
            elif type(value) is Place:
                places[name] = value
            else:
                numbers[name] = int(value)
        self._record(Call(kernel, cycles, self.lane, places, numbers), out)

    def operate(self, name: str, out: Symbol, inputs: Sequence[Symbol]) -> None:
        """Record an element-wise operation, whose inputs are broadcast to the shape of `out`."""
        places = {"out": out.place}
        for side, each in zip("xy", inputs, strict=False):
            place = each.place_as(out.shape)
            if place.may_overlap(out.place) and place != out.place:  # NumPy acts as if it had read them all first
                place = each.copy().place_as(out.shape)
            places[side] = place
        cycles = out.size // (2 if name in COSTLY else 8)
        self._record(Call(name, cycles, self.lane, places, {"size": out.size}), out)

    def reduce(self, name: str, out: Symbol, x: Symbol) -> None:
        """Record one of the `loops.REDUCTIONS` of a plain matrix."""
        places, numbers = {"out": out.place, "x": x.place}, {"size": x.size, "width": x.shape[1]}
        self._record(Call(name, x.size // 8 + 4 * len(x), self.lane, places, numbers), out)

    def _record(self, call: Call, out: Symbol) -> None:
        if not out.writable:
            raise ValueError("An array that is read-only cannot be written to. Change a copy of it.")
        for place in call.places.values():
            if place.buffer.family_writes:
                _check_fresh(place.buffer)
        if count := out.place.buffer.family_writes:
            out.place.buffer.writes_seen = count[0] = count[0] + 1
        if out.size:
            self.calls.append(call)

    def include(self, other: Tape, symbols: Sequence[Symbol]) -> None:
        """Record, within a lane, a run of a finished tape on these plain symbols. Equal chunks so share a recording."""
        needs = list(zip(symbols, other._needs.arrays, strict=True))
        for symbol, (_, size, is_written) in needs:
            if self.lane is None or not symbol.is_plain or symbol.size != size or is_written > symbol.writable:
                raise ValueError(f"An included tape needs a lane, and {size} plain values where it got {symbol}.")
            _check_fresh(symbol.place.buffer)
        memory = [self.new((size // 4,)) for size in (other._bases_at, other._arena_bytes)]
        places = {str(slot): each.place for slot, each in enumerate([*memory, *symbols], SCRATCH)}
        changed = [symbol.place.buffer for symbol, (_, _, is_written) in needs if is_written]
        self._scalars |= other._scalars
        self.calls.append(Inclusion(other, other._cycles, self.lane, places, {}, changed))

    def finish(self) -> None:
        """Optimise the calls, give the temporary arrays their places, and encode it all."""
        if self.per_step:
            self._per_step_buffer.size = len(self.per_step)
            self._give_slot(self._per_step_buffer)
        written = {buffer for call in self.calls for buffer in call.written()}
        self._needs = Needs([(each.dtype, each.size, each in written) for each in self._given], self._picks)
        self._pack, self._still = struct.Struct(f"{2 * len(self._given) + 2}q").pack, [0] * len(self._given)
        final, frame = encoding.spelled_out(merge_formulas(shortened(self.calls)), FIRST_ARRAY + len(self._given))
        stages = encoding.in_stages(final)
        self._bases_at, self._arena_bytes = encoding.place_buffers(stages)
        self._included = {call.kernel for call in final if isinstance(call, Inclusion)}
        self._slot_count: int = frame + max((other._slot_count for other in self._included), default=0)
        self.code = encoding.encoded(stages, frame, self._keep)
        self._cycles = encoding.total_cycles(final)
        self._sharing = Sharing(sum(encoding.total_cycles(stage) for stage in stages if encoding.parts_of(stage) != 1))
        self._replay, self._start = machine.replay(), (self.code.ctypes.data, len(self.code))
        del self.calls, self._kept, self._numbers, self._existing
        if os.environ.get("MINIDL_SHOW_TAPES") == "1":
            print(self, end="\n\n", file=sys.stderr)

    def __str__(self) -> str:
        """The calls of a finished tape, stage by stage."""
        return str(Listing(self.code, self._scalars)) if hasattr(self, "code") else "a tape that is being recorded"

    def run(self, arrays: list[np.ndarray], steps: int = 1, strides: Sequence[int] = ()) -> None:
        """Replay the tape `steps` times. Each step, each of `arrays` moves on by its stride, in bytes."""
        self._needs.check(arrays, steps, strides)
        arrays = [arenas.take(self._arena_bytes)[0], *arrays]
        slots = self._pack(*map(id, arrays), 0, *(strides or self._still))
        if self._sharing.is_worthwhile(steps):
            self._sharing.run(functools.partial(self._run_on_threads, arrays, slots, steps), steps)
        else:
            self._take_part(slots, steps, 0, 0, 1)

    def _run_on_threads(self, arrays: list[np.ndarray], slots: bytes, steps: int, threads: int) -> None:
        counters = np.zeros(
            (1 + max(threads, self.code[:, machine.PARTS].max(initial=0))) * machine.COUNTER_WORDS, np.int64
        )

        def work(thread: int, in_use: Any = arrays) -> None:  # a helper may outlive a Ctrl-C
            self._take_part(slots, steps, counters.ctypes.data, thread, threads)

        with_helpers(work, threads)

    def _take_part(self, slots: bytes, steps: int, counters: int, thread: int, threads: int) -> None:
        scratch = scratches.take(self._bases_at + 8 * self._slot_count)
        self._replay(*self._start, slots, steps, scratch[1], scratch[1] + self._bases_at, counters, thread, threads)


def _fits_float32(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        narrow = values.astype(FLOAT)
    return not (np.isinf(narrow) > np.isinf(values)).any()


def _check_fresh(buffer: Buffer) -> None:
    if buffer.family_writes and buffer.family_writes[0] != buffer.writes_seen:
        raise TraceError("writing through a reshape that may be a view or a copy")
