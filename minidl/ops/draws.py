"""Random numbers that do not depend on how a batch is split."""

import itertools
import threading
from collections.abc import Callable
from typing import Any

from minidl.settings import Shape


class Draws:
    """One batch's random numbers. Each is made once by `draw(shape)` for all its rows, whichever chunk asks first."""

    def __init__(self, draw: Callable[[Shape], Any], rows: int) -> None:
        self.draw, self.rows, self.lock = draw, rows, threading.Lock()
        self.made: list[Any] = []

    def for_chunk(self, chunk: slice) -> Callable[[Shape], Any]:
        """The `uniform` function of this chunk's context."""
        numbers = itertools.count()

        def uniform(shape: Shape) -> Any:
            number = next(numbers)
            with self.lock:
                if number == len(self.made):
                    self.made.append(self.draw((self.rows, *shape[1:])))
            return self.made[number][chunk]

        return uniform
