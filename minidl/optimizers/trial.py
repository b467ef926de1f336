"""A trial of a user's `update`, which catches one that computes new arrays and then drops them."""

import copy
from typing import Any

import numpy as np

#: The first steps, and those around one that nearly any period divides, for an update that acts only now and then.
STEPS = (*range(1, 13), *range(720_720_000 - 1, 720_720_000 + 2))


def check_updates_in_place(optimizer: Any) -> None:
    """Refuse an `update` that never changes the weights, or that reads a slot which it never changes."""
    name, slots = type(optimizer).__name__, optimizer.slots
    try:
        before, after = _run(optimizer)
        kept = [slot for slot in range(slots) if not after[1 + slot].any()]
        # One that is neither read nor written is only spare, as momentum's is when momentum is 0.
        lost = [slot for slot in kept if _is_only_read(optimizer, slot, after[0])]
    except Exception:  # it needs more than a trial can offer, or a real step will fail in the same way
        return
    if np.array_equal(before[0], after[0]):
        raise ValueError(
            f"{name}.update leaves the weights as they were. `weights = weights - lr * grad` only makes a new array: "
            "write `weights -= lr * grad`, which changes the one that it was given."
        )
    if lost:
        raise ValueError(
            f"{name}.update reads state[{lost[0]}] but leaves it at zero. `v = 0.9 * v + grad` only makes a new array: "
            "write `v[...] = 0.9 * v + grad`, or `v *= 0.9` and `v += grad`."
        )


def _is_only_read(optimizer: Any, slot: int, usual_weights: np.ndarray) -> bool:
    before, after = _run(optimizer, slot)
    return np.array_equal(before[1 + slot], after[1 + slot]) and not np.array_equal(after[0], usual_weights, True)


def _run(optimizer: Any, filled_slot: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The weights and then the slots, before and after some steps that a copy takes."""
    twin, rng = copy.deepcopy(optimizer, {id(optimizer._minidl.memory): {}}), np.random.default_rng(0)
    arrays = np.zeros((1 + optimizer.slots, 8))
    arrays[0] = rng.standard_normal(8)
    if filled_slot is not None:
        arrays[1 + filled_slot] = 0.5
    before = arrays.copy()
    with np.errstate(all="ignore"):
        for step in STEPS:
            twin.update(arrays[0], rng.standard_normal(8) * 10.0 ** rng.integers(-3, 3), list(arrays[1:]), 0.1, step)
    return before, arrays
