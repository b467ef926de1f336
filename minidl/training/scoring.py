"""The loss and the metrics over a whole set of rows."""

import math
from collections.abc import Callable

import numpy as np

from minidl import metrics
from minidl.engine.data import Data, Rows, mean_loss
from minidl.engine.model import Model
from minidl.engine.streams import Source
from minidl.losses import Loss
from minidl.losses.probabilities import BinaryCrossEntropy, LogLoss
from minidl.support import is_ours, validation

Metrics = dict[str, Callable[..., float]]
MOST_OUTPUTS = 1 << 24  # that are computed at a time, just to be scored


def metrics_for(loss: Loss, asked: Metrics, data: Data) -> Metrics:
    """The metrics that were asked for, after accuracy if the loss is a cross-entropy and there is a right answer."""
    is_graded = isinstance(loss, BinaryCrossEntropy) and _has_fractions(data.targets)
    return {"accuracy": metrics.accuracy} | asked if isinstance(loss, LogLoss) and not is_graded else asked


def _has_fractions(targets: np.ndarray) -> bool:
    return any(((targets[rows] > 0) & (targets[rows] < 1)).any() for rows in validation.blocks(targets))


def evaluate(model: Model, source: Source, loss: Loss, wanted: Metrics, size: int | None = None) -> dict[str, float]:
    """The model's figures on the rows that count."""
    tally = Tally(loss, wanted)
    for data in source.pieces():
        executor = model.executor(data, loss, with_outputs=bool(wanted))
        step = max(MOST_OUTPUTS // math.prod(data.output_shape), 8) if executor.plan.rowwise else len(data)
        for part in [data] if len(data) <= step else map(data.only, np.split(data.rows, range(step, len(data), step))):
            with np.errstate(all="ignore"):  # a loss that overflows is reported as such
                tally.add(part, slice(None) if part.chosen is None else part.chosen, executor.infer(part, size))
    return tally.figures()


class Tally:
    """Gathers a plan's results piece by piece. Weights apply to the loss, not to the metrics."""

    def __init__(self, loss: Loss, wanted: Metrics) -> None:
        self.loss, self.wanted = loss, wanted
        self.losses: list[tuple[np.ndarray, np.ndarray | None]] = []  # with their weights
        self.is_finite, self.right, self.positions = True, 0, 0
        # A cross-entropy's accuracy is counted as it goes, since a language model's outputs would fill the memory.
        counted = metrics.accuracy if isinstance(loss, LogLoss) else None
        self.kept: dict[str, list[tuple[np.ndarray, ...]]] = {n: [] for n, f in wanted.items() if f is not counted}

    def add(self, data: Data, rows: Rows, results: list[np.ndarray]) -> None:
        """Take in the results for these rows."""
        self.losses.append((results[0], data.weights_of(rows)))
        if not self.wanted:
            return
        # A cross-entropy is finite only if the outputs are, and is far less to read.
        is_vouched_for = not self.kept and is_ours(type(self.loss)) and validation.all_finite(results[0])
        self.is_finite &= is_vouched_for or validation.all_finite(results[1])
        targets = np.array(data.targets[rows])
        for name, metric in self.wanted.items() if self.is_finite else ():
            true, predicted = self._arguments(metric, targets, results[1])
            if name in self.kept:
                self.kept[name].append((true, predicted))
            elif len(true):
                self.right, self.positions = self.right + _count_right(true, predicted), self.positions + len(true)

    def _arguments(self, metric: object, targets: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if targets.shape != outputs.shape and targets.size * outputs.shape[-1] == outputs.size:
            targets = targets.reshape(outputs.shape[:-1])  # class numbers
        if not isinstance(self.loss, LogLoss) or metric not in metrics.BY_NAME.values() or metric is metrics.r2:
            return targets, outputs
        targets, outputs = self.loss.by_position(targets, outputs)
        if isinstance(self.loss, BinaryCrossEntropy) and metric in metrics.OF_CHOICES:
            outputs = outputs > (0 if self.loss.from_logits else 0.5)
        return targets, outputs

    def figures(self) -> dict[str, float]:
        """The figures of all the rows so far."""
        weights = None
        if any(given is not None for _, given in self.losses):
            weights = np.concatenate([np.ones(len(each)) if given is None else given for each, given in self.losses])
        # In one sum, so that the figure does not depend on how long the bursts were.
        found = {"loss": mean_loss(np.concatenate([each for each, _ in self.losses]), weights)}
        for name, metric in self.wanted.items():
            if not self.is_finite:
                found[name] = math.nan
            elif name in self.kept:
                found[name] = float(metric(*map(_joined, zip(*self.kept[name], strict=True))))
            else:
                found[name] = self.right / self.positions if self.positions else math.nan
        return found


def _count_right(true: np.ndarray, predicted: np.ndarray) -> int:
    if true.ndim == 1 and predicted.ndim == 2 and predicted.shape[1] > 1:  # class numbers, which need no more checks
        return int(np.count_nonzero(predicted.argmax(axis=1) == true))
    return round(metrics.accuracy(true, predicted) * len(true))


def _joined(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    """Sequences of different lengths are given as a row for each step."""
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = tuple(array.reshape(-1, *array.shape[2:]) for array in arrays)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
