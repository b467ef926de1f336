"""From a tape's final calls to the words that `machine.replay` reads."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from minidl.fast.kernels import machine
from minidl.fast.kernels.loops import Loop, addresses_of
from minidl.fast.kernels.machine import ABSOLUTE, ARENA, BASES, SCRATCH
from minidl.fast.kernels.products import SCRATCH_VALUES
from minidl.fast.passes.calls import Call, Inclusion, Repetition
from minidl.fast.passes.formulas import Formula
from minidl.fast.passes.memory import Buffer, Place, as_word, lay_out

SHARED_CALL = 3_000  # the fewest cycles that are worth sharing among threads in one call
#: One call that all threads share, a run of small ones, or all the lanes.
type Stage = list[Call]


def spelled_out(calls: list[Call], first: int) -> tuple[list[Call], int]:
    """The calls, with each loop's body between two that steer; and where the slots end that loops use from `first`."""
    flat, end = [], first
    for call in calls:
        if not isinstance(call, Repetition):
            flat.append(call)
            continue
        for slot, stand_in in enumerate(call.strides, first + 1):
            stand_in.slot = slot
        body, its_end = spelled_out(call.body, first + 1 + len(call.strides))
        for each in body:
            each.times *= call.turns
        # If any call of the body is shared, then so are these. They keep its arrays alive from end to end.
        cycles = SHARED_CALL + 1 if any(map(_is_shared, body)) else 0
        start, finish = (
            Call(call, cycles, call.lane, call.places, {"first": first, "back": n}) for n in (0, len(body))
        )
        flat, end = [*flat, start, *body, finish], max(end, its_end)
    return flat, end


def total_cycles(calls: Iterable[Call]) -> int:
    """Roughly how long they take."""
    return sum(call.cycles * call.times for call in calls)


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
    cycles, least = Counter[Loop](), max(sum(map(total_cycles, stages)) // 200, 200)
    for each in formulas:
        cycles[each.loop] += each.cycles * each.times
    loops = {loop: loop if total > least else loop.quick_to_compile() for loop, total in cycles.items()}
    addresses = addresses_of(loops.values())
    for each in formulas:
        each.encode(addresses[loops[each.loop]], keep)
    blocks, end = [np.empty((0, machine.CALL_WORDS), np.int64)], 0
    for stage in stages:
        lanes = []
        for _, lane in itertools.groupby(stage, lambda call: call.lane):
            lanes.append(rows := np.concatenate([_rows(call, frame, keep) for call in lane]))
            end += len(rows)
            rows[:, machine.PART_END] = end
        for rows in lanes:
            rows[:, machine.STAGE_END], rows[:, machine.PARTS] = end, parts_of(stage)
        blocks += lanes
    return np.concatenate(blocks)


def _rows(call: Call, frame: int, keep: Callable[[np.ndarray], Place]) -> np.ndarray:
    if isinstance(call, Inclusion):
        slots = [Place(Buffer(slot=ABSOLUTE)), Place(Buffer(slot=BASES), 2 * frame), *call.inputs()]
        rows = np.concatenate([_steering(frame, [slot.word() for slot in slots], 0, keep), call.kernel.code])
        rows[1:, machine.FRAME] += frame
        return rows
    if isinstance(loop := call.kernel, Repetition):
        if call.numbers["back"]:
            words = [-1, *(4 * stride for stride in loop.strides.values())]
        else:
            words = [as_word(loop.turns), *(place.word() for place in loop.inputs()[: len(loop.strides)])]
        return _steering(call.numbers["first"], words, call.numbers["back"], keep)
    names = machine.parameters(call.kernel)
    words = [call.places[name].word() if name in call.places else call.numbers[name] for name in names]
    return _row(machine.KERNELS.index(call.kernel), words)


def _steering(first: int, words: list[int], back: int, keep: Callable[[np.ndarray], Place]) -> np.ndarray:
    return _row(machine.STEER, [first, keep(np.array(words, np.int64)).word(), len(words), back])


def _row(kernel: int, words: list[int]) -> np.ndarray:
    row = np.zeros((1, machine.CALL_WORDS), np.int64)
    row[0, machine.KERNEL] = kernel
    row[0, machine.ARGUMENTS : machine.ARGUMENTS + len(words)] = words
    return row
