"""Taking steps in bursts of about a quarter of a second, so that Python has little to do for each.

Between bursts `fit` shows progress and lets a Ctrl-C through. A burst that diverges is undone whole, and then
repeated step by step to find the one at fault.
"""

import contextlib
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from minidl.engine.data import Data
from minidl.engine.model import DivergenceError
from minidl.engine.plan import Plan
from minidl.training.trainee import Trainee

BURST_SECONDS = 0.25
#: How many steps fill a burst, for each plan and batch size. A later `fit` need not find that out again.
_lengths: weakref.WeakKeyDictionary[Plan, dict[int, int]] = weakref.WeakKeyDictionary()


class Bursts:
    """Inside a `with` block of this, Ctrl-C waits for the burst to end. A second Ctrl-C does not."""

    def __init__(self, model: Trainee, one_by_one: bool, **wants: bool) -> None:
        self.model, self.one_by_one, self.wants = model, one_by_one, wants
        self.handler: Any = None
        self.is_paused = False
        self.held: list[tuple[Any, ...]] = []

    def train(
        self, data: Data, run: np.ndarray, epoch: int, step: int
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Train on a run of batches that follows this step. Yields each burst's batches and results."""
        model, size = self.model, run.shape[1]
        lengths: dict[int, int] = {}
        if len(run) > 1 and not self.one_by_one:
            lengths = _lengths.setdefault(model.executor(data, model.loss, training=True, **self.wants).plan, {})
        while len(run) and not model.stop_training:
            self.deliver()
            count = 1 if self.one_by_one else min(lengths.get(size, 1), len(run))
            began = time.perf_counter()
            try:
                results = model.take_steps(data, run[:count], f"epoch {epoch}, step {step + 1}", **self.wants)
            except DivergenceError:
                if count == 1:
                    raise
                self.one_by_one = True
                continue
            lengths[size] = max(1, int(count * BURST_SECONDS / (time.perf_counter() - began + 1e-6)))
            yield run[:count], results
            run, step = run[count:], step + count

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            self.handler = signal.signal(signal.SIGINT, self.hold)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self.handler:
            signal.signal(signal.SIGINT, self.handler)
        if error is None:
            self.deliver()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block that changes nothing, and so which Ctrl-C may end at once."""
        self.deliver()
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def hold(self, *event: Any) -> None:
        """Keep a Ctrl-C for later, unless one is waiting already."""
        is_second, self.held = bool(self.held), [event]
        if is_second or self.is_paused:
            self.deliver()

    def deliver(self) -> None:
        """Let a Ctrl-C through, if one is waiting."""
        if self.held:
            self.handler(*self.held.pop())
