"""The loss and the metrics over a whole set of rows."""

from collections.abc import Callable

import numpy as np

from minidl import metrics
from minidl.engine.data import Data
from minidl.engine.model import Model
from minidl.losses import Loss
from minidl.losses.probabilities import BinaryCrossEntropy, LogLoss
from minidl.support import validation

Metrics = dict[str, Callable[..., float]]


def metrics_for(loss: Loss, asked: Metrics, data: Data) -> Metrics:
    """The metrics that were asked for, after accuracy if the loss is a cross-entropy and there is a right answer."""
    pieces = (data.targets[rows] for rows in validation.blocks(data.targets))
    is_graded = isinstance(loss, BinaryCrossEntropy) and any(((piece > 0) & (piece < 1)).any() for piece in pieces)
    return {"accuracy": metrics.accuracy} | asked if isinstance(loss, LogLoss) and not is_graded else asked


def evaluate(model: Model, data: Data, loss: Loss, wanted: Metrics, batch_size: int | None = None) -> dict[str, float]:
    """The model's figures on the rows that count."""
    with np.errstate(all="ignore"):  # a loss that overflows is reported as such
        results = model.executor(data, loss, outputs=bool(wanted)).infer(data, batch_size)
    return figures(data, results, loss, wanted)


def figures(data: Data, results: list[np.ndarray], loss: Loss, wanted: Metrics) -> dict[str, float]:
    """The figures from a plan's `results`. Weights apply to the loss, not to the metrics."""
    rows = slice(None) if data.chosen is None else data.chosen
    found = {"loss": data.mean_loss(rows, results[0])}
    if not wanted or not np.isfinite(results[1]).all():
        return found | dict.fromkeys(wanted, np.nan)
    targets = data.targets[rows]
    if targets.shape != results[1].shape and targets.size == len(targets):
        targets = targets.reshape(-1)  # class numbers
    for name, metric in wanted.items():
        outputs = results[1]
        if isinstance(loss, BinaryCrossEntropy) and metric in metrics.OF_CHOICES:
            outputs = outputs > (0 if loss.from_logits else 0.5)
        found[name] = float(metric(targets, outputs))
    return found
