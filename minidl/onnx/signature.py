"""The types and shapes of a file's input and output: the narrowest types that are right, and the freest shapes."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl import layers
from minidl.layers.containers import Chain, only_moves_values
from minidl.onnx.graph import Graph, Node, tensor_type
from minidl.support import Shape, leaving_no_trace, trees
from minidl.support.trees import Tree

#: A value over this many times its own spread has few digits left in float32.
_FAR = 1e4
_MOVES = "Gather", "Slice", "Reshape", "Transpose"


def named(tree: Tree, letter: str) -> dict[str, Any]:
    """Each array or shape under its name in the file: its keys, after the letter unless the first is a dict's."""
    paths = trees.by_path(tree)
    names = ["_".join(map(str, path if type(tree) is dict else (letter, *path))) for path in paths]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"An ONNX file needs a name of its own for each array, but the keys give {names}.")
    return dict(zip(names, paths.values(), strict=True))


def free_axes(model: Chain, input_shape: Tree) -> dict[str, tuple[Shape, dict[int, str]]]:
    """Each input's row shape, and names for the axes that the model takes doubled or halved.

    An axis may have to change with others of its length, as a mask's does with its sequence's.
    """
    shapes = named(input_shape, "x")
    axes = [(name, axis) for name, shape in shapes.items() for axis in range(1, len(shape) + 1)]

    def takes(group: list[tuple[str, int]], length: int) -> bool:
        rows = [
            tuple(length if (name, i) in group else n for i, n in enumerate(shape, 1)) for name, shape in shapes.items()
        ]
        try:
            with leaving_no_trace(model.walk()):
                model.output_shape(trees.filled(input_shape, rows))
        except Exception:  # users' code may object in any way
            return False
        return True

    free: set[tuple[str, int]] = set()
    for length in {shapes[name][axis - 1] for name, axis in axes}:
        alike = [(name, axis) for name, axis in axes if shapes[name][axis - 1] == length]
        for count in sorted({1, 2, 3, len(alike)}):
            for group in itertools.combinations([each for each in alike if each not in free], count):
                if any(takes(list(group), other) for other in {2 * length, length // 2} - {0}):
                    free.update(group)
    prefix = "{}_" if trees.is_tree(input_shape) else ""
    return {
        name: (shape, {axis: f"{prefix.format(name)}axis_{axis}" for each, axis in sorted(free) if each == name})
        for name, shape in shapes.items()
    }


def input_type(graph: Graph, name: str) -> type:
    """int64 if all that is read of an input picks rows of a table, and float64 if any of it is computed with so."""
    readers: dict[str, list[tuple[str, Node]]] = {}
    for output, (node, _) in graph.nodes.items():
        for each in node.inputs if node.kind != "Shape" else ():
            readers.setdefault(each, []).append((output, node))

    def types(name: str, is_wide: bool) -> set[type]:
        found: set[type] = set()
        for output, node in readers.get(name, ()):
            cast = dict(node.attributes)["to"] if node.kind == "Cast" else None
            if cast in (tensor_type(np.float32), tensor_type(np.float64)):
                found |= types(output, is_wide and cast == tensor_type(np.float64))
            elif node.kind in _MOVES and node.inputs[0] == name:
                found |= types(output, is_wide) or {np.float32}
            else:
                found.add(np.float64 if is_wide else np.float32)
        return {np.int64} if name in graph.indices else found

    found = types(name, True)
    return np.int64 if found == {np.int64} else np.float64 if np.float64 in found else np.float32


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
    return [last] if last.bias and _is_far(last.bias.value, np.linalg.norm(last.weights.value, axis=0)) else []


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
