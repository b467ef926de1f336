"""From a tape's final calls to the words that `machine.replay` reads."""

import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np

from minidl.fast.kernels import machine
from minidl.fast.kernels.loops import Loop, addresses_of
from minidl.fast.kernels.machine import ABSOLUTE, ARENA, BASES, SCRATCH
from minidl.fast.kernels.products import SCRATCH_VALUES
from minidl.fast.passes.calls import Call, Inclusion
from minidl.fast.passes.formulas import Formula
from minidl.fast.passes.memory import Buffer, Place, lay_out

SHARED_CALL = 3_000  # the fewest cycles that are worth sharing among threads in one call
#: One call that all threads share, a run of small ones, or all the lanes.
type Stage = list[Call]


def _is_shared(call: Call) -> bool:
    return call.lane is None and call.cycles > SHARED_CALL


def _may_follow(last: Call, call: Call) -> bool:
    if last.lane is None or call.lane is None:
        return last.lane == call.lane and not (_is_shared(last) or _is_shared(call))
    return last.lane <= call.lane  # lanes come in order, so a lower one starts afresh


def in_stages(calls: list[Call]) -> list[Stage]:
    """The calls, cut wherever threads must wait for each other."""
    stages: list[Stage] = []
    for call in calls:
        if not stages or not _may_follow(stages[-1][-1], call):
            stages.append([])
        stages[-1].append(call)
    return stages


def parts_of(stage: Stage) -> int:
    """How many lanes it has, or 0 if any number of threads may share it."""
    return 0 if _is_shared(stage[0]) else len({call.lane for call in stage})


def place_buffers(stages: list[Stage]) -> tuple[int, int]:
    """Place the temporary buffers, and return the bytes that they need of scratch memory and of the arena.

    What just one lane uses belongs to the thread that runs it, and lies beyond what the kernels use for themselves.
    """
    owners: dict[Buffer, tuple[int, int | None]] = {}
    for number, stage in enumerate(stages):
        for call in stage:
            for buffer in call.used():
                if owners.setdefault(buffer, (number, call.lane)) != (number, call.lane):
                    owners[buffer] = number, None
    own, common = [], []
    for stage in stages:
        uses = [[buffer for buffer in call.used() if buffer.slot == ARENA] for call in stage]
        own += [[buffer for buffer in buffers if owners[buffer][1] is not None] for buffers in uses]
        uses = [[buffer for buffer in buffers if owners[buffer][1] is None] for buffers in uses]
        common += uses if stage[0].lane is None else [[*itertools.chain(*uses)]]  # lanes run all at once
    return lay_out(own, SCRATCH, 4 * SCRATCH_VALUES), lay_out(common, ARENA)


def encoded(stages: list[Stage], frame: int, keep: Callable[[np.ndarray], Place]) -> np.ndarray:
    """A row of words for each call. An included tape has its slots from `frame` on. `keep` holds on to a table."""
    formulas = [call for stage in stages for call in stage if isinstance(call, Formula)]
    cycles, least = Counter[Loop](), max(sum(call.cycles for stage in stages for call in stage) // 200, 200)
    for each in formulas:
        cycles[each.loop] += each.cycles
    loops = {loop: loop if total > least else loop.quick_to_compile() for loop, total in cycles.items()}
    addresses = addresses_of(loops.values())
    for each in formulas:
        each.encode(addresses[loops[each.loop]], keep)
    blocks, end = [np.empty((0, machine.CALL_WORDS), np.int64)], 0
    for stage in stages:
        parts = []
        for _, lane in itertools.groupby(stage, lambda call: call.lane):
            rows = np.concatenate([_rows(call, frame, keep) for call in lane])
            end += len(rows)
            rows[:, machine.PART_END] = end
            parts.append(rows)
        blocks.append(rows := np.concatenate(parts))
        rows[:, machine.STAGE_END], rows[:, machine.PARTS] = end, parts_of(stage)
    return np.concatenate(blocks)


def _rows(call: Call, frame: int, keep: Callable[[np.ndarray], Place]) -> np.ndarray:
    if isinstance(call, Inclusion):
        bases = Buffer(slot=BASES)
        slots = [Place(Buffer(slot=ABSOLUTE)), Place(bases, 2 * frame), *call.inputs()]
        places = {"bases": Place(bases), "addresses": keep(np.array([slot.word() for slot in slots], np.int64))}
        entry = Call(machine.enter, 0, call.lane, places, {"frame": frame, "count": len(slots)})
        rows = np.concatenate([_rows(entry, frame, keep), call.kernel.code])
        rows[1:, machine.FRAME] += frame
    else:
        names, rows = machine.parameters(call.kernel), np.zeros((1, machine.CALL_WORDS), np.int64)
        words = [call.places[name].word() if name in call.places else call.numbers[name] for name in names]
        rows[0, machine.KERNEL] = machine.KERNELS.index(call.kernel)
        rows[0, machine.ARGUMENTS : machine.ARGUMENTS + len(words)] = words
    return rows
