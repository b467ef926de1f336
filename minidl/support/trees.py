"""Trees: wherever an array goes, a tuple or a dict of them may go. A tree of shapes has a shape for each array."""

import math
from collections.abc import Callable, Iterator, Mapping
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
    return like(tree, members)


def members_of(tree: Tree) -> Iterator[tuple[Any, Tree]]:
    """Its members by key, or by number."""
    return iter(tree.items()) if type(tree) is dict else enumerate(tree)


def like(tree: Tree, members: dict[Any, Tree]) -> Tree:
    """Undo `members_of`: these as a dict if `tree` is one, and else as a tuple."""
    return members if type(tree) is dict else tuple(members.values())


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


def first(tree: Tree) -> Any:
    """Its first array or shape."""
    return first(next(members_of(tree))[1]) if is_tree(tree) else tree


def named(name: str, tree: Tree) -> dict[str, Any]:
    """Each leaf under the name by which Python would reach it, such as `x['photo']`."""
    if not is_tree(tree):
        return {name: tree}
    return {name + "".join(f"[{key!r}]" for key in path): leaf for path, leaf in by_path(tree).items()}


def gathered(name: str, form: Tree, arrays: dict[str, Any]) -> Tree:
    """Undo `named`, for a tree of this form."""
    return filled(form, map(arrays.__getitem__, named(name, form))) if is_tree(form) else arrays[name]


def as_key(shapes: Tree) -> Any:
    """Something hashable that stands for a tree of shapes."""
    return repr(shapes) if is_tree(shapes) else shapes


def size(shapes: Tree) -> int:
    """How many values a row of these shapes has."""
    return sum(map(math.prod, leaves(shapes)))


def in_form_of(form: Tree, name: str, tree: Tree, whose: str) -> Tree:
    """`tree` with its keys in the order of `form`'s, provided that it has the same members."""
    keys, given = ([key for key, _ in members_of(each)] if is_tree(each) else None for each in (form, tree))
    if keys is None and given is None:
        return tree
    if keys is None or given is None or type(form) is not type(tree):
        raise ValueError(f"{name} is {_described(tree, name)}, but {whose} {_described(form, whose)}.")
    if odd := [f"lacks {key!r}" for key in keys if key not in given] + [f"has {k!r}" for k in given if k not in keys]:
        raise ValueError(f"{name} {' and '.join(odd)}, but {whose} {_described(form, whose)}.")
    members = {key: in_form_of(form[key], f"{name}[{key!r}]", tree[key], whose) for key in keys}
    return like(form, members)


def _described(tree: Tree, subject: str) -> str:
    if not is_tree(tree):
        return "a single loss" if "loss" in subject else "a single array"
    return f"a dict with the keys {[*tree]}" if type(tree) is dict else f"a tuple of {len(tree)}"


def is_several(values: Any) -> bool:
    """Whether what a user passed is a dict, or a tuple with arrays in it. Nested tuples of numbers are one array."""
    if isinstance(values, tuple):
        return any(len(getattr(member, "shape", ())) > 0 or is_several(member) for member in values)
    return isinstance(values, Mapping)
