"""Letting sequences of many lengths share a few recordings, by adding steps that the layers are told are padding.

That pays only in a call that takes less time than a recording does. Whether it is done follows from the call alone,
and not from what has been recorded already, since it changes how sums are rounded.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.engine.data import Arrays, Data
from minidl.engine.plan import is_users
from minidl.layers import Dropout, Embedding, PositionEmbedding
from minidl.layers.containers import Chain
from minidl.layers.padding import ends_padded
from minidl.layers.windows import Sliding
from minidl.losses import Loss
from minidl.losses.measuring import is_by_position
from minidl.support import Pair, Shape, trees
from minidl.support.trees import Tree

SHORTEST, LONGEST = 9, 1024  # steps. The lengths outside these are left as they are.
MULTIPLICATIONS_A_LAYER = 100_000_000  # that training gets through in the time that a layer takes to record
#: By its rank, the axes along the steps in what is dropped out: a sequence, or attention's weights.
STEP_AXES = {3: (1,), 4: (2, 3)}


class Rounding:
    """Does so for one model, as its layers are now."""

    def __init__(self, model: Chain) -> None:
        layers, first = [*model.walk()], next(model.in_turn(), None)
        embeddings = [layer for layer in layers if isinstance(layer, Embedding)]
        self.padding = embeddings[0].padding if embeddings else None
        self.longest = min([LONGEST, *(layer.length for layer in layers if isinstance(layer, PositionEmbedding))])
        multiplied = {*model.state()} - {layer.weights for layer in embeddings}
        self.most_steps = len(layers) * MULTIPLICATIONS_A_LAYER / (1 + sum(each.stored.size for each in multiplied))
        self.is_exact = all(each is first for each in embeddings) and not any(map(is_users, layers))
        try:
            self.gives_sequences = ends_padded(model, padded=True)
        except ValueError:
            self.is_exact = False
        # `draws` knows the steps of an array by their number, which a window may change.
        drops = any(isinstance(layer, Dropout) or getattr(layer, "dropout", 0) for layer in layers)
        self.can_draw = not (drops and any(isinstance(layer, Sliding) for layer in layers))

    def of(self, data: Data, loss: Loss | None, training: bool, shape_for: Callable[[Shape], Tree]) -> Rounded | None:
        """`data` with its length rounded up, if that gives the same results and is worth it."""
        x, (steps, *features) = data.arrays["x"], data.input_shape
        is_small = SHORTEST <= steps <= self.longest and len(x) * steps <= self.most_steps
        if not (self.is_exact and is_small and self._suits(loss, data)) or (training and not self.can_draw):
            return None
        unit = 8 if steps <= 32 else max(16, 1 << steps.bit_length() - 4)
        length = min(steps + -steps % unit, self.longest)
        if trees.is_tree(output_shape := shape_for((length, *features))):
            return None
        arrays = data.arrays | {"x": _lengthened(x, length, self.padding or 0)}
        if self.padding is None:
            arrays["real"] = _lengthened(np.ones((len(x), steps, 1), data.dtype), length)
        longer = dataclasses.replace(data, arrays=arrays, input_shape=(length, *features), real_length=steps)
        if not self.gives_sequences:
            return Rounded(longer)
        if loss:
            arrays["targets"], longer.output_shape = _lengthened(arrays["targets"], output_shape[0]), output_shape
        return Rounded(longer, shape_for(data.input_shape)[0], is_mean=bool(loss and not loss.sums_positions))

    def _suits(self, loss: Loss | None, data: Data) -> bool:
        if loss is None or is_users(loss) or "targets" not in data.arrays:
            return loss is None
        return not self.gives_sequences or (is_by_position(loss) and data.weights is None)


class Rounded(NamedTuple):
    """Data with steps added, and what it takes to leave them out of the results."""

    data: Data
    #: How many steps the outputs should have, if they are sequences.
    output_steps: int | None = None
    #: Whether a row's loss is a mean over its steps.
    is_mean: bool = False

    def cut_back(self, results: Arrays) -> Arrays:
        """The results that the user's own data would have given."""
        if self.output_steps is None:
            return results
        if "real" in self.data.arrays:  # they have no padding of their own
            results = {name: array for name, array in results.items() if name not in ("counted", "real_steps")}
        elif self.is_mean:
            results["counted"] *= self.data.output_shape[0] / self.output_steps
        for name in results.keys() & ("outputs", "real_steps"):
            results[name] = np.ascontiguousarray(results[name][:, : self.output_steps])
        return results


def _lengthened(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
    longer = np.full((len(array), length, *array.shape[2:]), value, np.result_type(array, np.min_scalar_type(value)))
    longer[:, : array.shape[1]] = array
    return longer


def draws(rng: np.random.Generator, shapes: list[Shape], rows: Pair, real_length: int | None) -> np.ndarray:
    """One step's random numbers, side by side. Real rows and steps get those that they would with none added.

    `rows` is how many there are in all, and how many are real.
    """
    flat = np.full(sum(map(math.prod, shapes)), 0.5, np.float32)
    start = 0
    for shape in shapes:
        real: list[Any] = [rows[1], *shape[1:]] if shape[:1] == rows[:1] else [*shape]
        for axis in STEP_AXES.get(len(shape), ()) if real_length else ():
            real[axis] = real_length
        padded = flat[start : start + math.prod(shape)].reshape(shape)
        padded[tuple(map(slice, real))] = rng.random(real, np.float32)
        start += padded.size
    return flat
