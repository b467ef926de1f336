"""The passes that leave some of a tape's calls out."""

import itertools
from collections import Counter
from typing import Any

from minidl.fast.kernels import products
from minidl.fast.kernels.loops import REDUCTIONS
from minidl.fast.kernels.machine import ARENA
from minidl.fast.kernels.maths import COSTLY
from minidl.fast.passes.calls import Call, Inclusion, writers
from minidl.fast.passes.memory import Buffer, Place

#: The number that makes an operation a copy of its other input, and the sides on which it does.
NEUTRAL = {"add": (0, "xy"), "subtract": (0, "y"), "multiply": (1, "xy"), "divide": (1, "y"), "either": (0, "xy")}
WORTH_KEEPING = COSTLY | REDUCTIONS


def shortened(calls: list[Call]) -> list[Call]:
    """The calls, after each of the passes below."""
    return made_in_place(fold_sums(without_dead(simplified(calls))))


def simplified(calls: list[Call]) -> list[Call]:
    """Have later calls read the original of a copy, such as `x * 1`, and the first of two equal results."""
    writes = Counter(each for call in calls for each in call.written())
    done: Counter[Buffer] = Counter()
    originals: dict[Buffer, Place] = {}
    results: dict[Any, Place] = {}
    run, run_key = 0, None
    for call in calls:
        is_operation, places = isinstance(call.kernel, str), call.places
        for name, (buffer, offset, axes) in places.items():
            if (original := originals.get(buffer)) and (is_operation or not original.buffer.is_splat):
                places[name] = Place(original.buffer, original.offset + offset * (not original.buffer.is_splat), axes)
        _drop_neutral(call)
        out, inputs = call.places.get("out"), call.inputs()
        if not is_operation or run_key != call.numbers["size"]:
            run, run_key = run + 1, call.numbers.get("size")
        if out and out.buffer.slot == ARENA and writes[out.buffer] == 1 and out.is_whole():
            source = inputs[0]
            is_settled = source.is_plain() and done[source.buffer] == writes[source.buffer]
            if call.kernel == "copy" and (source.buffer.is_splat or is_settled):
                originals[out.buffer] = source
            else:  # a cheap result is only worth keeping within one formula
                scope = run if is_operation and call.kernel not in WORTH_KEEPING else None
                versions = [done[place.buffer] for place in inputs]
                key = call.kernel, call.lane, scope, out.axes, *inputs, *versions, *call.numbers.values()
                if (first := results.setdefault(key, out)) is not out:
                    originals[out.buffer] = first
        for buffer in call.written():
            done[buffer] += 1
    return calls


def _drop_neutral(call: Call) -> None:
    number, sides = NEUTRAL.get(call.kernel, (None, ""))
    for side in sides:
        if call.places[side].buffer.number == number:
            other = call.places["y" if side == "x" else "x"]
            call.kernel, call.places = "copy", {"out": call.places["out"], "x": other}
            return


def without_dead(calls: list[Call]) -> list[Call]:
    """Drop calls whose results nothing reads, such as the gradients of frozen weights, and copies onto themselves."""
    needed: set[Buffer] = set()
    kept = []
    for call in reversed(calls):
        out = call.places.get("out")
        is_wanted = any(buffer.slot != ARENA or buffer in needed for buffer in call.written())
        if is_wanted and (call.kernel, call.places.get("x")) != ("copy", out):
            if out and isinstance(call.kernel, str) and out.is_whole():
                needed.discard(out.buffer)
            needed.update([place.buffer for place in call.inputs()])
            kept.append(call)
    return kept[::-1]


def fold_sums(calls: list[Call]) -> list[Call]:
    """Turn `a @ b + bias` and `grad += a @ b` into one call each."""
    uses = Counter(place.buffer for call in calls for place in call.places.values())
    kept: list[Call] = []
    for call in calls:
        last = kept[-1] if kept else call
        is_open = last.kernel is products.product and last.numbers["starts_at_zero"] and last.lane == call.lane
        is_open = is_open and call.kernel == "add"
        if not (is_open and uses[last.places["out"].buffer] == 2 and _fold(last, *call.places.values())):
            kept.append(call)
    return kept


def _fold(product: Call, out: Place, x: Place, y: Place) -> bool:
    result, width = product.places["out"], product.numbers["size_width"]
    other = y if x == result else x
    is_bias = other.axes[1:] == ((width, 1),) and other.axes[0][1] == 0 and product.numbers["size_segments"] == 1
    fits = result in (x, y) and result.buffer.slot == ARENA and out.is_plain() and (is_bias or other.is_plain())
    # The product reads its factors long after it has begun to write.
    is_factor = any(product.places[name].buffer in (out.buffer, *out.buffer.aliases) for name in "ab")
    if not fits or is_factor or other.buffer.is_splat:
        return False
    product.places.update(out=out, start=other)
    product.numbers.update(start_moves=not is_bias, starts_at_zero=False)
    return True


def made_in_place(calls: list[Call]) -> list[Call]:
    """Have the parts of a concatenation made where they belong, so that they need no copying."""
    written_by, homes = writers(calls), dict[Buffer, Place]()
    for whole, indices in written_by.items():
        if whole.slot != ARENA or not _fill_separate_runs([calls[index] for index in indices]):
            continue
        for index in indices:
            home, part = calls[index].places.values()
            makers = written_by.get(part.buffer, [index])
            is_final = makers[-1] < index and not any(isinstance(calls[maker], Inclusion) for maker in makers)
            if is_final and part.buffer.slot == ARENA and part.is_whole() and part.buffer is not whole:
                homes.setdefault(part.buffer, home)
    if not homes:
        return calls
    for call in calls:
        for name, place in call.places.items():
            while place.buffer in homes:
                home = homes[place.buffer]
                place = call.places[name] = Place(home.buffer, home.offset + place.offset, place.axes)
    return without_dead(calls)


def _fill_separate_runs(calls: list[Call]) -> bool:
    if not all(call.kernel == "copy" and call.places["out"].is_plain() for call in calls):
        return False
    runs = sorted((call.places["out"].offset, call.numbers["size"]) for call in calls)
    return all(start + size <= following for (start, size), (following, _) in itertools.pairwise(runs))
