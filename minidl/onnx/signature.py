"""The types and shapes of a file's input and output: the narrowest types that are right, and the freest shapes."""

import contextlib
from collections.abc import Iterable

import numpy as np

from minidl import layers
from minidl.layers.containers import Chain, Container, only_moves_values
from minidl.support import Shape

#: A value over this many times its own spread has few digits left in float32.
_FAR = 1e4


def free_shapes(model: Chain, shape: Shape) -> tuple[list[int | str], list[int | None]]:
    """The shapes of an input row and an output row. An axis is free if the model takes it doubled or halved."""
    takes: list[int | str] = list(shape)
    outputs = [model.output_shape(shape)]
    for axis, size in enumerate(shape):
        for other in {2 * size, size // 2} - {0}:
            with contextlib.suppress(ValueError):
                outputs.append(model.output_shape((*shape[:axis], other, *shape[axis + 1 :])))
                takes[axis] = f"axis_{axis + 1}"
    return takes, [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*outputs, strict=True)]


def takes_only_indices(layer: layers.Layer | None) -> bool:
    """Whether every value of the input that is read goes to an `Embedding`."""
    if not isinstance(layer, Container):
        return isinstance(layer, layers.Embedding)
    firsts = (next((each for each in path if not only_moves_values(each)), None) for path in layer.paths())
    return all(map(takes_only_indices, firsts))


def wide_start(model: Chain) -> list[layers.Layer]:
    """The first layers, up to a `Standardize` whose input has more digits that matter than float32 has."""
    leaves = list(model.in_turn())
    if model.dtype == np.float64:
        return _up_to_far_means(leaves)
    return _up_to_far_means(leaves[:1]) if leaves and isinstance(leaves[0], layers.Standardize) else []


def wide_end(model: Chain) -> list[layers.Layer]:
    """The last layer, if it is a float64 `Dense` whose output has more digits that matter than float32 has."""
    *earlier, last = [None, *model.in_turn()]
    if model.dtype != np.float64 or not isinstance(last, layers.Dense) or last in earlier:
        return []
    return [last] if _is_far(last.bias.value, np.linalg.norm(last.weights.value, axis=0)) else []


def _up_to_far_means(path: Iterable[layers.Layer]) -> list[layers.Layer]:
    passed: list[layers.Layer] = []
    wide: list[layers.Layer] = []
    for layer in (leaf for each in path for leaf in (each.in_turn() if isinstance(each, Chain) else [each])):
        if isinstance(layer, layers.Parallel):
            inside = [each for branch in layer.paths() for each in _up_to_far_means(branch)]
            return passed + inside if inside else wide
        if not isinstance(layer, layers.Standardize | layers.Dense | layers.Dropout) and not only_moves_values(layer):
            break  # runtimes lack float64 for many operators
        passed.append(layer)
        if isinstance(layer, layers.Standardize) and _is_far(layer.mean.value, layer.spread.value):
            wide = passed.copy()
    return wide


def _is_far(centre: np.ndarray, spread: np.ndarray) -> bool:
    return bool(((spread > 0) & (np.abs(centre) > _FAR * spread)).any())
