"""Choosing which operations go into which formula."""

import bisect
import itertools
from collections import Counter, defaultdict

from minidl.fast.kernels.machine import ARENA
from minidl.fast.passes.calls import Call, writers
from minidl.fast.passes.formulas import FAR, Formula, Term
from minidl.fast.passes.memory import Buffer

LOOK_BACK = 12  # how many calls an operation may be moved past, to join a formula
#: These are quicker to repeat, a few at a time, than a large result is to store and fetch.
CHEAP, MOST_REPEATED, LARGE = {"add", "subtract", "multiply", "maximum", "minimum", "greater"}, 7, 16_384


def merge_formulas(calls: list[Call]) -> list[Call]:
    """The calls, with every operation inside a formula."""
    merged: list[Call] = []
    for call in _with_cheap_ones_repeated([Term(each) if isinstance(each.kernel, str) else each for each in calls]):
        if not isinstance(call, Term):
            merged.append(call)
            continue
        if (home := _home_for(call, merged[-LOOK_BACK:][::-1])) is None:
            merged.append(home := Formula(call))
        home.add(call)
    users = Counter(buffer for call in merged for buffer in call.used())
    for call in merged:
        if isinstance(call, Formula):
            call.lower(users)
    return merged


def _home_for(term: Term, earlier: list[Call]) -> Formula | None:
    """The latest formula that has one of its arrays in hand, or else the one just before it."""
    reads, writes = {buffer for buffer in term.used() if not buffer.is_splat}, set(term.written())
    neighbour, is_copy = None, term.kernel == "copy"
    for other in itertools.takewhile(lambda other: other.lane == term.lane, earlier):
        if isinstance(other, Formula):
            is_related = not reads.isdisjoint(other.touched)
            if is_related and other.takes(term):
                is_piece = is_copy and not reads <= {*writes, *other.touched}
                return None if is_piece else other  # the pieces of a concatenation would only crowd the cache
            if other is earlier[0] and not (is_related or is_copy) and other.takes(term):
                neighbour = other
        if not (writes.isdisjoint(other.used()) and reads.isdisjoint(other.written())):
            break
    return neighbour


def _with_cheap_ones_repeated(calls: list[Call]) -> list[Call]:
    """Where a result follows cheaply from other arrays, as `x - mean` does, each reader works it out for itself."""
    writes, reads = writers(calls), defaultdict[Buffer, list[int]](list)
    for index, call in enumerate(calls):
        for buffer in {place.buffer for place in call.inputs()}:
            reads[buffer].append(index)
    kept = []
    for index, call in enumerate(calls):
        kept.append(call)
        if not (isinstance(call, Term) and _is_cheap(call) and writes[(out := call.places["out"].buffer)] == [index]):
            continue
        end, streams = max(reads[out], default=index), [place.buffer for place in call.inputs() if not place.repeats()]
        if end <= index or any(index < when <= end for place in call.inputs() for when in writes[place.buffer]):
            continue
        readers = [each for later in reads[out] if isinstance(each := calls[later], Term) and each.can_repeat(call)]
        is_needless = len(readers) == len(reads[out])
        # Where memory sets the pace, an array that must be kept and fetched anyway costs nothing.
        costs = sum(not (call.size >= FAR and reads[buffer][-1] >= end) for buffer in streams)
        if costs <= is_needless:
            for reader in readers:
                reader.repeat(call)
            for buffer in streams:
                bisect.insort(reads[buffer], end)
            if is_needless:
                kept.pop()
    return kept


def _is_cheap(term: Term) -> bool:
    if term.size < LARGE or term.kernel not in CHEAP or len(term.calls) > MOST_REPEATED:
        return False
    out, streams = term.places["out"], [place for place in term.inputs() if not place.repeats()]
    return out.buffer.slot == ARENA and out.is_whole() and 0 < len(streams) <= 2
