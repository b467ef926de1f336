"""Losses on the difference between outputs and targets."""

import numpy as np

from minidl.losses.base import Loss, WithGradient
from minidl.support import real


class MeanSquaredError(Loss):
    """The mean of $(y - t)^2$ over all elements. Targets have the outputs' shape.

    Examples:
        >>> from minidl import MeanSquaredError
        >>> MeanSquaredError()([[1, 3]], [[1, 1]])
        (2.0, array([[0., 2.]]))
    """

    rowwise = traceable = True

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        error = outputs - targets
        return error * error, 2 * error


class QuadraticCost(Loss):
    r"""The mean over rows of $\frac{1}{2} \sum_j (y_j - t_j)^2$. Targets have the outputs' shape.

    Examples:
        >>> from minidl import QuadraticCost
        >>> QuadraticCost()([[1, 4]], [[1, 1]])
        (4.5, array([[0., 3.]]))
    """

    rowwise = traceable = True

    # --8<-- [start:quadratic]
    sums_positions = True

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        error = outputs - targets
        return 0.5 * error * error, error

    # --8<-- [end:quadratic]


class MeanAbsoluteError(Loss):
    """The mean of $|y - t|$ over all elements. Targets have the outputs' shape.

    Examples:
        >>> from minidl import MeanAbsoluteError
        >>> MeanAbsoluteError()([[1, 4]], [[1, 1]])
        (1.5, array([[0. , 0.5]]))
    """

    rowwise = traceable = True

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        error = outputs - targets
        return np.abs(error), np.sign(error)


class Huber(Loss):
    r"""The mean of $e^2 / 2$ where $|e| \le \delta$, and of $\delta (|e| - \delta / 2)$ beyond.

    Here $e = y - t$, and targets have the outputs' shape. Outliers pull less than under squared error.

    Examples:
        >>> from minidl import Huber
        >>> Huber(delta=1)([[4]], [1])
        (2.5, array([[1.]]))
    """

    rowwise = traceable = True

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = real("delta", delta, positive=True)

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        error = outputs - targets
        clipped = np.minimum(np.maximum(error, -self.delta), self.delta)
        return clipped * (error - 0.5 * clipped), clipped
