"""An optimizer's private cache: many parameters as one flat array, so a step costs the same at any depth."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.layers.parameter import Parameter
from minidl.support import Books
from minidl.support.threads import for_each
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


class Layout:
    """Where each of some parameters lies in a flat row, and rows for their gradients."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters, self.dtype = tuple(parameters), parameters[0].stored_grad.dtype
        rooms = (-(-parameter.stored.size // ALIGNMENT) * ALIGNMENT for parameter in parameters)
        *self.starts, self.size = itertools.accumulate(rooms, initial=0)
        self._gradients: dict[Hashable, tuple[np.ndarray, dict[Parameter, np.ndarray]]] = {}

    def zeros(self, rows: int) -> np.ndarray:
        """Aligned rows that each have room for all the parameters."""
        room = np.zeros(rows * self.size + ALIGNMENT, self.dtype)
        skip = -(room.ctypes.data // room.itemsize) % ALIGNMENT
        return room[skip : skip + rows * self.size].reshape(rows, self.size)

    def views_of(self, row: np.ndarray) -> dict[Parameter, np.ndarray]:
        """Each parameter's part of such a row."""
        places = zip(self.parameters, self.starts, strict=True)
        return {p: row[start : start + p.stored_grad.size].reshape(p.stored_grad.shape) for p, start in places}

    def gradients(self, lane: Hashable) -> tuple[np.ndarray, dict[Parameter, np.ndarray]]:
        """A lane's row and its views, the same each time that they are asked for. Lane 0 gets the total."""
        if lane not in self._gradients:
            self._gradients[lane] = (row := self.zeros(1)[0]), self.views_of(row)
        return self._gradients[lane]


class Pack(Layout):
    """Parameters that are updated alike. Their values, gradients and memories become views of `flat`."""

    def __init__(self, parameters: Sequence[Parameter], memories: Sequence[Memory], lr_scale: float) -> None:
        super().__init__(parameters)
        self.memories, self.lr_scale = memories, lr_scale
        #: Rows of weights, gradients, and each of the optimizer's arrays.
        self.flat = self.zeros(2 + len(memories[0].arrays))
        rows = [self.views_of(row) for row in self.flat]
        for parameter, memory in zip(parameters, memories, strict=True):
            for views, old in zip(rows, [parameter.stored, parameter.stored_grad, *memory.arrays], strict=True):
                views[parameter][...] = old
            parameter.stored, parameter.stored_grad, *memory.arrays = (views[parameter] for views in rows)
        self._lasting = self.flat[0], self.flat[2:].reshape(-1)  # from step to step
        self._gradients[0] = self.flat[1], rows[1]
        self._values, self._grads = [*rows[0].values()], [*rows[1].values()]
        self.blocks = [list(self.flat[:, start : start + BLOCK]) for start in range(0, self.size, BLOCK)]

    @property
    def kept_gradients(self) -> np.ndarray:
        """Where a step's gradients are copied, if they are wanted after the update has cleared them."""
        return self.gradients("kept")[0]

    def is_current(self) -> bool:
        """False once a parameter was given another array, by a user or by another optimizer."""
        arrays = zip(self.parameters, self._values, self._grads, strict=True)
        return all(each.stored is value and each.stored_grad is grad for each, value, grad in arrays)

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
        with np.errstate(all="ignore"):
            return all(_sweep(_is_finite, weights) + _sweep(_is_finite, state))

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
        for parameter, memory, value, count in zip(self.parameters, self.memories, self._values, counts, strict=True):
            parameter.stored, memory.arrays = value, [views[parameter] for views in slots]
            memory.steps, memory.place = count


class Ledger(Books):
    """What minidl notes on an optimizer: its counts, what it remembers of each parameter, and its packs."""

    steps = 0
    #: The steps taken along the schedule.
    position: float = 0

    def __init__(self) -> None:
        self.memory: dict[Parameter, Memory] = {}
        self.unpack()

    def has_packed(self, scales: dict[Parameter, float], slots: int) -> bool:
        """Whether `packs` holds just these parameters, and is not stale."""
        return (scales, slots) == self.packed and all(pack.is_current() for pack in self.packs)

    def pack(self, scales: dict[Parameter, float], slots: int) -> None:
        """Make `packs` hold these parameters, whose updates are multiplied by these scales."""
        groups: dict[tuple[Any, ...], list[Parameter]] = {}
        for parameter, scale in scales.items():
            memory = self.memory.setdefault(parameter, Memory([]))
            spare = [np.zeros_like(parameter.stored_grad) for _ in range(slots - len(memory.arrays))]
            memory.arrays = [*memory.arrays, *spare][:slots]
            groups.setdefault((scale, parameter.stored_grad.dtype, memory.steps), []).append(parameter)
        self.packs = [Pack(group, [self.memory[p] for p in group], key[0]) for key, group in groups.items()]
        self.packed: Any = dict(scales), slots

    def unpack(self) -> None:
        """Forget the packs, whose parameters or memories have been given other arrays."""
        self.packed, self.packs = None, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"packed": None, "packs": []}  # copies of views would no longer be views


def _is_finite(row: np.ndarray) -> bool:
    """A sum of squares shows it in one quick pass, unless that overflows."""
    return math.isfinite(row @ row) or all_finite(row)


def _sweep(task: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
    """What `task` gives for pieces of these flat arrays. One thread would take as long over them as a step does."""
    if len(arrays[0]) <= 2 * SWEPT:
        return [task(*arrays)]
    pieces = [[array[start : start + SWEPT] for array in arrays] for start in range(0, len(arrays[0]), SWEPT)]
    return for_each(lambda piece: task(*piece), pieces, is_shared=True)
