"""The losses. Each is one formula, with its gradient."""

from minidl.losses.base import Loss
from minidl.losses.distances import Huber, MeanAbsoluteError, MeanSquaredError, QuadraticCost
from minidl.losses.probabilities import BinaryCrossEntropy, CrossEntropy

__all__ = [
    "BinaryCrossEntropy", "CrossEntropy", "Huber", "Loss", "MeanAbsoluteError", "MeanSquaredError", "QuadraticCost",
]  # fmt: skip
