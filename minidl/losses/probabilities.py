"""The cross-entropies: losses on probabilities, or on the logits behind them."""

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from minidl.layers.activations import Sigmoid, Softmax, inside, sigmoid
from minidl.layers.base import Layer
from minidl.losses.base import Loss, RowLosses, mean_by_row, row_sums
from minidl.support import Shape, real, validation


class LogLoss(Loss):
    """A loss on probabilities that has a stabler form on the logits behind them."""

    rowwise = traceable = True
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
            return row_sums(losses), grad
        # --8<-- [start:joined]
        shifted = outputs - outputs.max(axis=-1, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(axis=-1, keepdims=True)
        return row_sums(targets * (np.log(total) - shifted)), powers / total - targets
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
            return mean_by_row(if_yes + if_no, yes_grad - no_grad)
        # -log(sigmoid(z)) = max(-z, 0) + log(1 + exp(-|z|)), in which nothing overflows.
        shared = np.log1p(np.exp(-np.abs(outputs)))
        losses = yes * (shared - np.minimum(outputs, 0)) + no * (shared + np.maximum(outputs, 0))
        return mean_by_row(losses, (yes + no) * sigmoid(outputs) - yes)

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
