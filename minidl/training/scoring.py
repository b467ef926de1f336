"""The loss and the metrics over a whole set of rows."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from minidl import metrics
from minidl.engine import running
from minidl.engine.data import Arrays, Data, Rows, mean_loss
from minidl.engine.streams import Source
from minidl.losses import Loss
from minidl.losses.probabilities import BinaryCrossEntropy, LogLoss
from minidl.support import is_ours, validation

if TYPE_CHECKING:
    from minidl.sequential import Sequential

Metrics = dict[str, Callable[..., float]]
MOST_OUTPUTS = 1 << 24  # that are computed at a time, just to be scored


def metrics_for(loss: Loss, asked: Metrics, data: Data) -> Metrics:
    """The metrics that were asked for, after accuracy if the loss is a cross-entropy and there is a right answer."""
    is_graded = isinstance(loss, BinaryCrossEntropy) and _has_fractions(data.targets)
    return {"accuracy": metrics.accuracy} | asked if isinstance(loss, LogLoss) and not is_graded else asked


def _has_fractions(targets: np.ndarray) -> bool:
    return any(((targets[rows] > 0) & (targets[rows] < 1)).any() for rows in validation.blocks(targets))


def evaluate(
    model: Sequential,
    source: Source,
    loss: Loss,
    wanted: Metrics,
    batch_size: int | None = None,
    if_rows_meet: int | None = None,
) -> dict[str, float]:
    """The model's figures on the rows that count. `if_rows_meet` is the batch size for a plan that is not rowwise."""
    tally = Tally(loss, wanted)
    for data in source.pieces():
        is_rowwise = running.executor_for(model, data, loss, with_outputs=bool(wanted)).plan.rowwise
        size = batch_size if is_rowwise or batch_size is not None else if_rows_meet
        step = max(MOST_OUTPUTS // math.prod(data.output_shape), 8) if is_rowwise else len(data)
        parts = [data] if len(data) <= step else map(data.only, np.split(data.rows, range(step, len(data), step)))
        for part in parts:
            with np.errstate(all="ignore"):  # a loss that overflows is reported as such
                results = running.infer(model, part, loss, size, with_outputs=bool(wanted))
                tally.add(part, slice(None) if part.chosen is None else part.chosen, results)
    if not tally.losses:
        raise ValueError("validation_data has no more batches. Give it epochs * validation_steps of them, or a list.")
    return tally.figures()


class Tally:
    """Gathers a plan's results piece by piece. Weights apply to the loss, not to the metrics. Padding is in neither."""

    def __init__(self, loss: Loss, wanted: Metrics) -> None:
        self.loss, self.wanted = loss, wanted
        #: Some rows' losses, their weights, and how many positions a weight of 1 stands for.
        self.losses: list[tuple[np.ndarray, np.ndarray | None, int]] = []
        self.is_finite, self.right, self.positions = True, 0, 0
        # A cross-entropy's accuracy is counted as it goes, since a language model's outputs would fill the memory.
        counted = metrics.accuracy if isinstance(loss, LogLoss) else None
        self.kept: dict[str, list[tuple[np.ndarray, ...]]] = {n: [] for n, f in wanted.items() if f is not counted}

    def add(self, data: Data, rows: Rows, results: Arrays) -> None:
        """Take in the results for these rows."""
        self.losses.append((results["losses"], data.weights_of(rows, results), data.positions))
        if not self.wanted:
            return
        # A cross-entropy is finite only if the outputs are, and is far less to read.
        is_vouched_for = not self.kept and is_ours(type(self.loss)) and validation.all_finite(results["losses"])
        self.is_finite &= is_vouched_for or validation.all_finite(results["outputs"])
        if self.is_finite:
            for targets, outputs in _unpadded(np.array(data.targets[rows]), results):
                self._add_to_metrics(targets, outputs)

    def _add_to_metrics(self, targets: np.ndarray, outputs: np.ndarray) -> None:
        for name, metric in self.wanted.items():
            true, predicted = self._arguments(metric, targets, outputs)
            if name in self.kept:
                self.kept[name].append((true, predicted))
            elif len(true):
                self.right += int(np.count_nonzero(metrics._are_right(true, predicted)))
                self.positions += len(true)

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
        weights, units = None, {unit for _, _, unit in self.losses}
        if len(units) > 1 or any(given is not None for _, given, _ in self.losses):
            each_piece = [
                np.full(len(each), unit) * (1 if given is None else given) for each, given, unit in self.losses
            ]
            weights = np.concatenate(each_piece) / max(units)
        # In one sum, so that the figure does not depend on how long the bursts were.
        found = {"loss": mean_loss(np.concatenate([each for each, _, _ in self.losses]), weights)}
        for name, metric in self.wanted.items():
            if self.is_finite and self.kept.get(name):
                found[name] = float(metric(*map(_joined, zip(*self.kept[name], strict=True))))
            elif self.is_finite and name not in self.kept and self.positions:
                found[name] = self.right / self.positions
            else:
                found[name] = math.nan
        return found


def _unpadded(targets: np.ndarray, results: Arrays) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Targets and outputs with no padded steps, for the rows of each length."""
    outputs = results["outputs"]
    if "real_steps" not in results or targets.shape[:2] != outputs.shape[:2]:
        yield targets, outputs
        return
    is_real = results["real_steps"][:, :, 0] > 0
    lengths = is_real.sum(axis=1)
    for length in np.unique(lengths[lengths > 0]):
        steps = is_real & (lengths == length)[:, None]
        yield (
            targets[steps].reshape(-1, length, *targets.shape[2:]),
            outputs[steps].reshape(-1, length, outputs.shape[2]),
        )


def _joined(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    """Sequences of different lengths are given as a row for each step."""
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = tuple(array.reshape(-1, *array.shape[2:]) for array in arrays)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
