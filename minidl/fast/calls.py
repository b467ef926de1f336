"""Recorded calls, and the passes that make a list of them quicker to run."""

from dataclasses import dataclass, field
from typing import Any

from minidl.fast import products
from minidl.fast.elementwise import BLOCK
from minidl.fast.machine import ARENA, SCRATCH
from minidl.fast.memory import Buffer, Place, lay_out
from minidl.fast.vectors import LANES

MOST_OPERATIONS = 60  # in one formula, so that its intermediate blocks fit in the scratch memory
# How an operand of a formula is read: (bytes that it moves for each value, index mask).
STREAM, FIXED, SCALAR = (4, -1), (0, -1), (0, 0)
Operand = tuple[Place, tuple[int, int]]


@dataclass
class Operation:
    """One element-wise operation: its result, then its two inputs."""

    name: str
    operands: list[Operand]
    period: int = 0


@dataclass
class Call:
    """One call of a kernel, which writes to its argument `out`, or one formula of `operations`."""

    kernel: Any
    cycles: int
    arguments: dict[str, Any]
    #: Calls in different lanes work on different rows of a batch, and can run at the same time.
    lane: int | None
    operations: list[Operation] = field(default_factory=list)

    def buffers(self) -> list[Buffer]:
        """The temporary buffers that it uses."""
        places = [*self.arguments.values(), *(place for each in self.operations for place, _ in each.operands)]
        return [place.buffer for place in places if isinstance(place, Place) and place.buffer.slot == ARENA]

    def written(self) -> Buffer:
        """Where its result goes."""
        return (self.operations[-1].operands[0][0] if self.operations else self.arguments["out"]).buffer


def without_dead(calls: list[Call]) -> list[Call]:
    """Drop calls whose results nothing reads, such as the gradients of frozen weights."""
    needed: set[Buffer] = set()
    kept = []
    for call in reversed(calls):
        if call.written().slot != ARENA or call.written() in needed:
            needed.update(call.buffers())
            kept.append(call)
    return kept[::-1]


def fold_sums(calls: list[Call], zeros: Buffer) -> list[Call]:
    """Turn `a @ b + bias` and `grad += a @ b` into one call each."""
    last_use = {buffer: call for call in calls for buffer in call.buffers()}
    kept: list[Call] = []
    for call in calls:
        product = kept[-1].arguments if kept and kept[-1].kernel is products.product else {}
        is_open = product and product["start"].buffer is zeros and last_use.get(product["out"].buffer) is call
        is_whole = is_open and call.operations and call.arguments["size"] == product["out"].buffer.size
        if not (is_whole and _fold(product, *call.operations[::-1])):
            kept.append(call)
    return kept


def _fold(product: dict[str, Any], last: Operation, *before: Operation) -> bool:
    (out, _), *inputs = last.operands
    others = [operand for operand in inputs if operand != (product["out"], STREAM)]
    is_bias = [(each.name, each.period) for each in before] == [("tile", product["width"])]
    if last.name != "add" or len(others) != 1 or others[0][1] != STREAM or (before and not is_bias):
        return False
    product.update(out=out, start=before[0].operands[1][0] if is_bias else others[0][0], start_moves=not is_bias)
    return True


def merge_formulas(calls: list[Call]) -> list[Call]:
    """Join neighbouring operations of one size, and keep what only they use in blocks of scratch memory."""
    merged: list[Call] = []
    for call in calls:
        last = merged[-1] if merged else None
        has_room = last and 0 < len(last.operations) < MOST_OPERATIONS
        if last and has_room and (last.arguments, last.lane) == (call.arguments, call.lane):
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
            _move_to_scratch(call.operations, {buffer for buffer in call.buffers() if len(users[buffer]) == 1})
    return merged


def _move_to_scratch(operations: list[Operation], private: set[Buffer]) -> None:
    for buffer in private:
        buffer.size = BLOCK + LANES
    lay_out([[place.buffer for place, _ in each.operands if place.buffer in private] for each in operations], SCRATCH)
    for each in operations:
        each.operands = [(place, FIXED if place.buffer in private else how) for place, how in each.operands]
