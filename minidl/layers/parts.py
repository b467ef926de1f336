"""The parameters and layers that an object holds in its attributes, also inside lists, tuples and dicts."""

from collections.abc import Iterator
from typing import Any

_CONTAINERS = list, tuple, dict


def find_parts(owner: object, kinds: tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """Those of these kinds, under names such as `weights` and `layers.0`."""
    return _found_in(vars(owner), kinds, "")


def _found_in(container: Any, kinds: tuple[type, ...], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, kinds):
            yield f"{prefix}{key}", item
        elif isinstance(item, _CONTAINERS):
            yield from _found_in(item, kinds, f"{prefix}{key}.")


def replace_parts(owner: object, replacements: dict[int, Any]) -> None:
    """Wherever it holds an object whose id is a key, put the value in its place."""
    _replaced(vars(owner), replacements)


def _replaced(value: Any, replacements: dict[int, Any]) -> Any:
    if isinstance(value, tuple):
        items = [_replaced(item, replacements) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, list | dict):
        for key, item in [*(value.items() if isinstance(value, dict) else enumerate(value))]:
            value[key] = _replaced(item, replacements)
    return replacements.get(id(value), value)
