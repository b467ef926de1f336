"""Recording a loop: its body once, on stand-ins that move along the sequences as the tape is replayed."""

from collections.abc import Callable
from typing import Any

from minidl.fast.kernels.machine import ARENA, FIRST_ARRAY
from minidl.fast.passes.calls import Call, Repetition, writers
from minidl.fast.passes.encoding import total_cycles
from minidl.fast.passes.memory import Buffer, Place
from minidl.fast.passes.merging import merge_formulas
from minidl.fast.passes.shortening import shortened
from minidl.fast.tape import Tape
from minidl.fast.trace.symbols import Symbol
from minidl.support import trees

_MOVING = FIRST_ARRAY  # any slot but the arena's will do, until the tape gives each stand-in its own


class Loop:
    """One loop on a tape, which runs `step` as `layers.looping.scan` does."""

    def __init__(self, tape: Tape, turns: int, reverse: bool) -> None:
        self.tape, self.turns, self.reverse = tape, turns, reverse
        #: For each stand-in, where it points at the first turn, and how many values it then moves at each.
        self.starts: dict[Buffer, Place] = {}
        self.strides: dict[Buffer, int] = {}
        self.stacks: dict[Buffer, Symbol] = {}

    def record(self, step: Callable[..., Any], state: list[Any], sequences: tuple[Any, ...]) -> tuple[list[Any], Any]:
        """The last state, and each of the step's outputs with the steps as its first axis."""
        tape = self.tape
        state = [tape.symbol(each).copy() for each in state]
        earlier, tape.calls = tape.calls, []
        self.outside = writers(earlier)
        new_state, outputs = step(state, *trees.mapped(self._at_this_step, sequences))
        stacks = trees.mapped(self._stacked, outputs)
        for carried, new in zip(state, [tape.symbol(each).copy() for each in new_state], strict=True):
            carried[...] = new
        body, tape.calls = tape.calls, earlier
        tape.calls.append(self._repetition(body))
        return state, stacks

    def _is_outside(self, buffer: Buffer) -> bool:
        return buffer in self.outside or buffer.is_splat

    def _move(self, stand_in: Buffer, buffer: Buffer, stride: int) -> Buffer:
        stand_in.slot = _MOVING
        self.starts[stand_in] = Place(buffer, (self.turns - 1) * stride if self.reverse else 0)
        self.strides[stand_in] = -stride if self.reverse else stride
        return stand_in

    def _stand_in(self, buffer: Buffer, stride: int) -> Buffer:
        return self._move(Buffer(buffer.size, is_splat=buffer.is_splat, number=buffer.number), buffer, stride)

    def _at_this_step(self, sequence: Any) -> Symbol | None:
        if sequence is None:
            return None
        whole = self.tape.symbol(sequence)
        place = Place(self._stand_in(whole.place.buffer, whole.strides[0]), whole.place.offset)
        return Symbol(self.tape, place, whole.shape[1:], whole.strides[1:], whole.dtype, writable=False)

    def _stacked(self, output: Any) -> Symbol:
        """An array that the body makes is made right in its place among those of all the steps."""
        output = self.tape.symbol(output)
        buffer = output.place.buffer
        is_own = buffer in self.stacks or (buffer.slot == ARENA and not self._is_outside(buffer))
        if not (is_own and output.place.is_whole()):
            buffer = output.copy().place.buffer
        if buffer not in self.stacks:
            self.stacks[buffer] = self.tape.new((self.turns, output.size))
            self._move(buffer, self.stacks[buffer].place.buffer, output.size)
        return Symbol(self.tape, self.stacks[buffer].place, (self.turns, *output.shape), None, output.dtype)

    def _repetition(self, body: list[Call]) -> Repetition:
        """The body reaches the tape's temporary arrays through stand-ins too, so each can be optimised by itself."""
        still: dict[Buffer, Buffer] = {}
        for call in body:
            for name, place in call.places.items():
                if place.buffer.slot == ARENA and self._is_outside(place.buffer):
                    if place.buffer not in still:
                        still[place.buffer] = self._stand_in(place.buffer, 0)
                    call.places[name] = place._replace(buffer=still[place.buffer])
        body = merge_formulas(shortened(body))
        direct = [each for call in body for each in call.used() if each.slot != ARENA and each not in self.starts]
        places = [*self.starts.values(), *map(Place, dict.fromkeys(direct))]
        written = [each for each in writers(body) if each.slot != ARENA]
        changed = [self.starts[each].buffer if each in self.starts else each for each in written]
        named = {str(number): place for number, place in enumerate(places)}
        cycles = self.turns * total_cycles(body)
        return Repetition(None, cycles, self.tape.lane, named, {}, changed, body, self.turns, self.strides)
