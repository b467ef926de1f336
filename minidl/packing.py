"""An optimizer's private cache: many parameters as one flat array, so a step costs the same at any depth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from minidl.layers.base import Parameter

ALIGNMENT = 16  # values: each parameter starts on a cache line
BLOCK = 1 << 15  # values updated at a time, so that a formula's temporary arrays stay in cache


@dataclass
class Memory:
    """What an optimizer remembers of one parameter."""

    arrays: list[np.ndarray]
    steps: int = 0


class Pack:
    """Parameters that are updated alike. Their values, gradients and memories become views of `flat`."""

    def __init__(self, parameters: Sequence[Parameter], memories: Sequence[Memory]) -> None:
        self.parameters, self.memories = parameters, memories
        self.lr_scale = parameters[0].lr_scale
        starts = np.cumsum([0, *(-(-p.value.size // ALIGNMENT) * ALIGNMENT for p in parameters)]).tolist()
        rows, dtype = 2 + len(memories[0].arrays), parameters[0].grad.dtype
        room = np.zeros(rows * starts[-1] + ALIGNMENT, dtype)
        skip = -(room.ctypes.data // room.itemsize) % ALIGNMENT
        #: Rows of weights, gradients, and each of the optimizer's arrays.
        self.flat = room[skip : skip + rows * starts[-1]].reshape(rows, -1)
        for parameter, memory, start in zip(parameters, memories, starts, strict=False):
            shape, size = parameter.value.shape, parameter.value.size
            views = [row[start : start + size].reshape(shape) for row in self.flat]
            for view, old in zip(views, [parameter.value, parameter.grad, *memory.arrays], strict=True):
                view[...] = old
            parameter.value, parameter.grad, *memory.arrays = views
        self.views = [(p, p.value, p.grad) for p in parameters]
        self.blocks = [list(self.flat[:, start : start + BLOCK]) for start in range(0, starts[-1], BLOCK)]

    def is_current(self) -> bool:
        """False once a parameter was rescaled, or given another array by a user or by another optimizer."""
        for parameter, value, grad in self.views:
            if (
                parameter.value is not value
                or parameter.grad is not grad
                or parameter.lr_scale != self.lr_scale
            ):
                return False
        return True
