"""Losses: how wrong a batch of outputs is, and the gradient of that."""

import copy
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from minidl import validation
from minidl.layers.activations import Sigmoid, Softmax, inside, sigmoid
from minidl.layers.base import Layer
from minidl.settings import Configurable, Shape, real

RowLosses = tuple[np.ndarray, np.ndarray]


class Loss(Configurable):
    r"""The weighted mean of a loss for each row: $L = \sum_i w_i \ell_i / \sum_i w_i$.

    A subclass writes `rows`. Calling a loss returns `(value, gradient)`.

    Attributes:
        rowwise: Set it to True if a row's loss depends on that row alone, so that batches may be split.

    Examples:
        >>> import numpy as np
        >>> from minidl import Loss
        >>> class Quartic(Loss):
        ...     def rows(self, outputs, targets):
        ...         error = outputs - targets
        ...         return (error**4).sum(axis=1), 4 * error**3
        >>> Quartic()(np.array([[2.0]]), [0])
        (16.0, array([[32.]]))
    """

    rowwise: bool = False
    #: False for a subclass that overrides `__call__` instead of `rows`. It gets whole batches, unweighted.
    by_rows: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.by_rows = cls.__call__ is Loss.__call__
        if "rows" in vars(cls) and "rowwise" not in vars(cls):
            cls.rowwise = cls.built_in

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        """Each row's loss, `(n,)`, and the gradient of their sum, shaped like `outputs`."""
        raise NotImplementedError(f"{type(self).__name__} needs a rows(self, outputs, targets) method.")

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        """The targets as `rows` takes them, for outputs with rows of this shape. They never broadcast."""
        shape = (len(targets), *output_shape)
        if targets.shape != shape and shape != (*targets.shape, 1) and targets.shape != (*shape, 1):
            labels = targets.size == len(targets)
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
            raise ValueError("Every row has a weight of zero, so there is no loss to measure.")
        return targets, None if weights is None else weights / weights.max()  # so that no sum overflows

    def weighted(self, outputs: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> RowLosses:
        """Each row's loss, and the gradient of their mean when each has this share of the whole."""
        losses, grad = self.rows(outputs, targets)
        return losses, grad * shares.reshape(len(shares), *(1,) * (grad.ndim - 1))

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


def _row_sums(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(axis=-1)


def _mean_by_row(losses: np.ndarray, grad: np.ndarray) -> RowLosses:
    size = math.prod(losses.shape[1:])
    return (losses.reshape(-1), grad) if size == 1 else (_row_sums(losses) / size, grad / size)


class MeanSquaredError(Loss):
    """The mean of $(y - t)^2$ over all elements. Targets have the outputs' shape.

    Examples:
        >>> from minidl import MeanSquaredError
        >>> MeanSquaredError()([[1, 3]], [[1, 1]])
        (2.0, array([[0., 2.]]))
    """

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        error = outputs - targets
        return _mean_by_row(error * error, 2 * error)


class QuadraticCost(Loss):
    r"""The mean over rows of $\frac{1}{2} \sum_j (y_j - t_j)^2$. Targets have the outputs' shape.

    Examples:
        >>> from minidl import QuadraticCost
        >>> QuadraticCost()([[1, 4]], [[1, 1]])
        (4.5, array([[0., 3.]]))
    """

    # --8<-- [start:quadratic]
    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        error = outputs - targets
        return 0.5 * _row_sums(error * error), error

    # --8<-- [end:quadratic]


class MeanAbsoluteError(Loss):
    """The mean of $|y - t|$ over all elements. Targets have the outputs' shape.

    Examples:
        >>> from minidl import MeanAbsoluteError
        >>> MeanAbsoluteError()([[1, 4]], [[1, 1]])
        (1.5, array([[0. , 0.5]]))
    """

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        error = outputs - targets
        return _mean_by_row(np.abs(error), np.sign(error))


class Huber(Loss):
    r"""The mean of $e^2 / 2$ where $|e| \le \delta$, and of $\delta (|e| - \delta / 2)$ beyond.

    Here $e = y - t$, and targets have the outputs' shape. Outliers pull less than under squared error.

    Examples:
        >>> from minidl import Huber
        >>> Huber(delta=1)([[4]], [1])
        (2.5, array([[1.]]))
    """

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = real("delta", delta, positive=True)

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        error = outputs - targets
        clipped = np.minimum(np.maximum(error, -self.delta), self.delta)
        return _mean_by_row(clipped * (error - 0.5 * clipped), clipped)


class LogLoss(Loss):
    """A loss on probabilities that has a stabler form on the logits behind them."""

    #: The layer that turns logits into these probabilities.
    activation: ClassVar[type[Layer]]
    from_logits: bool

    def but(self, **settings: Any) -> Self:
        """A copy with other settings."""
        other = copy.copy(self)
        vars(other).update(settings)
        return other

    def not_probabilities(self, why: str) -> ValueError:
        """The error for outputs that this loss cannot read."""
        name = type(self).__name__
        return ValueError(
            f"{name}() takes probabilities, but {why}. "
            f"End the model with {self.activation.__name__}(), or use {name}(from_logits=True)."
        )

    def log_terms(self, probabilities: np.ndarray, targets: np.ndarray, floor: np.ndarray) -> RowLosses:
        """$-t \\log p$ and its derivative, in which a $p$ that has rounded to 0 counts as `floor`."""
        if probabilities.min() < 0 or probabilities.max() > 1 + 1e-4:
            raise self.not_probabilities("some outputs are not between 0 and 1")
        limits = np.finfo(probabilities.dtype)
        with np.errstate(over="ignore"):
            grad = np.maximum(-targets / np.maximum(probabilities, floor), limits.min)
        return -targets * np.log(np.maximum(probabilities, limits.smallest_subnormal)), grad


def _weights(name: str, given: Any) -> Any:
    """Weights as a dict by label if they have labels, and otherwise as a tuple."""
    if (by_label := validation.labelled(given)) is None:
        return tuple(real(name, weight) for weight in np.ravel(given).tolist())
    return {_label(label): real(name, weight) for label, weight in by_label.items()}


def _label(label: Any) -> int | str:
    return int(float(label)) if isinstance(label, Real | np.bool_) and float(label).is_integer() else str(label)


def _by_position(name: str, weights: Mapping[Any, float], columns: list[str] | None) -> dict[int, float]:
    """Labels that name columns of the targets, as those columns' numbers. Other labels must be numbers already."""
    if columns and len(columns) > 1 and all(str(label) in columns for label in weights):
        return {columns.index(str(label)): weight for label, weight in weights.items()}
    if not all(isinstance(label, int) and label >= 0 for label in weights):
        raise ValueError(
            f"{name} has the labels {list(weights)}, which must be numbers from 0 or the names of y's columns "
            f"({columns or 'it has none'}). Work it out from the same y that you train on."
        )
    return dict(weights)


class CrossEntropy(LogLoss):
    r"""The mean over rows of $-\sum_c t_c \log p_c$, for outputs of shape `(n, classes)`.

    Targets are class numbers `(n,)`, or rows that sum to 1, such as one-hot rows.

    Args:
        label_smoothing: The share of each target that is spread evenly over all classes.
        class_weight: A weight for each class, as a list, or as a dict or a Series in which a missing class
            has 1. Its labels are class numbers, or the column names of one-hot targets.
        from_logits: Whether the outputs are raw scores, with no `Softmax` applied.

    Examples:
        >>> from minidl import CrossEntropy
        >>> CrossEntropy(from_logits=True)([[1000, 0]], [1])
        (1000.0, array([[ 1., -1.]]))
    """

    activation = Softmax

    def __init__(self, *, label_smoothing: float = 0.0, class_weight: Any = None, from_logits: bool = False) -> None:
        self.label_smoothing = real("label_smoothing", label_smoothing, below=1)
        self.class_weight = None if class_weight is None else _weights("class_weight", class_weight)
        self.from_logits = bool(from_logits)

    def for_columns(self, columns: list[str] | None) -> Self:
        if not isinstance(self.class_weight, Mapping):
            return self
        return self.but(class_weight=_by_position("class_weight", self.class_weight, columns))

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        classes = outputs.shape[1]
        if targets.shape[1] == 1:
            targets = (targets == np.arange(classes, dtype=outputs.dtype)).astype(outputs.dtype)
        if self.label_smoothing:
            targets = targets * (1 - self.label_smoothing) + self.label_smoothing / classes
        if not self.from_logits:
            if (np.abs(outputs.sum(axis=-1) - 1) > 1e-3).any():
                raise self.not_probabilities("some rows of outputs do not sum to 1")
            losses, grad = self.log_terms(outputs, targets, inside(outputs))
            return _row_sums(losses), grad
        # --8<-- [start:joined]
        shifted = outputs - outputs.max(axis=-1, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(axis=-1, keepdims=True)
        return _row_sums(targets * (np.log(total) - shifted)), powers / total - targets
        # --8<-- [end:joined]

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        if len(output_shape) != 1 or output_shape[0] < 2:
            raise ValueError(
                "CrossEntropy takes one output for each of at least two classes, "
                f"but rows have shape {output_shape}. "
                "End with Dense(classes), or use BinaryCrossEntropy() for a single output."
            )
        classes = output_shape[0]
        if isinstance(self.class_weight, Mapping) and max(self.class_weight, default=0) >= classes:
            raise ValueError(f"class_weight names class {max(self.class_weight)}, but there are {classes} outputs.")
        if isinstance(self.class_weight, tuple | list) and len(self.class_weight) != classes:
            raise ValueError(f"class_weight has {len(self.class_weight)} entries, but there are {classes} outputs.")
        if targets.size == len(targets):
            labels = targets.reshape(-1).astype(np.float64)
            for row in np.flatnonzero((labels < 0) | (labels >= classes) | (labels != np.floor(labels)))[:1]:
                raise ValueError(
                    f"With {classes} outputs a label is a whole number from 0 to {classes - 1}, "
                    f"but y[{row}] is "
                    f"{labels[row]:g}. Number the classes from 0, and give the last Dense one unit for each."
                )
            return targets.reshape(-1, 1)
        targets = super().check_targets(targets, output_shape)
        if targets.min() < 0 or (np.abs(targets.sum(axis=1, dtype=np.float64) - 1) > 1e-3).any():
            raise ValueError(
                "Rows of targets must be one-hot, or probabilities that sum to 1. "
                "For several labels a row, use Sigmoid() and BinaryCrossEntropy()."
            )
        return targets

    def class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        by_class = self.class_weight
        if isinstance(by_class, Mapping):
            by_class = [by_class.get(c, 1.0) for c in range(max(targets.shape[1], int(targets.max()) + 1))]
        by_class = np.array(by_class, np.float64)
        return by_class[targets[:, 0].astype(int)] if targets.shape[1] == 1 else targets @ by_class


class BinaryCrossEntropy(LogLoss):
    r"""The mean of $-w \, t \log p - (1 - t) \log(1 - p)$ over all elements.

    Targets are between 0 and 1 and have the outputs' shape, so a row may have several labels.

    Args:
        pos_weight: $w$, the weight of positive targets: one number, or one for each output. A dict or a
            Series is matched to the targets' column names or numbers.
        from_logits: Whether the outputs are raw scores, with no `Sigmoid` applied.

    Examples:
        >>> from minidl import BinaryCrossEntropy
        >>> BinaryCrossEntropy(from_logits=True)([[-1000]], [1])
        (1000.0, array([[-1.]]))
    """

    activation = Sigmoid

    def __init__(self, *, pos_weight: Any = 1.0, from_logits: bool = False) -> None:
        weights = _weights("pos_weight", pos_weight)
        self.pos_weight = weights[0] if isinstance(weights, tuple) and len(weights) == 1 else weights
        self.from_logits = bool(from_logits)

    def for_columns(self, columns: list[str] | None) -> Self:
        if not isinstance(self.pos_weight, Mapping):
            return self
        if len(self.pos_weight) == len(columns or [None]) == 1:
            return self.but(pos_weight=next(iter(self.pos_weight.values())))
        weights = _by_position("pos_weight", self.pos_weight, columns)
        count = len(columns or weights)
        if max(weights, default=0) >= count:
            raise ValueError(f"pos_weight needs a weight for each output, but its labels are {list(weights)}.")
        return self.but(pos_weight=tuple(weights.get(number, 1.0) for number in range(count)))

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> RowLosses:
        yes, no = targets * np.array(self.pos_weight, outputs.dtype), 1 - targets
        if not self.from_logits:
            if_yes, yes_grad = self.log_terms(outputs, yes, inside(outputs))
            if_no, no_grad = self.log_terms(1 - outputs, no, 1 - inside(outputs))
            return _mean_by_row(if_yes + if_no, yes_grad - no_grad)
        # -log(sigmoid(z)) = max(-z, 0) + log(1 + exp(-|z|)), in which nothing overflows.
        shared = np.log1p(np.exp(-np.abs(outputs)))
        losses = yes * (shared - np.minimum(outputs, 0)) + no * (shared + np.maximum(outputs, 0))
        return _mean_by_row(losses, (yes + no) * sigmoid(outputs) - yes)

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        targets = super().check_targets(targets, output_shape)
        if np.shape(self.pos_weight) not in ((), output_shape[-1:]):
            raise ValueError(f"pos_weight has {np.size(self.pos_weight)} entries for outputs of shape {output_shape}.")
        if targets.min() < 0 or targets.max() > 1:
            raise ValueError(
                f"BinaryCrossEntropy takes targets from 0 to 1, but these run from {targets.min():g} to "
                f"{targets.max():g}. For more than two classes use Softmax() and CrossEntropy()."
            )
        return targets
