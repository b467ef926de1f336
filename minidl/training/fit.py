"""The epoch loop."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minidl.engine import intake, running
from minidl.engine.data import mean_loss
from minidl.engine.plan import Plan
from minidl.engine.streams import Source, Stream
from minidl.losses import Loss
from minidl.losses.probabilities import LogLoss
from minidl.optimizers import Optimizer
from minidl.support import notify, overrides, whole
from minidl.training import adapting, scoring
from minidl.training.batches import Batches, StreamedBatches
from minidl.training.callbacks import Callback
from minidl.training.history import History
from minidl.training.interrupts import Interrupts
from minidl.training.progress import Progress

if TYPE_CHECKING:
    from minidl.sequential import Sequential


@dataclass
class Fit:
    """One call of `fit`. Making it checks the arguments and changes nothing; `run` trains."""

    model: Sequential
    data: Source
    held_out: Source | None
    loss: Loss
    optimizer: Optimizer
    asked: scoring.Metrics
    epoch_count: int
    batch_size: int | None
    shuffle: bool
    callbacks: list[Callback]
    verbose: bool

    def run(self) -> History:
        """Train, and return these epochs' figures."""
        model, history = self.model, History()
        with self._under_way():
            # --8<-- [start:epochs]
            for epoch in self.epochs:
                for callback in self.callbacks:
                    callback.on_epoch_begin(model, epoch)
                if model.stop_training or self._has_run_down(epoch) or not (figures := self.train_epoch(epoch)):
                    break
                figures |= self.validate()
                history.add(figures)
                model.history.add(figures)
                for callback in self._with_gradients(self.callbacks):
                    callback.on_epoch_end(model, epoch, figures)
                self.progress.epoch_done(epoch, figures, model.stop_training)
                if model.stop_training:
                    break
            # --8<-- [end:epochs]
        return history

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """One pass over the rows. Each row's figures are from just before the update that it was part of."""
        model, tally, step = self.model, scoring.Tally(self.model.loss or self.loss, self.metrics), 0
        for data, burst in self.batches.epoch(model.rng):
            intake.remember(model, data)
            waiting = _one_by_one(burst) if self.step_watchers else [burst]
            while waiting and not model.stop_training:
                self.interrupts.deliver()
                batches = waiting.pop()
                try:
                    results = running.take_steps(model, data, batches, f"epoch {epoch}, step {step + 1}", **self.wants)
                except running.DivergenceError:
                    if len(batches) == 1:
                        raise
                    waiting = _one_by_one(batches)  # it was undone whole: now find the step at fault
                    continue
                step += len(batches)
                tally.add(data, batches.ravel(), results)
                self.progress.steps_done(len(batches))
                for callback in self._with_gradients(self.step_watchers):
                    callback.on_step_end(
                        model, step, mean_loss(results["losses"], data.weights_of(batches[0], results))
                    )
            if model.stop_training:
                break
        if not step:
            notify(f"fit ended after epoch {epoch - 1}: x has no more batches")
        if step and isinstance(self.data, Stream):
            self.data.end_epoch()
        return tally.figures() if step else {}

    def validate(self) -> dict[str, float]:
        """The figures on the rows that are held out."""
        if self.held_out is None:
            return {}
        with self.interrupts.paused():
            figures = self._score(self.model, held_out=True)
        if isinstance(self.held_out, Stream):
            self.held_out.end_epoch()
        return {f"val_{name}": value for name, value in figures.items()}

    def __post_init__(self) -> None:
        model, data, loss, optimizer = self.model, self.data.first, self.loss, self.optimizer
        self.metrics, first = scoring.metrics_for(loss, self.asked, data), model.history.epochs + 1
        self.epochs = range(first, first + whole("epochs", self.epoch_count))
        self.step_watchers = [callback for callback in self.callbacks if overrides(callback, "on_step_end")]
        is_watched = any(overrides(callback, "on_step_end", "on_epoch_end") for callback in self.callbacks)
        self.wants = {"with_outputs": any(self.metrics.values()), "keeps_gradients": is_watched}
        plan = running.trainer_for(model, data, loss, **self.wants).plan
        self.streams = [source for source in (self.data, self.held_out) if isinstance(source, Stream)]
        for stream in self.streams:
            if len(self.epochs) > 1 and not stream.steps:
                count = "steps_per_epoch=" if stream is self.data else "validation_steps="
                stream.needs_restart("a second epoch", f"If it has no end, give {count}.")
        self.batches = self._batches(plan)
        if plan.reads_values or (plan.mixes_rows and self.batches.size < 2):  # only a trial can refuse these
            running.gradients_on(model, data.only(data.rows[: min(self.batches.size, 32)]), loss, training=True)
        self.position = optimizer.position_for(plan.state, self.batches.steps)
        if spent := optimizer.why_spent(self.position, self.batches.steps):
            raise ValueError(spent)
        sides = [""] if self.held_out is None else ["", "val_"]
        for callback in self.callbacks:
            callback.check(model, [side + name for side in sides for name in scoring.names_of(loss, self.metrics)])
        adapting.adapt(plan.learning[0] if plan.objective else model, self.data)

    def _batches(self, plan: Plan) -> Batches | StreamedBatches:
        if isinstance(self.data, Stream):
            return StreamedBatches(self.data, bool(getattr(self.optimizer.lr, "epochs", None)), plan)
        return Batches(self.data, self.batch_size, self.shuffle, plan)

    def _with_gradients(self, callbacks: list[Callback]) -> Iterator[Callback]:
        is_wanted = callbacks and self.wants["keeps_gradients"]
        with running.showing_gradients(self.model) if is_wanted else contextlib.nullcontext():
            yield from callbacks

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        """Nothing was refused, so the model may now change. However the block ends, the callbacks hear of it."""
        model = self.model
        model.loss, model.optimizer, model.metrics, model.stop_training = self.loss, self.optimizer, self.asked, False
        self.optimizer._minidl.position, self.optimizer.steps_per_epoch = self.position, self.batches.steps
        intake.remember(model, self.data.first)
        self.progress = Progress(self.epochs.start, len(self.epochs), self.batches.steps, self.verbose)
        for stream in self.streams:
            stream.on_batch = self.progress.batch_read
        self.interrupts = Interrupts()
        with self.interrupts, contextlib.closing(self.progress), contextlib.ExitStack() as endings:
            for callback in self.callbacks:
                callback._begin(model, self._score)
            for callback in reversed(self.callbacks):
                endings.callback(callback.on_fit_end, model)
            yield

    def _has_run_down(self, epoch: int) -> bool:
        optimizer = self.model.optimizer or self.optimizer
        if spent := optimizer.why_spent(optimizer._minidl.position, optimizer.steps_per_epoch):
            notify(f"fit ended after epoch {epoch - 1}: {spent}")
        return bool(spent)

    def _score(self, model: Sequential, held_out: bool) -> dict[str, float]:
        data, loss = self.held_out if held_out else self.data, self.model.loss or self.loss
        if data is None:
            return {}
        if model is not self.model:
            if isinstance(loss, LogLoss) and isinstance(model.loss, LogLoss):
                loss = loss.but(from_logits=model.loss.from_logits)
            data = data.checked_by(intake.checker(model, loss))
        # Where rows may meet, they meet as many others as in training. A stream has batches of its own.
        size = self.batches.size if isinstance(self.data, Stream) else self.batch_size
        return scoring.evaluate(
            model, data, loss, self.metrics, if_rows_meet=None if isinstance(data, Stream) else size
        )


def _one_by_one(batches: np.ndarray) -> list[np.ndarray]:
    """Bursts of one batch, the last first."""
    return [*batches[::-1, None]]
