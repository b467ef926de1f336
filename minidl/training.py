"""The epoch loop.

Steps are taken in *bursts* of about a quarter of a second. Between bursts the loop shows progress, lets a
Ctrl-C through, and checks that all is still finite; a burst that fails is undone whole.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import scoring
from minidl.callbacks import Callback
from minidl.history import History
from minidl.intake import Data
from minidl.notices import notify
from minidl.progress import Progress

if TYPE_CHECKING:
    from minidl.sequential import Sequential

BURST_SECONDS = 0.25


class DivergenceError(ValueError, ArithmeticError):
    """The loss or the weights stopped being finite. The model keeps the weights from before that step.

    Examples:
        >>> from minidl import SGD, Dense, DivergenceError, MeanSquaredError, Sequential
        >>> model = Sequential([Dense(1)], loss=MeanSquaredError(), optimizer=SGD(9))
        >>> try:
        ...     model.fit([[9]], [1], epochs=99, verbose=False)
        ... except DivergenceError:
        ...     print("lower the learning rate")
        lower the learning rate
    """

    @classmethod
    def at(cls, where: str) -> DivergenceError:
        return cls(
            f"Training diverged at {where}: the loss or the weights were no longer finite. "
            "The model keeps its weights from before that step. "
            "Lower the learning rate, scale the inputs, or set clip_norm."
        )


def take_steps(model: Sequential, data: Data, batches: np.ndarray, with_outputs: bool) -> list[np.ndarray] | None:
    """Train on each row of `batches`: all of them, or none if that diverges (None) or raises."""
    loss, optimizer, rng = model.loss, model.optimizer, model.rng
    assert loss is not None and optimizer is not None
    runner = model.runners.training(model, data, loss, with_outputs)
    if not optimizer.has_packed(runner.plan.scales):
        optimizer.pack(runner.plan.scales)
        runner = model.runners.training(model, data, loss, with_outputs)  # packing moved the weights
    packs = optimizer.packs
    for pack in packs:
        pack.flat[1] = 0  # gradients that an open loop left behind
    arrays = [array for pack in packs for array in (pack.flat[0], pack.flat[2:]) if array.size]
    arrays += [parameter.value for parameter in runner.plan.state if not parameter.trainable]
    copies, rng_state = [array.copy() for array in arrays], rng.bit_generator.state
    counters = [(each, dict(vars(each))) for each in (optimizer, *(m for pack in packs for m in pack.memories))]
    sound = False
    try:
        with np.errstate(all="ignore"):
            results = runner.train(data, batches, optimizer, rng)
        sound = all(np.isfinite(array).all() for array in (results[0], *arrays))
        return results if sound else None
    finally:
        for parameter in runner.plan.bystanders + ([] if sound else runner.plan.learners):
            parameter.grad[...] = 0
        if not sound:
            for array, before in zip(arrays, copies, strict=True):
                array[...] = before
            for each, attributes in counters:
                vars(each).update(attributes)
            rng.bit_generator.state = rng_state


def batch_runs(count: int, size: int, lone_row_joins: bool) -> list[tuple[int, int]]:
    """An epoch as runs of (steps, batch size): the full batches, then what is left."""
    steps, left = divmod(count, size)
    if left == 1 and steps and lone_row_joins:
        steps, left = steps - 1, left + size
    return [run for run in ((steps, size), (1, left)) if all(run)]


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Hold back Ctrl-C until the function that this yields is called. A second Ctrl-C is not held."""
    handler = signal.getsignal(signal.SIGINT)
    held: list[tuple[Any, ...]] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return

    def deliver() -> None:
        if held:
            handler(*held.pop())

    def hold(*event: Any) -> None:
        if held:
            deliver()
        else:
            held.append(event)

    signal.signal(signal.SIGINT, hold)
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
    deliver()


@dataclass
class Fit:
    """One call of `fit`, whose arguments have been checked."""

    model: Sequential
    data: Data
    rows: np.ndarray
    runs: list[tuple[int, int]]
    shuffle: bool
    #: A model's figures on this fit's rows: those held out if `True`, else those trained on.
    score: Callable[[Sequential, bool], dict[str, float]]
    metrics: scoring.Metrics
    callbacks: Sequence[Callback]
    progress: Progress
    #: How many steps make a burst, for each batch size.
    burst: dict[int, int] = field(default_factory=dict)

    def train(self, epochs: int) -> History:
        """Run the epochs, and return their history."""
        model, history = self.model, History()
        model.stop_training = False
        with deferred_interrupt() as allow_interrupt, contextlib.ExitStack() as endings:
            endings.callback(self.progress.close)
            for callback in self.callbacks:
                callback._begin(model, self.score)
            for callback in reversed(self.callbacks):
                endings.callback(callback.on_fit_end, model)
            first = model.history.epochs + 1
            for epoch in range(first, first + epochs):
                for callback in self.callbacks:
                    callback.on_epoch_begin(model, epoch)
                assert model.optimizer is not None
                if spent := model.optimizer.why_spent(model.optimizer.position, model.optimizer.steps_per_epoch):
                    notify(f"fit ended after epoch {epoch - 1}: {spent}")
                if model.stop_training or spent:
                    break
                figures = self.train_epoch(epoch, allow_interrupt)
                figures |= {f"val_{name}": value for name, value in self.score(model, True).items()}
                history.add(figures)
                model.history.add(figures)
                for callback in self.callbacks:
                    callback.on_epoch_end(model, epoch, figures)
                self.progress.epoch_done(epoch, figures, model.stop_training)
                if model.stop_training:
                    break
        return history

    def train_epoch(self, epoch: int, allow_interrupt: Callable[[], None]) -> dict[str, float]:
        """One pass over the rows. Each row's figures are from just before the update that it was part of."""
        order = self.model.rng.permutation(self.rows) if self.shuffle else self.rows
        pieces = list(self.bursts(epoch, order, allow_interrupt))
        results = [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]
        assert self.model.loss is not None
        return scoring.figures(self.data, order[: len(results[0])], results, self.model.loss, self.metrics)

    def bursts(self, epoch: int, order: np.ndarray, allow_interrupt: Callable[[], None]) -> Iterator[list[np.ndarray]]:
        """Train on the rows in this order, and yield each burst's results."""
        model, step, start = self.model, 0, 0
        watchers = [each for each in self.callbacks if type(each).on_step_end is not Callback.on_step_end]
        one_by_one = bool(watchers)
        for steps_left, size in self.runs:
            while steps_left and not model.stop_training:
                allow_interrupt()
                assert model.optimizer is not None
                count = 1 if one_by_one else model.optimizer.until_flush(min(self.burst.get(size, 1), steps_left))
                rows, began = order[start : start + count * size], time.perf_counter()
                results = take_steps(model, self.data, rows.reshape(count, size), bool(self.metrics))
                if results is None:
                    if count == 1:
                        raise DivergenceError.at(f"epoch {epoch}, step {step + 1}")
                    one_by_one = True  # to find the step
                    continue
                self.burst[size] = max(1, int(count * BURST_SECONDS / (time.perf_counter() - began + 1e-6)))
                step, start, steps_left = step + count, start + count * size, steps_left - count
                self.progress.steps_done(count)
                for callback in watchers:
                    callback.on_step_end(model, step, scoring.mean_loss(self.data, rows, results[0]))
                yield results
