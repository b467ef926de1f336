"""The loss and the metrics over a whole set of rows."""

from collections.abc import Callable

import numpy as np

from minidl import metrics, validation
from minidl.intake import Data, Rows
from minidl.losses import BinaryCrossEntropy, LogLoss, Loss

Metrics = dict[str, Callable[..., float]]


def metrics_for(loss: Loss, asked: Metrics, data: Data) -> Metrics:
    """The metrics that were asked for, after accuracy if the loss is a cross-entropy and there is a right answer."""
    assert data.targets is not None
    pieces = (data.targets[rows] for rows in validation.blocks(data.targets))
    is_graded = isinstance(loss, BinaryCrossEntropy) and any(((piece > 0) & (piece < 1)).any() for piece in pieces)
    return {"accuracy": metrics.accuracy} | asked if isinstance(loss, LogLoss) and not is_graded else asked


def mean_loss(data: Data, rows: Rows, losses: np.ndarray) -> float:
    """The weighted mean of these rows' losses."""
    if data.weights is None:
        return float(losses.mean(dtype=np.float64))
    weights = data.weights[rows]
    return float((weights * losses).sum() / (weights.sum() or 1))


def figures(data: Data, rows: Rows, results: list[np.ndarray], loss: Loss, wanted: Metrics) -> dict[str, float]:
    """The figures for these rows from a plan's `results`. Weights apply to the loss, not to the metrics."""
    found = {"loss": mean_loss(data, rows, results[0])}
    if not wanted:
        return found
    if not np.isfinite(results[1]).all():
        return found | dict.fromkeys(wanted, np.nan)
    assert data.targets is not None
    targets = data.targets[rows]
    if targets.shape != results[1].shape and targets.size == len(targets):
        targets = targets.reshape(-1)  # class numbers
    for name, metric in wanted.items():
        outputs = results[1]
        if isinstance(loss, BinaryCrossEntropy) and metric in metrics.BY_NAME.values() and metric is not metrics.r2:
            outputs = outputs > (0 if loss.from_logits else 0.5)
        found[name] = float(metric(targets, outputs))
    return found
