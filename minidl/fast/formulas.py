"""Joining element-wise operations, and sums of their results, into formulas that make one pass over memory."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minidl.fast.calls import Call
from minidl.fast.elementwise import formula
from minidl.fast.loops import ALONG_ROWS, LISTED, OTHER, REDUCTIONS, SUMMED_ROWS, Loop
from minidl.fast.machine import ARENA, BASES, SCRATCH
from minidl.fast.maths import COSTLY
from minidl.fast.memory import Axes, Buffer, Place, as_word, layout, offsets
from minidl.fast.vectors import LANES
from minidl.support.arguments import Shape

MOST_OPERATIONS = 64  # in one formula
LOOK_BACK = 12  # how many calls an operation may be moved past, to join a formula


class Formula(Call):
    """Operations of one size, applied in one loop."""

    def __init__(self, first: Call) -> None:
        super().__init__(formula, 0, first.lane, {}, {})
        self.size, self.operations = first.numbers["size"], list[Call]()
        self.touched: dict[Buffer, dict[Place, bool]] = {}  # and whether each place is written
        self.sums: set[Buffer] = set()
        #: After how many values some operand starts a new row or plane, and the width of any rows that it sums.
        self.cuts, self.width = frozenset([self.size]), 0

    def used(self) -> Iterable[Buffer]:
        return self.touched

    def written(self) -> Iterable[Buffer]:
        changed = [buffer for buffer, places in self.touched.items() if any(places.values())]
        return [each for buffer in changed for each in (buffer, *buffer.aliases)]

    def takes(self, call: Call) -> bool:
        """Whether it may join: all must fit one grid, and none may see what another writes at a different position."""
        if call.numbers["size"] != self.size or len(self.operations) == MOST_OPERATIONS:
            return False
        cuts, widths = sorted(self.cuts | _cuts(call)), {self.width, call.numbers.get("width", 0)} - {0}
        if any(outer % inner for inner, outer in itertools.pairwise(cuts)) or not widths <= {cuts[0]}:
            return False
        for name, place in call.places.items():
            for buffer in (place.buffer, *place.buffer.aliases):
                for other, is_written in self.touched[buffer].items() if buffer in self.touched else ():
                    is_same = other == place and buffer not in self.sums
                    if (is_written or name == "out") and not is_same and place.may_overlap(other):
                        return False
        return True

    def add(self, call: Call) -> None:
        self.operations.append(call)
        self.cycles, self.cuts = self.cycles + call.cycles, self.cuts | _cuts(call)
        if call.kernel in REDUCTIONS:
            self.width = call.numbers["width"]
            self.sums.add(call.places["out"].buffer)
        for name, place in call.places.items():
            places = self.touched.setdefault(place.buffer, {})
            places[place] = name == "out" or places.get(place, False)

    def lower(self, users: Counter[Buffer]) -> None:
        """Work out its `loop`. An array that only this formula uses never leaves the registers."""
        self.grid = grid = (*sorted(self.cuts, reverse=True), 1)
        self.operands: dict[Place, int] = {}
        self.walks: dict[tuple[Axes, int], int] = {}
        steps: list[tuple[Any, ...]] = []
        known: dict[Place, int] = {}  # the step that gave each array's values
        last_writes = {call.places["out"]: call for call in self.operations}

        def step(*what: Any) -> int:
            steps.append(what)
            return len(steps) - 1

        def operand(place: Place, walk: tuple[Axes, int] | None = None) -> tuple[int, int]:
            walk = walk or _walk(((self.size, 0),) if place.buffer.is_splat else place.axes, grid)
            return self.operands.setdefault(place, len(self.operands)), self.walks.setdefault(walk, len(self.walks))

        for call in self.operations:
            out, inputs = call.places["out"], call.inputs()
            for place in inputs:
                if place not in known:
                    known[place] = step("load", *operand(place))
            given = [known[place] for place in inputs]
            if call.kernel in REDUCTIONS:
                pitch = 0 if call.kernel in ALONG_ROWS else -(-self.width // LANES) * LANES
                step(call.kernel, *operand(out, (((1, pitch),), 1)), *given)
                continue
            known[out] = given[0] if call.kernel == "copy" else step(_quickest(call), *given)
            if last_writes[out] is not call:
                continue
            is_private = out.buffer.slot == ARENA and users[out.buffer] == len(self.touched[out.buffer]) == 1
            if is_private and out not in self.operands:
                del self.touched[out.buffer]
            else:
                step("store", *operand(out), known[out])
        walks = [(LISTED if len(rows) > 1 else rows[0][1] and OTHER, _kind(stride)) for rows, stride in self.walks]
        abreast = _abreast([name for name, *_ in steps], grid[-2] // LANES, any(OTHER == kind for _, kind in walks))
        is_ragged = not abreast or grid[-2] % (abreast * LANES) > 0
        self.loop = Loop(tuple(walks), tuple(steps), len(self.operands), abreast, is_ragged)

    def encode(self, address: int, keep: Callable[[np.ndarray], Place]) -> None:
        """Fill in the kernel's arguments, once every buffer has its place. `keep` gives a table's."""
        words = [place.word() for place in self.operands]
        for rows, stride in self.walks:
            pitch = keep(offsets(*zip(*rows, strict=True))).word() if len(rows) > 1 else as_word(rows[0][1])
            words += pitch, as_word(stride)
        names, width = {call.kernel for call in self.operations}, self.grid[-2]
        row_unit = SUMMED_ROWS if "column_sum" in names else 1
        shares_rows = names & ALONG_ROWS.keys() or self.size // width // row_unit >= min(width // (12 * LANES), 8)
        slots = {"bases": Place(Buffer(slot=BASES)), "scratch": Place(Buffer(slot=SCRATCH))}
        self.places = {"words": keep(np.array(words, np.int64)), **slots}
        self.numbers = {"loop": address, "count": len(words), "rows": self.size // width, "width": width}
        self.numbers["row_unit"] = row_unit if shares_rows else 0


def _cuts(call: Call) -> frozenset[int]:
    places = call.inputs() if call.kernel in REDUCTIONS else call.places.values()
    return _cuts_of(call.numbers.get("width"), *(place.axes for place in places if not place.buffer.is_splat))


@functools.lru_cache(1024)
def _cuts_of(width: int | None, *arrays: Axes) -> frozenset[int]:
    lengths = (itertools.accumulate((size for size, _ in axes[::-1]), int.__mul__) for axes in arrays)
    return frozenset(itertools.chain([width] if width else [], *lengths))


@functools.lru_cache(1024)
def _walk(axes: Axes, grid: Shape) -> tuple[Axes, int]:
    """How an array moves through a grid of these cuts: the axes of its rows, and its stride along each."""
    strides, remaining, inner = [], [*axes], 1
    for cut in grid[:0:-1]:
        while len(remaining) > 1 and cut >= inner * remaining[-1][0]:
            inner *= remaining.pop()[0]
        strides.append(remaining[-1][1] * (cut // inner))
    shape = tuple(outer // cut for outer, cut in itertools.pairwise(grid[:-1]))
    return layout(shape, tuple(strides[:0:-1]))[2] if shape else ((1, 0),), strides[0]


def _kind(stride: int) -> int | str:
    return stride if stride in (0, 1) else OTHER


def _quickest(call: Call) -> str:
    """Against a number that is not NaN, a maximum or a minimum is one instruction."""
    limit = call.inputs()[-1].buffer.number
    is_known = limit is not None and limit == limit
    return {"maximum": "at_least", "minimum": "at_most"}.get(call.kernel, call.kernel) if is_known else call.kernel


def _abreast(names: list[str], vectors: int, is_scattered: bool) -> int:
    """How many of a row's vectors to take at a time. More hide a long chain's delays, but take longer to compile."""
    chains = sum(name in COSTLY for name in names)
    wanted = 1 if is_scattered or not chains else 4 if chains == 1 else 2
    return next((n for n in range(min(wanted, vectors), 0, -1) if vectors % n == 0 or vectors > 32), 0)


def merge_formulas(calls: list[Call]) -> list[Call]:
    """The calls, with every operation inside a formula."""
    merged: list[Call] = []
    for call in calls:
        if not isinstance(call.kernel, str):
            merged.append(call)
            continue
        if (home := _home_for(call, merged[: -LOOK_BACK - 1 : -1])) is None:
            merged.append(home := Formula(call))
        home.add(call)
    users = Counter(buffer for call in merged for buffer in call.used())
    for call in merged:
        if isinstance(call, Formula):
            call.lower(users)
    return merged


def _home_for(call: Call, earlier: list[Call]) -> Formula | None:
    """The latest formula that has one of its arrays in hand, or else the one just before it."""
    reads, writes = {buffer for buffer in call.used() if not buffer.is_splat}, set(call.written())
    neighbour = None
    for other in itertools.takewhile(lambda other: other.lane == call.lane, earlier):
        if isinstance(other, Formula):
            is_related = not reads.isdisjoint(other.touched)
            if is_related and other.takes(call):
                is_piece = call.kernel == "copy" and not reads <= {call.places["out"].buffer, *other.touched}
                return None if is_piece else other  # the pieces of a concatenation would only crowd the cache
            if other is earlier[0] and not is_related and call.kernel != "copy" and other.takes(call):
                neighbour = other
        if not (writes.isdisjoint(other.used()) and reads.isdisjoint(other.written())):
            break
    return neighbour
