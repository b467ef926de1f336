"""The losses. Each is one formula, with its gradient."""

from minidl.losses.base import Loss
from minidl.losses.distances import Huber, MeanAbsoluteError, MeanSquaredError, QuadraticCost
from minidl.losses.objective import Objective
from minidl.losses.probabilities import BinaryCrossEntropy, CrossEntropy

__all__ = [
    "BinaryCrossEntropy", "CrossEntropy", "Huber", "Loss", "MeanAbsoluteError", "MeanSquaredError", "Objective",
    "QuadraticCost",
]  # fmt: skip
