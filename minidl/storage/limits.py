"""The limits on a model file, which keep a small file from asking for much time or memory."""

import math
from collections.abc import Callable

from minidl.layers import Layer
from minidl.storage.objects import Tensors
from minidl.support import Shape

MAX_LAYERS = 5_000
MAX_NESTING = 20
MAX_AXES = 32
MAX_VALUES = 1 << 26  # in a row of the input or of any layer's output


def check_layers(model: Layer) -> None:
    level, count = [model], 0
    for _ in range(MAX_NESTING + 1):
        level = [part for layer in level for _, part in layer.parts() if isinstance(part, Layer)]
        if (count := count + len(level)) > MAX_LAYERS:
            raise ValueError(f"The model is too large for a file, with over {MAX_LAYERS:,} layers.")
    if level:
        raise ValueError(f"The model is nested too deeply for a file, with over {MAX_NESTING} levels.")


def check_row(shape: Shape) -> None:
    if len(shape) > MAX_AXES or math.prod(shape) > MAX_VALUES:
        raise ValueError(f"A row is too large for a file, with over {MAX_VALUES:,} values or {MAX_AXES} axes.")


def tied_values(tied: dict[str, str], tensors: Tensors) -> int:
    """How many values the layers make while they are built, only to share another layer's instead."""
    count = sum(tensors[first].size for first in tied.values())
    if count > MAX_VALUES + sum(tensors[first].size for first in set(tied.values())):
        raise ValueError(f"The ties are too large for a file, with {count:,} values: share whole layers.")
    return count


def guard(left: int) -> Callable[[str, int], None]:
    """Refuses, before any memory is taken, parameters that the file cannot fill, and huge outputs."""

    def check(kind: str, size: int) -> None:
        nonlocal left
        if kind == "output":
            check_row((size,))
        elif (left := left - size) < 0:
            raise ValueError("it declares layers that are too large for the weights that it holds")

    return check
