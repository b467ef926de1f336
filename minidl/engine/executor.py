"""What the two ways of running a plan have in common: `eager` runs it in NumPy, and `replayed` from a tape."""

from typing import Protocol

import numpy as np

from minidl.engine.data import Data
from minidl.engine.plan import Plan
from minidl.optimizers import Optimizer


class Executor(Protocol):
    """Runs one plan over many rows. It stays valid while the layers' attributes and arrays are the same."""

    plan: Plan

    def infer(self, data: Data, batch_size: int | None = None) -> list[np.ndarray]:
        """The plan's results for the rows that count, in new arrays."""

    def train(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Take a step for each row of `batches`, which holds row numbers, and return the results row by row.

        The optimizer has packed the plan's learners.
        """
