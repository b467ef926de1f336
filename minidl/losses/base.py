"""`Loss`: how wrong a batch of outputs is, and the gradient of that."""

import math
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from minidl.autodiff.boxes import Box, Tape
from minidl.support import Configurable, Shape, overrides, validation

RowLosses = tuple[np.ndarray, np.ndarray]


class NothingToMeasureError(ValueError):
    """Every row has a weight of zero."""


class Loss(Configurable):
    r"""The weighted mean of a loss for each row: $L = \sum_i w_i \ell_i / \sum_i w_i$.

    A subclass writes `rows`. Calling a loss returns `(value, gradient)`.

    Attributes:
        rowwise: Set it to True if a row's loss depends on that row alone, so that batches may be split.
        traceable: Set it to True if `rows` has no side effects and draws nothing, so that it may be compiled.

    Examples:
        >>> import numpy as np
        >>> from minidl import Loss
        >>> class Quartic(Loss):
        ...     def rows(self, outputs, targets):
        ...         return ((outputs - targets) ** 4).sum(axis=1)
        >>> Quartic()(np.array([[2.0]]), [0])
        (16.0, array([[32.]]))
    """

    rowwise: bool = False
    traceable: bool = False
    #: Set on a class once its `rows` is seen to leave the gradient out.
    _is_derived: ClassVar[bool] = False

    @property
    def by_rows(self) -> bool:
        """False for a subclass that overrides `__call__` instead of `rows`. It gets whole batches, unweighted."""
        return not overrides(self, "__call__")

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | RowLosses:
        """Each row's loss, `(n,)`. It may also return the gradient of their sum, which is otherwise derived."""
        raise NotImplementedError(f"{type(self).__name__} needs a rows(self, outputs, targets) method.")

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        """The targets as `rows` takes them, for outputs with rows of this shape. They never broadcast."""
        shape = (len(targets), *output_shape)
        if targets.shape != shape and shape != (*targets.shape, 1) and targets.shape != (*shape, 1):
            labels = targets.size == len(targets)
            if len(output_shape) > 1 and (labels or targets.shape[1:] == output_shape[-1:]):
                raise one_target_for_many_positions(shape)
            raise ValueError(
                f"The outputs have shape {shape} but the targets have shape {targets.shape}; they must match."
                + labels * " If these are class numbers, pass minidl.data.one_hot(y), or use CrossEntropy()."
            )
        return targets.reshape(shape)

    def class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        """A weight for each row that follows from its target, if the loss has such."""
        return None

    def for_columns(self, columns: list[str] | None) -> Self:
        """This loss with weights that are given by label put in the order of these target columns."""
        return self

    def checked(
        self, targets: np.ndarray, sample_weight: ArrayLike | None, output_shape: Shape
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The checked targets, and each row's weight, or None if all are alike."""
        targets = self.check_targets(targets, output_shape)
        weights = self.class_weights(targets)
        if sample_weight is not None:
            given = validation.sample_weights(sample_weight, len(targets))
            weights = given if weights is None else weights * given
        if weights is not None and not weights.any():
            raise NothingToMeasureError("Every row has a weight of zero or is ignored, so there is no loss to measure.")
        if weights is not None and not 1e-100 < weights.max() < 1e100:
            weights = weights / weights.max()  # so that no sum overflows
        return targets, weights

    def measured(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """What `rows` gives, checked, and with None for a gradient that it leaves out."""
        given = self.rows(outputs, targets)
        losses, grad = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
        if (shape := getattr(losses, "shape", () if np.isscalar(losses) else type(losses))) != (len(outputs),):
            raise ValueError(
                f"{self!r}.rows must give one loss a row, {(len(outputs),)}, but gave {shape}. Sum or average over "
                "the other axes only, as in .sum(axis=1): minidl takes the mean over the rows itself."
            )
        return losses, grad

    def weighted(self, outputs: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> RowLosses:
        """Each row's loss, and the gradient of their mean when each has this share of the whole."""
        if not vars(type(self)).get("_is_derived"):
            losses, grad = self.measured(outputs, targets)
            if grad is not None:
                return losses, grad * shares.reshape(len(shares), *(1,) * (grad.ndim - 1))
            type(self)._is_derived = True
        with Tape() as tape:
            box = tape.watch(outputs)
            recorded: Any = self.measured(cast(np.ndarray, box), targets)[0]
        if not isinstance(recorded, Box):
            return recorded, np.zeros_like(outputs)
        return recorded.checked().value, cast(np.ndarray, tape.backward([(recorded, shares)], [box])[0])

    def __call__(
        self, outputs: ArrayLike, targets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tuple[float, np.ndarray]:
        """The loss of a batch, and its gradient with respect to `outputs`."""
        validation.check_same_order(outputs=outputs, y=targets, sample_weight=sample_weight)
        table = validation.in_order("y", targets, validation.column_names(outputs))
        self = self.for_columns(validation.column_names(table))
        outputs, targets = validation.numeric_array("outputs", outputs), validation.numeric_array("y", table)
        dtype = np.float32 if outputs.dtype == np.float32 else np.float64
        if len(targets) != len(outputs):
            raise ValueError(f"The outputs have shape {outputs.shape} but the targets have shape {targets.shape}.")
        validation.finite_range("y", targets, dtype, table)
        targets, weights = self.checked(targets, sample_weight, outputs.shape[1:])
        shares = np.full(len(outputs), 1 / len(outputs)) if weights is None else weights / weights.sum()
        losses, grad = self.weighted(outputs.astype(dtype, copy=False), targets.astype(dtype), shares.astype(dtype))
        return float(losses @ shares), grad


def one_target_for_many_positions(shape: Shape) -> ValueError:
    """The error for outputs that are still images or sequences, when each row has a single target."""
    return ValueError(
        f"The outputs have shape {shape}, but there is one target a row. For images, put Flatten() before the first "
        "Dense. For sequences, reduce the steps with GlobalAvgPool1D() or a recurrent layer, or give a target for each."
    )


def row_sums(values: np.ndarray) -> np.ndarray:
    """The sum of each row, whatever its shape."""
    return values.reshape(len(values), -1).sum(axis=-1)


def mean_by_row(losses: np.ndarray, grad: np.ndarray) -> RowLosses:
    """Losses and gradients for each element as those of each row's mean."""
    size = math.prod(losses.shape[1:])
    return (losses.reshape(-1), grad) if size == 1 else (row_sums(losses) / size, grad / size)
