"""The losses. Each is one formula, with its gradient."""

from minidl.losses.base import Loss
from minidl.losses.distances import Huber, MeanAbsoluteError, MeanSquaredError, QuadraticCost
from minidl.losses.probabilities import BinaryCrossEntropy, CrossEntropy, LogLoss

__all__ = [
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Huber",
    "LogLoss",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "QuadraticCost",
]
