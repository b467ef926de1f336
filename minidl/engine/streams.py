"""Data that comes as batches, such as a generator's or a PyTorch `DataLoader`'s. Only one or two are held at a time."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.engine.data import Data
from minidl.losses.weighting import NothingToMeasureError
from minidl.support import Shape, trees
from minidl.support.sparse import is_sparse
from minidl.support.trees import is_several


class OnePassError(ValueError):
    """A stream is needed twice, but cannot be restarted."""


def is_stream(x: Any, input_shape: Shape | None, has_targets: bool) -> bool:
    """Whether `x` holds batches, as opposed to being an array or a list of rows."""
    if hasattr(x, "__array__") or is_sparse(x) or isinstance(x, str | bytes | Mapping) or not isinstance(x, Iterable):
        return False
    if not isinstance(x, Sequence) or not x:
        return not isinstance(x, Sequence)
    if is_several(x) and not (has_targets and all(isinstance(batch, tuple) for batch in x)):
        return False
    if (
        is_several(x[0])
        and not has_targets
        and (trees.is_tree(input_shape) or is_several(x[0][0] if isinstance(x[0], tuple) else x[0]))
    ):
        return True
    parts = x[0] if isinstance(x[0], tuple | list) else [x[0]]
    if has_targets:
        return parts is x[0] and len(parts) in (2, 3) and (_rank(parts[0]) > 0 or is_several(parts[0]))
    if len(parts) in (2, 3) and _rank(parts[0]) > _rank(parts[1]) > 0:
        return True  # a row cannot be made of arrays of two ranks
    return input_shape is not None and len(parts) > 0 and _rank(parts[0]) == len(input_shape) + 1


def _rank(values: Any) -> int:
    return len(getattr(values, "shape", ()))


@dataclass
class Stream:
    """Batches, each made into `Data` as it comes by `check(x, y, sample_weight)`, of which it may need only `x`."""

    batches: Iterable[Any]
    check: Callable[..., Data]
    name: str
    #: Whether a batch is taken apart into those three, and whether it must then have a `y`.
    is_split: bool = True
    needs_y: bool = True
    #: How many batches make a pass, if not all that there are.
    steps: int | None = None
    #: Whether such a pass goes on from the last even where it could start afresh.
    goes_on: bool = False
    #: Is told the number of each batch of a pass that has no known end.
    on_batch: Callable[[str, int], None] | None = None

    def __post_init__(self) -> None:
        started = iter(self.batches)
        self.restarts = started is not self.batches
        rest = self._checked(started)
        #: The first batch stands for all in the checks that come before training.
        self.first = next(rest).copy()
        self._rest: Iterator[Data] = itertools.chain([self.first], rest)
        self._is_unread = True

    def pieces(self) -> Iterator[Data]:
        """One pass over the batches."""
        is_unread, self._is_unread = self._is_unread, False
        if not (is_unread or (self.steps and (self.goes_on or not self.restarts))):
            self.needs_restart("a second pass")
            self._rest = self._checked(iter(self.batches))
        return self._rest if self.steps is None else itertools.islice(self._going_on(), self.steps)

    def _going_on(self) -> Iterator[Data]:
        while (data := next(self._rest, None)) is not None or (self.goes_on and self.restarts):
            if data is None:
                self._rest = self._checked(iter(self.batches))
            else:
                yield data

    def end_epoch(self) -> None:
        """Let a Keras `PyDataset` reshuffle."""
        if callable(hook := getattr(self.batches, "on_epoch_end", None)):
            hook()

    def checked_by(self, check: Callable[..., Data]) -> Stream:
        """The same batches for another model."""
        self.needs_restart("scoring the model in a checkpoint")
        return Stream(self.batches, check, self.name, needs_y=self.needs_y, steps=self.steps)

    def needs_restart(self, purpose: str, fix: str = "") -> None:
        """Refuse a stream that can be read only once."""
        if not self.restarts:
            raise OnePassError(
                f"{self.name} can be read only once, but must be read again for {purpose}. Pass a list, a "
                f"DataLoader, or an object whose __iter__ starts afresh. {fix}".strip()
            )

    def length(self) -> int | None:
        """How many batches make a pass, if that is known."""
        if self.steps:
            return self.steps
        with contextlib.suppress(TypeError):
            return len(self.batches)  # type: ignore[arg-type]
        return None

    def _checked(self, batches: Iterator[Any]) -> Iterator[Data]:
        is_empty, has_end = True, self.length() is not None
        for number, batch in enumerate(batches, 1):
            if self.on_batch and not has_end:
                self.on_batch(self.name, number)
            try:
                data = self.check(*parts_of(batch, self.needs_y)) if self.is_split else self.check(batch)
            except NothingToMeasureError:
                continue
            except ValueError as error:
                raise ValueError(f"In batch {number} of {self.name}: {error}") from None
            is_empty = False
            yield data
        if is_empty:
            raise ValueError(f"{self.name} gave no batches to measure. A generator is empty once it has been read.")


def parts_of(batch: Any, needs_y: bool) -> Sequence[Any]:
    """`(x, y, sample_weight)`. A `DataLoader` gives a list where it was given a tuple."""
    if not isinstance(batch, tuple | list) or not needs_y < len(batch) < 4:
        if needs_y:
            raise ValueError(f"a batch must be (x, y) or (x, y, sample_weight), but this is a {type(batch).__name__}.")
        return batch, None, None
    is_of_arrays = [isinstance(part, list) and bool(part) and hasattr(part[0], "requires_grad") for part in batch]
    return [*(tuple(part) if is_so else part for part, is_so in zip(batch, is_of_arrays, strict=True)), None, None][:3]


Source = Data | Stream
