"""Building a model for its first data, in such a way that a refusal leaves it as it was."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minidl.sequential import Sequential

_LOCK = threading.RLock()  # two threads may be the first to call predict
_NOTHING_TO_UNDO = contextlib.nullcontext()


def undone_on_error(model: Sequential) -> contextlib.AbstractContextManager[None]:
    """A block that may build the model. If it raises, the model is unbuilt again and fits any shape."""
    return _undoing(model) if model.input_shape is None else _NOTHING_TO_UNDO


@contextlib.contextmanager
def _undoing(model: Sequential) -> Iterator[None]:
    with _LOCK:
        changing = [*model.walk(), *model.state()] if model.input_shape is None else []
        before = [(vars(each), _copied(vars(each))) for each in changing]
        rng_state = model.rng.bit_generator.state
        try:
            yield
        except BaseException:
            for attributes, earlier in before:
                attributes.clear()
                attributes.update(earlier)
            model.rng.bit_generator.state = rng_state
            model.runners = copy.copy(model.runners)  # a copy starts empty
            raise


def _copied(attributes: dict[str, object]) -> dict[str, object]:
    """With lists and dicts of their own, since a `build` may add its parameters to one."""
    return {name: copy.copy(v) if type(v) in (list, dict) else v for name, v in attributes.items()}
