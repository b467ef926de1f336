"""Scores of predictions. Each is `f(y_true, y_pred)`, and `fit` and `evaluate` take them by name.

Classes may be given as numbers `(n,)`, as one-hot rows or scores `(n, classes)`, or as the probability of
class 1 `(n, 1)`. Rows of booleans in `y_pred` mean several labels a row. Masks, images and sequences count by
position: `(n, ..., classes)` has a class at each, and an array of `y_true`'s shape a class or a yes or no for each
value. Rows `(n, k)` of nothing but 0 and 1 are never read as sequences: add an axis, `(n, k, 1)`, if they are.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from minidl.support import validation

Metric = str | Callable[[np.ndarray, np.ndarray], float]
MAX_CLASSES = 10_000  # of a confusion matrix


def _by_position(true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks, images and sequences with a row for each position."""
    if true.shape == predicted.shape and true.max() >= 2:  # class numbers, since no one-hot row or label is so large
        return true.reshape(-1), predicted.reshape(-1)
    if max(true.ndim, predicted.ndim) < 3:
        return true, predicted
    classes = predicted.shape[-1]
    if true.shape in (predicted.shape[:-1], (*predicted.shape[:-1], 1)):
        return true.reshape(-1), predicted.reshape(-1, classes)
    if true.shape not in (predicted.shape, (*predicted.shape, 1)):
        return true, predicted
    is_one_hot = predicted.dtype.kind == "f" and np.allclose(true.sum(axis=-1), 1, atol=1e-3)
    return true.reshape(-1, classes if is_one_hot else 1), predicted.reshape(-1, classes if is_one_hot else 1)


def _arrays(y_true: ArrayLike, y_pred: ArrayLike, by_position: bool = True) -> tuple[np.ndarray, np.ndarray]:
    validation.check_same_order(y_true=y_true, y_pred=y_pred)
    if sorted(validation.column_names(y_true) or ()) == sorted(validation.column_names(y_pred) or ()):
        y_pred = validation.in_order("y_pred", y_pred, validation.column_names(y_true))
    true, predicted = validation.numeric_array("y_true", y_true), validation.numeric_array("y_pred", y_pred)
    validation.finite_range("y_true", true, source=y_true)
    validation.finite_range("y_pred", predicted, source=y_pred)
    true_rows, predicted_rows = _by_position(true, predicted) if by_position else (true, predicted)
    true_rows, predicted_rows = true_rows.reshape(len(true_rows), -1), predicted_rows.reshape(len(predicted_rows), -1)
    widths = {true_rows.shape[1], predicted_rows.shape[1]}
    if len(true) != len(predicted) or len(widths - {1}) > 1:
        raise ValueError(f"y_true has shape {true.shape} but y_pred has shape {predicted.shape}.")
    return true_rows, predicted_rows


def _is_multilabel(true: np.ndarray, predicted: np.ndarray) -> bool:
    if true.shape[1] == 1 or predicted.shape[1] == 1:
        return False
    return predicted.dtype == bool or not np.allclose(true.sum(axis=1), 1, atol=1e-3)


def _classes(true: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Class numbers for both, and how many classes there are."""
    count = max(2, true.shape[1], predicted.shape[1])
    true, guessed = (y.argmax(axis=1) if y.shape[1] > 1 else np.rint(y[:, 0]).astype(int) for y in (true, predicted))
    if predicted.dtype.kind == "f" and (predicted[:, 0] % 1).any():  # scores, which may overshoot the labels
        guessed = guessed.clip(min(0, true.min()), max(count - 1, true.max()))
        if true.min() == -1 and (abs(true) == 1).all():  # as for a tanh, with no class between the two
            guessed = np.where(predicted[:, 0] > 0, 1, -1)
    return true, guessed, max(count, int(true.max()) + 1, int(guessed.max()) + 1)


def accuracy(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """The share of rows that are right. With several labels a row, all of them must be.

    Examples:
        >>> from minidl.metrics import accuracy
        >>> accuracy([0, 1], [[0.9, 0.1], [0.6, 0.4]])
        0.5
    """
    return float(_are_right(*_arrays(y_true, y_pred)).mean())


def _are_right(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """For arrays that have been checked, and have a row for each position."""
    true, predicted = true.reshape(len(true), -1), predicted.reshape(len(predicted), -1)
    if _is_multilabel(true, predicted):
        return ((true > 0.5) == (predicted > 0.5)).all(axis=1)
    true = true.argmax(axis=1)[:, None] if true.shape[1] > 1 else true
    if predicted.shape[1] > 1:
        return true[:, 0] == predicted.argmax(axis=1)
    return np.equal(*_classes(true, predicted)[:2])


def confusion_matrix(y_true: ArrayLike, y_pred: ArrayLike) -> np.ndarray:
    """A `(classes, classes)` array that counts at `[i, j]` the rows of class `i` predicted as `j`.

    Examples:
        >>> from minidl.metrics import confusion_matrix
        >>> confusion_matrix([0, 0, 1], [0, 1, 1]).tolist()
        [[1, 1], [0, 1]]
    """
    true, predicted = _arrays(y_true, y_pred)
    if _is_multilabel(true, predicted) and ((true > 0.5).sum(1) != 1).any():
        raise ValueError("A confusion matrix needs one class a row, but y_true has rows with several or none.")
    true, predicted, count = _classes(true, predicted)
    if min(true.min(), predicted.min()) < 0 or count > MAX_CLASSES:
        raise ValueError(f"Classes must be numbered from 0 to at most {MAX_CLASSES - 1:,}.")
    return np.bincount(true * count + predicted, minlength=count * count).reshape(count, count)


def _hit_rate(y_true: ArrayLike, y_pred: ArrayLike, of_predicted: float) -> float:
    """Hits over a mix of the predicted and the true count, for class 1 of two or averaged over classes."""
    true, predicted = _arrays(y_true, y_pred)
    if _is_multilabel(true, predicted):
        true, predicted = true > 0.5, predicted > 0.5
        hits, actual, claimed = (true & predicted).sum(0), true.sum(0), predicted.sum(0)
    else:
        matrix = confusion_matrix(true, predicted)
        hits, actual, claimed = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        counted = [1] if len(matrix) == 2 else actual + claimed > 0
        hits, actual, claimed = hits[counted], actual[counted], claimed[counted]
    return float((hits / np.maximum(of_predicted * claimed + (1 - of_predicted) * actual, 0.5)).mean())


def precision(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """$TP / (TP + FP)$: for class 1 if there are two classes, else the mean over the classes that occur.

    Examples:
        >>> from minidl.metrics import precision
        >>> precision([0, 0, 1], [0, 1, 1])
        0.5
    """
    return _hit_rate(y_true, y_pred, of_predicted=1)


def recall(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """$TP / (TP + FN)$, averaged as `precision` is.

    Examples:
        >>> from minidl.metrics import recall
        >>> recall([0, 0, 1], [0, 1, 1])
        1.0
    """
    return _hit_rate(y_true, y_pred, of_predicted=0)


def f1(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """$2TP / (2TP + FP + FN)$, the harmonic mean of precision and recall, averaged as `precision` is.

    Examples:
        >>> from minidl.metrics import f1
        >>> f1([1, 1, 1, 0], [1, 0, 0, 0])
        0.5
    """
    return _hit_rate(y_true, y_pred, of_predicted=0.5)


def auc(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """The area under the ROC curve: the chance that a row of class 1 scores above one of class 0.

    `y_pred` holds probabilities or logits, and a tie counts half. With more classes or several labels a row, it
    is the mean for each against the rest, over those that some rows have and some lack. With none such it is NaN.

    Examples:
        >>> from minidl.metrics import auc
        >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.3, 0.8])
        0.75
    """
    true, scores = _arrays(y_true, y_pred)
    classes = np.arange(max(2, scores.shape[1]))
    if scores.shape[1] > 1 and not _is_multilabel(true, scores) and (scores.min() < 0 or scores.max() > 1):
        scores = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True, dtype=float)  # logits become log p
    if true.shape[1] == 1:
        if not (known := np.isin(true, classes)).all():
            raise ValueError(
                f"auc needs labels from 0 to {classes[-1]} for these scores, but one is {true[~known][0]}."
            )
        true = true == classes
    if true.shape[1] > 2 and scores.shape[1] == 1:
        raise ValueError(f"auc needs a score for each of the {true.shape[1]} classes, but y_pred has one a row.")
    areas = []
    for column in [-1] if len(classes) == 2 and not _is_multilabel(true, scores) else classes:
        has, score = true[:, column] > 0.5, scores[:, column]
        if has.any() and not has.all():
            others = np.sort(score[~has])
            below, not_above = (np.searchsorted(others, score[has], side).mean() for side in ("left", "right"))
            areas.append((below + not_above) / 2 / len(others))
    return float(np.mean(areas)) if areas else np.nan


def r2(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    r"""$1 - \sum (t - y)^2 / \sum (t - \bar t)^2$, averaged over the outputs. Both have the same shape.

    A constant target scores 1 if it is matched exactly, and 0 otherwise.

    Examples:
        >>> from minidl.metrics import r2
        >>> r2([1, 2, 3], [1, 2, 4])
        0.5
    """
    true, predicted = (array.astype(np.float64) for array in _arrays(y_true, y_pred, by_position=False))
    if true.shape != predicted.shape:
        raise ValueError(f"y_true has shape {true.shape} but y_pred has shape {predicted.shape}.")
    missed, spread = ((true - predicted) ** 2).sum(0), ((true - true.mean(0)) ** 2).sum(0)
    varies = (spread > 0) & (true != true[0]).any(0)  # rounding gives a constant 0.1 a tiny spread
    return float(1 - np.divide(missed, spread, out=np.sign(missed), where=varies).mean())


#: The metrics that judge the class chosen, rather than the scores.
OF_CHOICES = (accuracy, precision, recall, f1)
#: The metrics that have names. For all of them, higher is better.
BY_NAME = {metric.__name__: metric for metric in (*OF_CHOICES, auc, r2)}


def named(metrics: Iterable[Metric] | Metric) -> dict[str, Callable[..., float]]:
    """Names or functions as functions, under the names that the history will use."""
    found: dict[str, Callable[..., float]] = {}
    if isinstance(metrics, Mapping):  # for each output
        for output, own in metrics.items():
            label = f"output_{output}" if isinstance(output, int) else output
            found |= {f"{label}:{name}": function for name, function in named(own).items()}
        return found
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics:
        function = BY_NAME.get(metric) if isinstance(metric, str) else metric
        if not callable(function):
            raise ValueError(f"A metric is f(y_true, y_pred) or one of {', '.join(BY_NAME)}, not {metric!r}.")
        name = stem = getattr(function, "__name__", type(function).__name__).strip("<>")
        while name == "loss" or found.get(name, function) is not function:
            name = f"{stem}_{len(found) + 1}" if name == stem else name + "_"
        found[name] = function
    return found
