"""The epoch loop."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from minidl.engine import adapting, intake
from minidl.engine.data import mean_loss
from minidl.engine.streams import Source, Stream
from minidl.losses import Loss
from minidl.losses.probabilities import LogLoss
from minidl.optimizers import Optimizer
from minidl.support import notify, overrides, whole
from minidl.training import scoring
from minidl.training.batches import Batches, StreamedBatches
from minidl.training.bursts import Bursts
from minidl.training.callbacks import Callback
from minidl.training.history import History
from minidl.training.progress import Progress
from minidl.training.trainee import Trainee


@dataclass
class Fit:
    """One call of `fit`. Making it checks the arguments and changes nothing; `run` trains."""

    model: Trainee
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
                if model.stop_training or self._has_run_down(epoch):
                    break
                figures = self.train_epoch(epoch) | self.validate()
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
        for data, run in self.batches.epoch(model.rng):
            model.remember(data)
            for batches, results in self.bursts.train(data, run, epoch, step):
                step += len(batches)
                tally.add(data, batches.ravel(), results)
                self.progress.steps_done(len(batches))
                for callback in self._with_gradients(self.step_watchers):
                    callback.on_step_end(model, step, mean_loss(results[0], data.weights_of(batches[0])))
            if model.stop_training:
                break
        return tally.figures()

    def validate(self) -> dict[str, float]:
        """The figures on the rows that are held out."""
        if self.held_out is None:
            return {}
        with self.bursts.paused():
            return {f"val_{name}": value for name, value in self._score(self.model, held_out=True).items()}

    def __post_init__(self) -> None:
        model, data, loss, optimizer = self.model, self.data.first, self.loss, self.optimizer
        self.metrics, first = scoring.metrics_for(loss, self.asked, data), model.history.epochs + 1
        self.epochs = range(first, first + whole("epochs", self.epoch_count))
        self.step_watchers = [callback for callback in self.callbacks if overrides(callback, "on_step_end")]
        is_watched = any(overrides(callback, "on_step_end", "on_epoch_end") for callback in self.callbacks)
        self.wants = {"with_outputs": bool(self.metrics), "keeps_gradients": is_watched}
        plan = model.executor(data, loss, training=True, **self.wants).plan
        for source in (self.data, self.held_out):
            if isinstance(source, Stream) and len(self.epochs) > 1:
                source.needs_restart("a second epoch")
        self.batches = self._batches(lone_row_joins=plan.mixes_rows)
        if plan.reads_values or (plan.mixes_rows and self.batches.size < 2):  # only a trial can refuse these
            model.gradients_on(data.only(data.rows[: min(self.batches.size, 32)]), loss, training=True)
        self.position = optimizer.position_for(model.state(), self.batches.steps)
        if spent := optimizer.why_spent(self.position, self.batches.steps):
            raise ValueError(spent)
        sides = [""] if self.held_out is None else ["", "val_"]
        for callback in self.callbacks:
            callback.check(model, [side + name for side in sides for name in ("loss", *self.metrics)])
        adapting.adapt(model, self.data)

    def _batches(self, lone_row_joins: bool) -> Batches | StreamedBatches:
        if isinstance(self.data, Stream):
            return StreamedBatches(self.data, bool(getattr(self.optimizer.lr, "epochs", None)), lone_row_joins)
        return Batches(self.data, self.batch_size, self.shuffle, lone_row_joins)

    def _with_gradients(self, callbacks: list[Callback]) -> Iterator[Callback]:
        is_wanted = callbacks and self.wants["keeps_gradients"]
        with self.model.showing_gradients() if is_wanted else contextlib.nullcontext():
            yield from callbacks

    @contextlib.contextmanager
    def _under_way(self) -> Iterator[None]:
        """Nothing was refused, so the model may now change. However the block ends, the callbacks hear of it."""
        model = self.model
        model.loss, model.optimizer, model.metrics, model.stop_training = self.loss, self.optimizer, self.asked, False
        self.optimizer.position, self.optimizer.steps_per_epoch = self.position, self.batches.steps
        model.remember(self.data.first)
        self.progress = Progress(self.epochs.start, len(self.epochs), self.batches.steps, self.verbose)
        self.bursts = Bursts(model, one_by_one=bool(self.step_watchers), **self.wants)
        with self.bursts, contextlib.closing(self.progress), contextlib.ExitStack() as endings:
            for callback in self.callbacks:
                callback._begin(model, self._score)
            for callback in reversed(self.callbacks):
                endings.callback(callback.on_fit_end, model)
            yield

    def _has_run_down(self, epoch: int) -> bool:
        optimizer = self.model.optimizer or self.optimizer
        if spent := optimizer.why_spent(optimizer.position, optimizer.steps_per_epoch):
            notify(f"fit ended after epoch {epoch - 1}: {spent}")
        return bool(spent)

    def _score(self, model: Trainee, held_out: bool) -> dict[str, float]:
        data, loss = self.held_out if held_out else self.data, self.model.loss or self.loss
        if data is not None and model is not self.model:
            if isinstance(loss, LogLoss) and isinstance(model.loss, LogLoss):
                loss = loss.but(from_logits=model.loss.from_logits)
            data = data.checked_by(intake.checker(model, loss))
        return {} if data is None else scoring.evaluate(model, data, loss, self.metrics)
