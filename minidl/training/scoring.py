"""The loss and the metrics over a whole set of rows."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import metrics
from minidl.engine import running
from minidl.engine.data import Arrays, Data, Rows, mean_loss
from minidl.engine.streams import Source
from minidl.losses import Loss, Objective
from minidl.losses.probabilities import BinaryCrossEntropy, LogLoss
from minidl.losses.several import Several, members_of
from minidl.support import is_ours, trees, validation

if TYPE_CHECKING:
    from minidl.sequential import Sequential

Metrics = dict[str, Callable[..., float]]
#: By what follows the names of each output's arrays.
type Wanted = dict[str, Metrics]
MOST_OUTPUTS = 1 << 24  # that are computed at a time, just to be scored


def metrics_for(loss: Loss, asked: Metrics, data: Data) -> Wanted:
    """For each output, the metrics that were asked for; after accuracy, for a cross-entropy that has a right answer."""
    if isinstance(loss, Objective) and asked:
        raise ValueError("An Objective has no outputs to score: pass metrics=[], and score model.predict(x) yourself.")
    wanted, labels = {}, _labels(loss)
    if unknown := {name.rpartition(":")[0] for name in asked} - {"", *labels.values()}:
        raise ValueError(f"There are metrics for {min(unknown)!r}, but losses only for {[*labels.values()]}.")
    for key in data.outputs:
        member = members_of(loss)[key][0]
        wanted[key] = {
            name.rpartition(":")[2]: f for name, f in asked.items() if name.rpartition(":")[0] in ("", labels[key])
        }
        is_graded = isinstance(member, BinaryCrossEntropy) and _has_fractions(data.arrays["targets" + key])
        if isinstance(member, LogLoss) and not is_graded:
            wanted[key] = {"accuracy": metrics.accuracy} | wanted[key]
    return wanted


def _labels(loss: Loss) -> dict[str, str]:
    return loss.labels() if isinstance(loss, Several) else {"": ""}


def names_of(loss: Loss, wanted: Wanted) -> list[str]:
    """Those of the figures that will be measured."""
    labels = _labels(loss)
    own = [f"{labels[key]}_{name}" if key else name for key, each in wanted.items() for name in ("loss", *each)]
    return [*dict.fromkeys(["loss", *own])]


def _has_fractions(targets: np.ndarray) -> bool:
    return any(((targets[rows] > 0) & (targets[rows] < 1)).any() for rows in validation.blocks(targets))


def evaluate(
    model: Sequential,
    source: Source,
    loss: Loss,
    wanted: Wanted,
    batch_size: int | None = None,
    if_rows_meet: int | None = None,
) -> dict[str, float]:
    """The model's figures on the rows that count. `if_rows_meet` is the batch size for a plan that is not rowwise."""
    tally = Tally(loss, wanted)
    for data in source.pieces():
        is_rowwise = running.executor_for(model, data, loss, with_outputs=any(wanted.values())).plan.rowwise
        size = batch_size if is_rowwise or batch_size is not None else if_rows_meet
        step = max(MOST_OUTPUTS // trees.size(data.output_shape or ()), 8) if is_rowwise else len(data)
        parts = [data] if len(data) <= step else map(data.only, np.split(data.rows, range(step, len(data), step)))
        for part in parts:
            with np.errstate(all="ignore"):  # a loss that overflows is reported as such
                _, results = running.infer(model, part, loss, size, with_outputs=any(wanted.values()))
                tally.add(part, slice(None) if part.chosen is None else part.chosen, results)
    if not tally.has_rows:
        raise ValueError("validation_data has no more batches. Give it epochs * validation_steps of them, or a list.")
    return tally.figures()


class Tally:
    """Gathers a plan's results piece by piece. Weights apply to the loss, not to the metrics. Padding is in neither."""

    def __init__(self, loss: Loss, wanted: Wanted) -> None:
        self.members, self.labels, self.has_rows = members_of(loss), _labels(loss), False
        self.outputs = {key: _OneOutput(key, self.members[key][0], its_metrics) for key, its_metrics in wanted.items()}
        #: Beside several losses, what layers have added to them, with the rows' weights.
        self.added: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, data: Data, rows: Rows, results: Arrays) -> None:
        """Take in the results for these rows."""
        self.has_rows = True
        for output in self.outputs.values():
            output.add(data, rows, results)
        if (added := results.get("added")) is not None:
            self.added.append((added, np.ones(len(added)) if data.weights is None else data.weights[rows]))

    def figures(self) -> dict[str, float]:
        """The figures of all the rows so far."""
        if "" in self.outputs:
            return self.outputs[""].figures()
        found = {"loss": mean_loss(*map(np.concatenate, zip(*self.added, strict=True))) if self.added else 0.0}
        for key, output in self.outputs.items():
            figures = output.figures()
            found["loss"] += self.members[key][1] * figures["loss"]
            found |= {f"{self.labels[key]}_{name}": value for name, value in figures.items()}
        return found


class _OneOutput:
    def __init__(self, key: str, loss: Loss, wanted: Metrics) -> None:
        self.key, self.loss, self.wanted = key, loss, wanted
        #: Some rows' losses, their weights, and how many positions a weight of 1 stands for.
        self.losses: list[tuple[np.ndarray, np.ndarray | None, int]] = []
        self.is_finite, self.right, self.positions = True, 0, 0
        # A cross-entropy's accuracy is counted as it goes, since a language model's outputs would fill the memory.
        counted = metrics.accuracy if isinstance(loss, LogLoss) else None
        self.kept: dict[str, list[tuple[np.ndarray, ...]]] = {n: [] for n, f in wanted.items() if f is not counted}

    def add(self, data: Data, rows: Rows, results: Arrays) -> None:
        key = self.key
        losses = results["losses" + key]
        self.losses.append((losses, data.weights_of(rows, results, key), data.outputs[key].unit))
        if not self.wanted:
            return
        # A cross-entropy is finite only if the outputs are, and is far less to read.
        is_vouched_for = not self.kept and is_ours(type(self.loss)) and validation.all_finite(losses)
        self.is_finite &= is_vouched_for or validation.all_finite(results["outputs" + key])
        if self.is_finite:
            all_targets = np.array(data.arrays["targets" + key][rows])
            for targets, outputs in _unpadded(all_targets, results["outputs" + key], results.get("real_steps" + key)):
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


def _unpadded(targets: np.ndarray, outputs: np.ndarray, real_steps: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Targets and outputs with no padded steps, for the rows of each length."""
    if real_steps is None or targets.shape[:2] != outputs.shape[:2]:
        yield targets, outputs
        return
    is_real = real_steps[:, :, 0] > 0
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
