"""Keeping a Ctrl-C until the model is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class Interrupts:
    """Inside a `with` block of this, Ctrl-C waits for `deliver`. A second Ctrl-C does not."""

    def __init__(self) -> None:
        self.handler: Any = None
        self.is_paused = False
        self.held: list[tuple[Any, ...]] = []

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
