"""Code that runs at set points of `fit`."""

import math
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from minidl import metrics
from minidl.engine.state import TrainingState
from minidl.engine.streams import OnePassError
from minidl.support import instance, notify, real, whole
from minidl.support.files import NotHereError, check_writable

if TYPE_CHECKING:
    from minidl.sequential import Sequential

#: Gives any model's figures on a fit's rows: those that are held out if True, else those trained on.
type Score = Callable[[Sequential, bool], dict[str, float]]


class Callback:
    """Override the hooks that you need. Any of them may set `model.stop_training = True`.

    Epochs count from 1 and carry on from earlier calls of `fit`. In `on_step_end` and `on_epoch_end`, each
    parameter's `.grad` is the gradient that the last step used, before any clipping or decay.

    Examples:
        >>> from minidl import Callback
        >>> class StopWhenGood(Callback):
        ...     def on_epoch_end(self, model, epoch, figures):
        ...         if figures["loss"] < 0.01:
        ...             model.stop_training = True
    """

    def check(self, model: Sequential, names: list[str]) -> None:
        """Before anything changes, with the names of the figures to come. Raise to refuse the `fit`."""

    def _begin(self, model: Sequential, score: Score) -> None:
        """`on_fit_begin`, with a way to score any model on this fit's training or validation rows."""
        self.on_fit_begin(model)

    def on_fit_begin(self, model: Sequential) -> None:
        """Before the first epoch."""

    def on_epoch_begin(self, model: Sequential, epoch: int) -> None:
        """Before each epoch."""

    def on_step_end(self, model: Sequential, step: int, loss: float) -> None:
        """After each update, with the step within the epoch, from 1. Using it slows tiny networks."""

    def on_epoch_end(self, model: Sequential, epoch: int, figures: dict[str, float]) -> None:
        """After each epoch, whose figures are already in `model.history`."""

    def on_fit_end(self, model: Sequential) -> None:
        """However training ends, even by an error or Ctrl-C."""


def listed(given: Iterable[Callback] | Callback | None) -> list[Callback]:
    """What a user passed as `callbacks`, as a list."""
    callbacks = given if isinstance(given, Iterable) else [given] if given else []
    return [instance("A callback", callback, Callback) for callback in callbacks]


class Monitor(Callback):
    """A callback that watches one figure for its best value."""

    def __init__(self, monitor: str, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f'mode must be "min" or "max", but it is {mode!r}.')
        self.monitor, self.mode = monitor, mode
        self.lowest = math.inf

    def check(self, model: Sequential, names: list[str]) -> None:
        if self.monitor not in names:
            raise ValueError(
                f"{type(self).__name__} watches {self.monitor!r}, but this fit will measure only {names}. "
                "Give validation_split=, validation_data= or metrics=, or choose another monitor=."
            )
        output, _, name = self.monitor.removeprefix("val_").rpartition("_")
        is_known = name in ("loss", *metrics.BY_NAME) and (not output or f"{output}_loss" in names)
        if self.mode is None and not is_known:
            raise ValueError(f'Say whether {self.monitor!r} should rise or fall: mode="max" or mode="min".')

    def badness(self, value: float) -> float:
        """The figure, negated if higher is better."""
        mode = self.mode or ("min" if self.monitor.rpartition("_")[2] == "loss" else "max")
        return value if mode == "min" else -value

    def improved(self, figures: dict[str, float], by: float = 0) -> bool:
        """Whether these figures are the best yet. If so they become the ones to beat."""
        badness = self.badness(figures[self.monitor])
        if is_better := badness < self.lowest - by:
            self.lowest = badness
        return is_better


class EarlyStopping(Monitor):
    """Stop after `patience` epochs without a new best, and go back to the best epoch however `fit` ends.

    The weights, the running statistics, the optimizer and the random state all go back.

    Args:
        patience: How many epochs in a row may fail to improve.
        monitor: The figure to watch.
        min_delta: The least change that counts as an improvement.
        mode: `"min"` or `"max"`. Needed only for a metric of your own.

    Attributes:
        best_epoch: The epoch that the model went back to.

    Examples:
        >>> from minidl import EarlyStopping
        >>> callbacks = [EarlyStopping(patience=3, monitor="val_accuracy")]
    """

    def __init__(
        self, patience: int = 5, monitor: str = "val_loss", *, min_delta: float = 0.0, mode: str | None = None
    ) -> None:
        super().__init__(monitor, mode)
        self.patience, self.min_delta = whole("patience", patience, least=0), real("min_delta", min_delta)
        self.best_epoch: int | None = None
        self._best: TrainingState | None = None
        self._waited = 0

    def on_fit_begin(self, model: Sequential) -> None:
        self.lowest, self.best_epoch, self._best, self._waited = math.inf, None, None, 0

    def on_epoch_end(self, model: Sequential, epoch: int, figures: dict[str, float]) -> None:
        if self.improved(figures, self.min_delta):
            self.best_epoch, self._waited = epoch, 0
            self._best = TrainingState.snapshot(model, owners=[model.optimizer])
        else:
            self._waited += 1
            model.stop_training |= self._waited >= self.patience

    def on_fit_end(self, model: Sequential) -> None:
        if self._best is not None:
            self._best.restore(model)
            self._best = None


class Checkpoint(Monitor):
    """Save the model to `path` after each epoch or, with `best_only`, after each new best of `monitor`.

    With `best_only`, a model that is already in the file is scored on this fit's data and is the one to beat,
    so running a script again never replaces a better model. One that does not fit this data is replaced.

    Examples:
        >>> from minidl import Checkpoint
        >>> callbacks = [Checkpoint("best.safetensors", best_only=True)]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        best_only: bool = False,
        *,
        monitor: str = "val_loss",
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.path, self.best_only = Path(path).expanduser(), best_only
        self._rival: Sequential | None = None
        self._kept: float | None = None

    def check(self, model: Sequential, names: list[str]) -> None:
        from minidl.storage import file  # here, as it would slow `import minidl`

        file.checked_description(model)  # a layer that no file can hold is better found now than after an epoch
        try:
            check_writable(self.path)
        except (OSError, ValueError) as error:
            raise ValueError(f"Checkpoint cannot write a file at {self.path}: {error}") from None
        if self.best_only:
            super().check(model, names)
            try:
                self._rival = file.load(self.path)
            except NotHereError as error:
                raise ValueError(f"Checkpoint will not replace a model that may be better. {error}") from None
            except FileNotFoundError, ValueError:
                self._rival = None

    def _begin(self, model: Sequential, score: Score) -> None:
        rival, self._rival = self._rival, None
        self.lowest, self._kept = math.inf, None
        if rival is not None:
            try:
                with warnings.catch_warnings(action="ignore"):
                    value = score(rival, self.monitor.startswith("val_"))[self.monitor.removeprefix("val_")]
                self._kept = value if self.improved({self.monitor: value}) else None
            except OnePassError:
                raise
            except ValueError:  # one that does not fit this data has no score
                pass
        super()._begin(model, score)

    def on_epoch_end(self, model: Sequential, epoch: int, figures: dict[str, float]) -> None:
        if not self.best_only or self.improved(figures):
            model.save(self.path)
            self._kept = None

    def on_fit_end(self, model: Sequential) -> None:
        if self._kept is not None:
            notify(f"kept {self.path}, whose {self.monitor} of {self._kept:.4g} this fit did not beat")
