"""A formula: element-wise operations, and sums of their results, that make one pass over memory together."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from minidl.fast.kernels.compiling import LANES
from minidl.fast.kernels.elementwise import formula
from minidl.fast.kernels.loops import ALONG_ROWS, LISTED, OTHER, REDUCTIONS, SUMMED_ROWS, Loop
from minidl.fast.kernels.machine import ARENA, BASES, SCRATCH
from minidl.fast.kernels.maths import COSTLY
from minidl.fast.passes.calls import Call
from minidl.fast.passes.memory import Axes, Buffer, Place, as_word, layout, offsets
from minidl.support.arguments import Shape

MOST_TERMS = 64  # in one formula
FAR = 150_000  # an array of this many values has left the cache by the time it is read again
_shared_loop = functools.lru_cache(256)(Loop)  # each step of a sequence has the same few


class Grid(NamedTuple):
    """What some operations ask of the rows and columns that a loop goes through."""

    #: After how many values some operand starts a new row or plane.
    cuts: frozenset[int]
    #: The width of any rows that are summed.
    widths: frozenset[int]


@functools.lru_cache(1024)
def _joined(grid: Grid, other: Grid) -> Grid | None:
    """The grid that suits both, if there is one."""
    cuts, widths = grid.cuts | other.cuts, grid.widths | other.widths
    is_nested = not any(outer % inner for inner, outer in itertools.pairwise(sorted(cuts)))
    return Grid(cuts, widths) if is_nested and widths <= {min(cuts)} else None


@functools.lru_cache(1024)
def _grid_for(size: int, widths: frozenset[int], *arrays: Axes) -> Grid:
    lengths = (itertools.accumulate((count for count, _ in axes[::-1]), operator.mul) for axes in arrays)
    return Grid(frozenset(itertools.chain([size], widths, *lengths)), widths)


class Term(Call):
    """An operation, after any others that it repeats. Its places are the arrays that they need in memory."""

    __slots__ = "calls", "grid", "size"

    def __init__(self, call: Call) -> None:
        super().__init__(call.kernel, call.cycles, call.lane, call.places, call.numbers)
        self.calls, self.size, is_sum = [call], call.numbers["size"], call.kernel in REDUCTIONS
        arrays = (place.axes for place in [*call.places.values()][is_sum:] if not place.buffer.is_splat)
        self.grid = _grid_for(self.size, frozenset([call.numbers["width"]] if is_sum else []), *arrays)

    def can_repeat(self, other: Term) -> bool:
        """Whether it reads the result of `other` just as that was written, and on a grid that suits both."""
        result = other.places["out"]
        reads_as_written = all(place == result for place in self.inputs() if place.buffer is result.buffer)
        return reads_as_written and self.lane == other.lane and _joined(self.grid, other.grid) is not None

    def repeat(self, other: Term) -> None:
        """Work out the result of `other` for itself."""
        inputs = dict.fromkeys(place for place in (*other.inputs(), *self.inputs()) if place != other.places["out"])
        self.places = {"out": self.places["out"]} | {str(number): place for number, place in enumerate(inputs)}
        self.calls, self.grid = other.calls + self.calls, _joined(self.grid, other.grid) or self.grid
        self.cycles += other.cycles


class Formula(Call):
    """Terms of one size, worked out in one loop."""

    def __init__(self, first: Term) -> None:
        super().__init__(formula, 0, first.lane, {}, {})
        self.size, self.grid, self.terms = first.size, first.grid, list[Term]()
        self.touched: dict[Buffer, dict[Place, bool]] = {}  # and whether each place is written
        self.sums: tuple[Buffer, ...] = ()

    def used(self) -> Iterable[Buffer]:
        return self.touched

    def written(self) -> Iterable[Buffer]:
        changed = [buffer for buffer, places in self.touched.items() if any(places.values())]
        return [each for buffer in changed for each in (buffer, *buffer.aliases)]

    def takes(self, call: Term) -> bool:
        """Whether it may join: all must fit one grid, and none may see what another writes at a different position."""
        if call.size != self.size or len(self.terms) == MOST_TERMS or not _joined(self.grid, call.grid):
            return False
        for name, place in call.places.items():
            for buffer in (place.buffer, *place.buffer.aliases):
                for other, is_written in self.touched[buffer].items() if buffer in self.touched else ():
                    is_same = other == place and buffer not in self.sums
                    if (is_written or name == "out") and not is_same and place.may_overlap(other):
                        return False
        return True

    def add(self, call: Term) -> None:
        self.terms.append(call)
        self.cycles, self.grid = self.cycles + call.cycles, _joined(self.grid, call.grid) or self.grid
        if call.kernel in REDUCTIONS:
            self.sums += (call.places["out"].buffer,)
        for name, place in call.places.items():
            places = self.touched.setdefault(place.buffer, {})
            places[place] = name == "out" or places.get(place, False)

    def lower(self, users: Counter[Buffer]) -> None:
        """Work out its `loop`. An array that only this formula uses never leaves the registers."""
        grid, self.width = (*sorted(self.grid.cuts, reverse=True), 1), min(self.grid.cuts)
        self.operands: dict[Place, int] = {}
        self.walks: dict[tuple[Axes, int], int] = {}
        steps: list[tuple[Any, ...]] = []
        known: dict[Place, int] = {}  # the step that gave each array's values
        last_writes = {term.places["out"]: term.calls[-1] for term in self.terms}

        def step(*what: Any) -> int:
            steps.append(what)
            return len(steps) - 1

        def operand(place: Place, walk: tuple[Axes, int] | None = None) -> tuple[int, int]:
            walk = walk or _walk(((self.size, 0),) if place.buffer.is_splat else place.axes, grid)
            return self.operands.setdefault(place, len(self.operands)), self.walks.setdefault(walk, len(self.walks))

        for call in {id(call): call for term in self.terms for call in term.calls}.values():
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
            if last_writes.get(out) is not call:
                continue
            is_private = out.buffer.slot == ARENA and users[out.buffer] == len(self.touched[out.buffer]) == 1
            if is_private and out not in self.operands:
                del self.touched[out.buffer]
            else:
                step("store", *operand(out), known[out])
        walks = [(LISTED if len(rows) > 1 else rows[0][1] and OTHER, _kind(stride)) for rows, stride in self.walks]
        abreast = _abreast([name for name, *_ in steps], self.width // LANES, any(kind == OTHER for _, kind in walks))
        is_ragged = not abreast or self.width % (abreast * LANES) > 0
        self.loop = _shared_loop(tuple(walks), tuple(steps), len(self.operands), abreast, is_ragged, self.size >= FAR)

    def encode(self, address: int, keep: Callable[[np.ndarray], Place]) -> None:
        """Fill in the kernel's arguments, once every buffer has its place. `keep` gives a table's."""
        words = [place.word() for place in self.operands]
        for rows, stride in self.walks:
            pitch = keep(offsets(*zip(*rows, strict=True))).word() if len(rows) > 1 else as_word(rows[0][1])
            words += pitch, as_word(stride)
        names, width = {term.kernel for term in self.terms}, self.width
        row_unit = SUMMED_ROWS if "column_sum" in names else 1
        shares_rows = names & ALONG_ROWS.keys() or self.size // width // row_unit >= min(width // (12 * LANES), 8)
        slots = {"bases": Place(Buffer(slot=BASES)), "scratch": Place(Buffer(slot=SCRATCH))}
        self.places = {"words": keep(np.array(words, np.int64)), **slots}
        self.numbers = {"loop": address, "count": len(words), "rows": self.size // width, "width": width}
        self.numbers["row_unit"] = row_unit if shares_rows else 0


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
