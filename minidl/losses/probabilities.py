"""The cross-entropies: losses on probabilities, or on the logits behind them."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from minidl import ops
from minidl.layers.activations import Sigmoid, Softmax, inside
from minidl.layers.base import Layer
from minidl.losses.base import Loss, WithGradient, one_target_for_many_positions
from minidl.losses.measuring import row_sums
from minidl.support import Shape, real, validation, whole


class LogLoss(Loss):
    """A loss on probabilities that has a stabler form on the logits behind them."""

    rowwise = traceable = True
    #: The layer that turns logits into these probabilities.
    activation: ClassVar[type[Layer]]
    from_logits: bool

    def by_position(self, targets: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Targets and outputs with a row for each position that counts, for the metrics."""
        return (targets.reshape(-1, 1), outputs.reshape(-1, 1)) if outputs.ndim > 2 else (targets, outputs)

    def not_probabilities(self, why: str) -> ValueError:
        """The error for outputs that this loss cannot read."""
        name = type(self).__name__
        return ValueError(
            f"{name}() takes probabilities, but {why}. "
            f"End the model with {self.activation.__name__}(), or use {name}(from_logits=True)."
        )

    def log_terms(self, probabilities: np.ndarray, targets: np.ndarray, floor: np.ndarray) -> WithGradient:
        """$-t \\log p$ and its derivative, in which a $p$ that has rounded to 0 counts as `floor`."""
        if _has_values(probabilities) and (probabilities.min() < 0 or probabilities.max() > 1 + 1e-4):
            raise self.not_probabilities("some outputs are not between 0 and 1")
        limits = np.finfo(probabilities.dtype)
        lowest = (limits.minexp - limits.nmant) * math.log(2)  # of the least float, even where that is flushed to 0
        with np.errstate(over="ignore", divide="ignore"):
            grad = np.maximum(-targets / np.maximum(probabilities, floor), limits.min)
            return -targets * np.maximum(np.log(probabilities), lowest), grad


def _has_values(array: Any) -> bool:
    """False for the stand-ins that `per_row` may be given, whose values cannot be checked."""
    return isinstance(array, np.ndarray)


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


def _one_hot(targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Targets in the outputs' shape, if they are class numbers."""
    if targets.shape[-1] > 1:
        return targets
    return (targets == np.arange(outputs.shape[-1], dtype=outputs.dtype)).astype(outputs.dtype)


class CrossEntropy(LogLoss):
    r"""The mean over rows or positions of $-\sum_c t_c \log p_c$, for outputs of shape `(n, ..., classes)`.

    Targets are class numbers `(n, ...)`, or have the outputs' shape and sum to 1 over the classes, as one-hot rows do.

    Args:
        label_smoothing: The share of each target that is spread evenly over all classes.
        class_weight: A weight for each class, as a list, or as a dict or a Series in which a missing class
            has 1. Its labels are class numbers, or the column names of one-hot targets.
        from_logits: Whether the outputs are raw scores, with no `Softmax` applied.
        ignore: A label whose positions count in neither the loss nor the named metrics.

    Examples:
        >>> from minidl import CrossEntropy
        >>> CrossEntropy(from_logits=True)([[1000, 0]], [1])
        (1000.0, array([[ 1., -1.]]))
    """

    activation = Softmax

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        class_weight: Any = None,
        from_logits: bool = False,
        ignore: int | None = None,
    ) -> None:
        self.label_smoothing = real("label_smoothing", label_smoothing, below=1)
        self.class_weight = None if class_weight is None else _weights("class_weight", class_weight)
        self.from_logits = bool(from_logits)
        self.ignore = None if ignore is None else whole("ignore", ignore, least=-(2**24))

    def for_columns(self, columns: list[str] | None) -> Self:
        if not isinstance(self.class_weight, Mapping):
            return self
        return self.but(class_weight=_by_position("class_weight", self.class_weight, columns))

    def position_shape(self, output_shape: Shape) -> Shape:
        return output_shape[:-1]

    def position_weights(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        if outputs.ndim == 2 or (self.ignore is None and self.class_weight is None):
            return None
        return (_one_hot(targets, outputs) * self._by_class(outputs.shape[-1]).astype(outputs.dtype)).sum(axis=-1)

    def counted_by_class(self, losses: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        wanted = _one_hot(targets, outputs)
        if outputs.ndim == 2 and (self.class_weight is not None or self.ignore is not None):
            losses = losses * (wanted * self._by_class(outputs.shape[1]).astype(outputs.dtype)).sum(axis=1)
        if _has_values(targets) or targets.shape[-1] > 1:
            return losses
        # In a recording a wrong label gives NaN. The step is then run again on NumPy, which can say why.
        is_wrong = (wanted.sum(axis=-1) == 0) & (targets[..., 0] != (0 if self.ignore is None else self.ignore))
        return losses + np.where(row_sums(is_wrong) > 0, np.float32(np.nan), np.float32(0))

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        targets = _one_hot(targets, outputs)
        if self.label_smoothing:
            targets = targets * (1 - self.label_smoothing) + self.label_smoothing / outputs.shape[-1]
        if not self.from_logits:
            if _has_values(outputs) and (np.abs(outputs.sum(axis=-1) - 1) > 1e-3).any():
                raise self.not_probabilities("some rows of outputs do not sum to 1")
            losses, grad = self.log_terms(outputs, targets, inside(outputs))
            return losses.sum(axis=-1), grad
        # --8<-- [start:joined]
        shifted = outputs - ops.max_across(outputs)
        powers = np.exp(shifted)
        total = ops.sum_across(powers)
        return ops.sum_across(targets * (np.log(total) - shifted))[..., 0], powers / total - targets
        # --8<-- [end:joined]

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        *positions, classes = output_shape or (1,)
        if classes < 2:
            raise ValueError(
                f"CrossEntropy takes one output for each of at least two classes, but rows have shape {output_shape}. "
                "End with Dense(classes), or use BinaryCrossEntropy() for a single output."
            )
        if isinstance(self.class_weight, Mapping) and max(self.class_weight, default=0) >= classes:
            raise ValueError(f"class_weight names class {max(self.class_weight)}, but there are {classes} outputs.")
        if isinstance(self.class_weight, tuple | list) and len(self.class_weight) != classes:
            raise ValueError(f"class_weight has {len(self.class_weight)} entries, but there are {classes} outputs.")
        if list(targets.shape[1:]) in (positions, [*positions, 1]) or (not positions and targets.size == len(targets)):
            if _has_values(targets):
                self._check_labels(targets.reshape(len(targets), *positions), classes)
            return targets.reshape(len(targets), *positions, 1)
        if targets.size == len(targets):
            raise one_target_for_many_positions((len(targets), *output_shape))
        targets = super().check_targets(targets, output_shape)
        if _has_values(targets) and (targets.min() < 0 or (abs(targets.sum(-1, np.float64) - 1) > 1e-3).any()):
            raise ValueError(
                "Rows of targets must be one-hot, or probabilities that sum to 1. "
                "For several labels a row, use Sigmoid() and BinaryCrossEntropy()."
            )
        if self.ignore is not None:
            raise ValueError(f"ignore={self.ignore} needs class numbers as targets: pass y.argmax(axis=-1).")
        return targets

    def _check_labels(self, labels: np.ndarray, classes: int) -> None:
        if labels.dtype.kind != "f":
            low, high = validation.finite_range("y", labels)
            if low >= 0 and high < classes:
                return
        for rows in validation.blocks(labels):
            some = labels[rows].astype(np.float64)
            is_wrong = ((some < 0) | (some >= classes) | (some != np.floor(some))) & (
                some != (0 if self.ignore is None else self.ignore)
            )
            for row, *rest in np.argwhere(is_wrong)[:1].tolist() if is_wrong.any() else ():
                raise ValueError(
                    f"With {classes} outputs a label is a whole number from 0 to {classes - 1}, but "
                    f"y{[rows.start + row, *rest]} is {some[row, *rest]:g}. Number the classes from 0, and give the "
                    "last Dense one unit for each. To leave a label out, pass it as ignore=."
                )

    def _by_class(self, classes: int) -> np.ndarray:
        given = self.class_weight or {}
        weights = np.ones(classes)
        for label, weight in given.items() if isinstance(given, Mapping) else enumerate(given):
            weights[label : label + 1] = weight
        return weights * (np.arange(classes) != (-1 if self.ignore is None else self.ignore))

    def class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        if self.class_weight is None and self.ignore is None:
            return None
        if targets.shape[-1] > 1:
            return row_sums(targets @ self._by_class(targets.shape[-1]))
        by_class, totals = self._by_class(max(int(targets.max()), 0) + 1), []
        for labels in (targets[rows].astype(int) for rows in validation.blocks(targets)):
            totals.append(row_sums(by_class[np.maximum(labels, 0)] * (labels >= 0)))
        return np.concatenate(totals)

    def by_position(self, targets: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = targets.reshape(-1, *targets.shape[outputs.ndim - 1 :])
        counts = slice(None) if self.ignore is None else targets != self.ignore
        return targets[counts], outputs.reshape(len(targets), -1)[counts]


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

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> WithGradient:
        yes, no = targets * np.array(self.pos_weight, outputs.dtype), 1 - targets
        if not self.from_logits:
            if_yes, yes_grad = self.log_terms(outputs, yes, inside(outputs))
            if_no, no_grad = self.log_terms(1 - outputs, no, 1 - inside(outputs))
            return if_yes + if_no, yes_grad - no_grad
        # With e = exp(-|z|), which cannot overflow, -log(sigmoid(z)) = max(-z, 0) + log(1 + e).
        e = np.exp(-np.abs(outputs))
        total, both, is_positive = 1 + e, yes + no, (outputs > 0).astype(outputs.dtype)
        shared = np.log(total) + (e - (total - 1))  # with what the sum rounded away: np.log1p is far slower
        losses = both * shared + outputs * (both * is_positive - yes)
        return losses, both * np.maximum(e, is_positive) / total - yes

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        targets = super().check_targets(targets, output_shape)
        if np.shape(self.pos_weight) not in ((), output_shape[-1:]):
            raise ValueError(f"pos_weight has {np.size(self.pos_weight)} entries for outputs of shape {output_shape}.")
        low, high = validation.finite_range("y", targets) if _has_values(targets) else (0, 1)
        if low < 0 or high > 1:
            raise ValueError(
                f"BinaryCrossEntropy takes targets from 0 to 1, but these run from {low:g} to {high:g}. "
                "For more than two classes use Softmax() and CrossEntropy()."
            )
        return targets
