"""Joining neighbouring element-wise operations into formulas, which make one pass over memory."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from minidl.fast.calls import Call
from minidl.fast.elementwise import BLOCK, LISTED, OPERATIONS, formula
from minidl.fast.machine import ARENA, BASES, SCRATCH
from minidl.fast.memory import Buffer, Place, lay_out, offsets

MOST_OPERATIONS = 60  # in one formula, each with up to three blocks, so that they fit in the scratch memory
# How an operand is read: (bytes that it moves for each value, index mask).
STREAM, FIXED, SCALAR = (4, -1), (0, -1), (0, 0)


class Formula(Call):
    """Operations of one size, applied block by block."""

    def __init__(self, first: Call) -> None:
        super().__init__(formula, 0, first.lane, {}, first.numbers)
        self.operations: list[Call] = []
        self.touched: dict[Buffer, dict[Place, bool]] = {}  # and whether each place is written
        self.steps: list[tuple[str, Place, Place, Place | None]] = []

    def used(self) -> Iterable[Buffer]:
        return self.touched

    def takes(self, call: Call) -> bool:
        """Whether it may join: no operation may see values that another writes for a different block."""
        if call.numbers != self.numbers or call.lane != self.lane or len(self.operations) == MOST_OPERATIONS:
            return False
        for name, place in call.places.items():
            for buffer in (place.buffer, *place.buffer.aliases):
                for other, is_written in self.touched[buffer].items() if buffer in self.touched else ():
                    if (is_written or name == "out") and other != place and place.may_overlap(other):
                        return False
        return True

    def add(self, call: Call) -> None:
        self.operations.append(call)
        self.cycles += call.cycles
        for name, place in call.places.items():
            places = self.touched.setdefault(place.buffer, {})
            places[place] = name == "out" or places.get(place, False)

    def lower(self, users: Counter[Buffer]) -> None:
        """Spell out the steps. Strided arrays pass through blocks, and what only this formula uses stays in them."""
        blocks: dict[Place, Place] = {}
        for buffer, places in list(self.touched.items()):
            is_private = users[buffer] == len(places) == 1 and buffer.slot == ARENA and next(iter(places)).is_plain()
            for place in () if buffer.is_splat else places:
                if is_private or not place.is_plain():
                    blocks[place] = Place(Buffer(BLOCK))
            if is_private:
                del self.touched[buffer]
        unread = {place for place in blocks if not place.is_plain()}
        for call in self.operations:
            out, x, y = call.places["out"], call.places["x"], call.places.get("y")
            if call.kernel == "copy" and out.is_plain() and x in unread:
                self.steps.append(("read", blocks.get(out, out), x, None))
                continue
            for place in filter(None, (x, y)):
                if place in unread:
                    unread.remove(place)
                    self.steps.append(("read", blocks[place], place, None))
            result, x, y = blocks.get(out, out), blocks.get(x, x), y and blocks.get(y, y)
            if call.kernel == "copy" and not out.is_plain() and not x.buffer.is_splat:
                unread.add(out)
                result = x
            else:
                unread.discard(out)
                self.steps.append(("either" if call.kernel == "copy" else call.kernel, result, x, y or x))
            if not out.is_plain():
                self.steps.append(("write", out, result, None))
        self.blocks = {block.buffer for block in blocks.values()}
        lay_out([[at.buffer for at in step[1:] if at and at.buffer in self.blocks] for step in self.steps], SCRATCH)

    def encode(self, keep: Callable[[np.ndarray], Place]) -> None:
        """Fill in the kernel's arguments, once every buffer has its place. `keep` gives a table's."""
        words: list[int] = []
        for name, out, x, y in self.steps:
            words.append(OPERATIONS[name])
            strided = None if y else x if name == "read" else out
            for place in (out, x, y) if y else (out, x):
                is_fixed = place is strided or place.buffer in self.blocks
                words += place.word(), *(SCALAR if place.buffer.is_splat else FIXED if is_fixed else STREAM)
            if strided is None:
                words += 0, 0, 0
            elif len(outer := strided.axes[:-1]) > 1:
                words += keep(offsets(*zip(*outer, strict=True))).word(), *FIXED, *strided.axes[-1], LISTED
            else:
                words += 0, *FIXED, *strided.axes[-1], outer[0][1] if outer else 0
        self.places = {"operations": keep(np.array(words, np.int64)), "bases": Place(Buffer(slot=BASES))}
        self.numbers = {**self.numbers, "length": len(self.steps)}


def merge_formulas(calls: list[Call]) -> list[Call]:
    """The calls, with every operation inside a formula."""
    merged: list[Call] = []
    for call in calls:
        if not isinstance(call.kernel, str):
            merged.append(call)
            continue
        if not (merged and isinstance(last := merged[-1], Formula) and last.takes(call)):
            merged.append(last := Formula(call))
        last.add(call)
    users = Counter(buffer for call in merged for buffer in call.used())
    for call in merged:
        if isinstance(call, Formula):
            call.lower(users)
    return merged
