"""A loop along the steps of a sequence, which a recording holds once however many steps there are."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.layers.scopes import current

#: What one step hands to the next: some arrays.
type State = list[Any]
TIDY_EVERY = 8  # steps


def scan(
    step: Callable[..., tuple[State, tuple[Any, ...]]],
    state: State,
    *sequences: Any,
    reverse: bool = False,
    tidy: Callable[[Any], Any] | None = None,
) -> tuple[State, tuple[Any, ...]]:
    """Run `state, outputs = step(state, *those of the sequences at this step)`, for each step.

    Gives the last state, and a sequence for each output, which is for `stacked` or for another `scan`. A sequence
    that is None stays None. `tidy` is applied to the arrays of the state every few steps at least.
    """

    def tidy_step(*given: Any) -> Any:
        state, outputs = step(*given)
        return [*map(tidy, state)] if tidy else state, outputs

    if recorded := current.get().record_loop(tidy_step, state, sequences, reverse):
        return recorded
    outputs: list[Any] = [None] * len(sequences[0])
    for t in range(len(outputs))[:: -1 if reverse else 1]:
        take = tidy_step if t % TIDY_EVERY == TIDY_EVERY - 1 else step
        state, outputs[t] = take(state, *[None if each is None else each[t] for each in sequences])
    return state, tuple(map(list, zip(*outputs, strict=True)))


def stacked(sequence: Any, axis: int = 0) -> np.ndarray:
    """One of the sequences that `scan` gave, as an array with the steps along this axis."""
    return np.stack(sequence, axis) if type(sequence) is list else np.moveaxis(sequence, 0, axis)
