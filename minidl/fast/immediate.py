"""The primitives of `minidl.ops`, run at once on arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.fast.tape import Tape
from minidl.fast.trace import primitives
from minidl.support.arguments import Shape

KEPT_TAPES = 48


def run_primitive(x: np.ndarray, numpy_form: Callable[..., Any], *others: Any) -> Any:
    """Run the compiled form of a primitive now."""
    name, arguments = numpy_form.__name__, (x, *others)
    arrays = [np.require(each, np.float32, ["C", "A"]) for each in arguments if isinstance(each, np.ndarray)]
    described = [(True, each.shape) if isinstance(each, np.ndarray) else (False, each) for each in arguments]
    tape, shapes = _primitive_tape(name, *described)
    results = [arrays[0] if shape is None else np.empty(shape, np.float32) for shape in shapes]
    tape.run(arrays + [result for result in results if result is not arrays[0]])
    return results if len(results) > 1 else results[0]


@functools.lru_cache(KEPT_TAPES)
def _primitive_tape(name: str, *described: tuple[bool, Any]) -> tuple[Tape, list[Shape | None]]:
    """The tape, and the shape of each result, or None for one that is just the first argument."""
    tape = Tape()
    arguments = [tape.argument(value) if is_array else value for is_array, value in described]
    returned = primitives.record(tape, name, arguments)
    results = returned if isinstance(returned, tuple) else [returned]
    shapes = [None if result is arguments[0] else tape.result(result) for result in results]
    tape.finish()
    return tape, shapes
