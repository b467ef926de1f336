"""An optimizer's private cache: many parameters as one flat array, so a step costs the same at any depth."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.layers.parameter import Parameter
from minidl.support.threads import in_parallel
from minidl.support.validation import all_finite

ALIGNMENT = 16  # values: each parameter starts on a cache line
BLOCK = 1 << 16  # values updated at a time: few enough for the cache, and enough for threads to share
SWEPT = 1 << 18  # values copied or checked at a time


@dataclass
class Memory:
    """What an optimizer remembers of one parameter."""

    arrays: list[np.ndarray]
    steps: int = 0
    #: The optimizer's `position` and `steps_per_epoch` after its last step on this parameter.
    place: tuple[float, int | None] | None = None

    def copy(self) -> Memory:
        """With arrays of its own."""
        return Memory([array.copy() for array in self.arrays], self.steps, self.place)


#: A pack's weights and the arrays of its memories, and each memory's `steps` and `place`.
PackSnapshot = tuple[list[np.ndarray], list[tuple[int, Any]]]


class Pack:
    """Parameters that are updated alike. Their values, gradients and memories become views of `flat`."""

    def __init__(self, parameters: Sequence[Parameter], memories: Sequence[Memory], lr_scale: float) -> None:
        self.parameters, self.memories = parameters, memories
        self.lr_scale, self.dtype = lr_scale, parameters[0].grad.dtype
        rooms = (-(-parameter.value.size // ALIGNMENT) * ALIGNMENT for parameter in parameters)
        *self.starts, self.size = itertools.accumulate(rooms, initial=0)
        #: Rows of weights, gradients, and each of the optimizer's arrays.
        self.flat = self.zeros(2 + len(memories[0].arrays))
        rows = [self.views_of(row) for row in self.flat]
        for parameter, memory in zip(parameters, memories, strict=True):
            for views, old in zip(rows, [parameter.value, parameter.grad, *memory.arrays], strict=True):
                views[parameter][...] = old
            parameter.value, parameter.grad, *memory.arrays = (views[parameter] for views in rows)
        self._lasting = self.flat[0], self.flat[2:].reshape(-1)  # from step to step
        self._spares: dict[Hashable, np.ndarray] = {}
        self._bound = [(vars(parameter), parameter.value, parameter.grad) for parameter in parameters]
        self.blocks = [list(self.flat[:, start : start + BLOCK]) for start in range(0, self.size, BLOCK)]

    def zeros(self, rows: int) -> np.ndarray:
        """Aligned rows that each have room for all the parameters."""
        room = np.zeros(rows * self.size + ALIGNMENT, self.dtype)
        skip = -(room.ctypes.data // room.itemsize) % ALIGNMENT
        return room[skip : skip + rows * self.size].reshape(rows, self.size)

    def spare(self, name: Hashable) -> np.ndarray:
        """One more row, which starts as zeros and is the same each time that it is asked for."""
        if name not in self._spares:
            self._spares[name] = self.zeros(1)[0]
        return self._spares[name]

    @property
    def kept_gradients(self) -> np.ndarray:
        """Where a step's gradients are copied, if they are wanted after the update has cleared them."""
        return self.spare("gradients")

    def views_of(self, row: np.ndarray) -> dict[Parameter, np.ndarray]:
        """Each parameter's part of such a row."""
        places = zip(self.parameters, self.starts, strict=True)
        return {p: row[start : start + p.value.size].reshape(p.value.shape) for p, start in places}

    def is_current(self) -> bool:
        """False once a parameter was given another array, by a user or by another optimizer."""
        return all(now["value"] is value and now["grad"] is grad for now, value, grad in self._bound)

    def clear_gradients(self) -> None:
        """Set them all to 0."""
        _sweep(lambda grad: grad.fill(0), self.flat[1])

    def flush(self) -> None:
        """Set memories that have decayed to almost nothing to 0, before they get slow (subnormal)."""
        limits = np.finfo(self.dtype)
        _sweep(lambda state: np.multiply(state, np.abs(state) > limits.tiny / limits.eps, state), self._lasting[1])

    def is_finite(self) -> bool:
        """Whether the weights and the memories are."""
        weights, state = self._lasting
        return all(_sweep(all_finite, weights) + _sweep(all_finite, state))

    def snapshot(self) -> PackSnapshot:
        """A copy of the weights and the memories."""
        copies = [np.empty_like(array) for array in self._lasting]
        for room, array in zip(copies, self._lasting, strict=True):
            _sweep(np.copyto, room, array)
        return copies, [(memory.steps, memory.place) for memory in self.memories]

    def restore(self, snapshot: PackSnapshot) -> None:
        """Go back to a snapshot, in the same arrays, so that what was recorded on them stays good."""
        copies, counts = snapshot
        for array, saved in zip(self._lasting, copies, strict=True):
            array[...] = saved
        slots = [self.views_of(row) for row in self.flat[2:]]
        for parameter, memory, (_, value, _), count in zip(
            self.parameters, self.memories, self._bound, counts, strict=True
        ):
            parameter.value, memory.arrays = value, [views[parameter] for views in slots]
            memory.steps, memory.place = count


def _sweep(task: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
    """What `task` gives for pieces of these flat arrays. One thread would take as long over them as a step does."""
    if len(arrays[0]) <= 2 * SWEPT:
        return [task(*arrays)]
    pieces = [[array[start : start + SWEPT] for array in arrays] for start in range(0, len(arrays[0]), SWEPT)]
    results: list[Any] = []
    in_parallel(lambda index: results.append(task(*pieces[index])), len(pieces))
    return results
