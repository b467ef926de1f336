"""Trees: wherever an array goes, a tuple or a dict of them may go. A tree of shapes has a shape for each array."""

from collections.abc import Callable, Iterator
from typing import Any

#: An array, a shape, or a tuple or dict of trees.
type Tree = Any
type Path = tuple[int | str, ...]


def is_tree(value: Any) -> bool:
    """Whether it has members, as opposed to being one array or one shape."""
    return type(value) is dict or (type(value) is tuple and bool(value) and not isinstance(value[0], int))


def mapped(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """A tree like this one, of what `function` gives for each leaf and those at its place in the `others`."""
    if not is_tree(tree):
        return function(tree, *others)
    members = {key: mapped(function, member, *[other[key] for other in others]) for key, member in members_of(tree)}
    return members if type(tree) is dict else tuple(members.values())


def members_of(tree: Tree) -> Iterator[tuple[Any, Tree]]:
    """Its members by key, or by number."""
    return iter(tree.items()) if type(tree) is dict else enumerate(tree)


def by_path(tree: Tree, path: Path = ()) -> dict[Path, Any]:
    """Each leaf, under the keys that lead to it."""
    if not is_tree(tree):
        return {path: tree}
    return {at: leaf for key, member in members_of(tree) for at, leaf in by_path(member, (*path, key)).items()}


def leaves(tree: Tree) -> list[Any]:
    """Its arrays or shapes, in order."""
    return [*by_path(tree).values()] if is_tree(tree) else [tree]


def filled(tree: Tree, values: Any) -> Tree:
    """A tree like this one that has these leaves."""
    waiting = iter(values)
    return mapped(lambda _: next(waiting), tree)


def row_shapes(tree: Tree) -> Tree:
    """The shape of one row of each array."""
    return mapped(lambda array: array.shape[1:], tree)
