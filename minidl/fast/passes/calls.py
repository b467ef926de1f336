"""What a tape records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from minidl.fast.passes.memory import Buffer, Place


@dataclass(slots=True)
class Call:
    """One call of a kernel, or one element-wise operation on `x` and `y`. It writes to its place `out` alone."""

    #: A function, or an operation's name.
    kernel: Any
    cycles: int
    #: Calls in different lanes work on different rows of a batch, and can run at the same time.
    lane: int | None
    places: dict[str, Place]
    numbers: dict[str, int]
    #: How often it runs, within loops.
    times: int = field(default=1, kw_only=True)

    def inputs(self) -> list[Place]:
        """The places other than `out`, which comes first."""
        return [*self.places.values()][1:]

    def written(self) -> Iterable[Buffer]:
        """The buffers that it changes."""
        buffer = self.places["out"].buffer
        return buffer, *buffer.aliases

    def used(self) -> Iterable[Buffer]:
        """The buffers that it reads or writes."""
        return [place.buffer for place in self.places.values()]


@dataclass(slots=True)
class Inclusion(Call):
    """A run of another tape, which is its `kernel`. Its places are what the slots of that tape point to."""

    changed: list[Buffer]

    def written(self) -> Iterable[Buffer]:
        return [each for buffer in self.changed for each in (buffer, *buffer.aliases)]

    def inputs(self) -> list[Place]:
        return [*self.places.values()]


@dataclass(slots=True)
class Repetition(Inclusion):
    """A loop. Its `body` reaches each of its first places through a stand-in, which moves by a stride at each turn."""

    body: list[Call]
    turns: int
    strides: dict[Buffer, int]


def writers(calls: list[Call]) -> dict[Buffer, list[int]]:
    """For each buffer, the positions of the calls that change it."""
    found = defaultdict(list)
    for index, call in enumerate(calls):
        for buffer in call.written():
            found[buffer].append(index)
    return found
