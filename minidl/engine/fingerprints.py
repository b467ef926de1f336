"""Telling whether anything that a recording has read has changed since."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minidl.support import is_ours


class Fingerprint:
    """Watches some objects' attributes. For users' objects, it also watches whatever else their code may read."""

    def __init__(self, objects: Iterable[Any], ignored: Iterable[str] | None = None) -> None:
        objects, skipped = list(objects), {"_arguments", "history", *(ignored or ())}
        self.live = [vars(each).values() for each in objects if ignored is None]
        self.then = [*itertools.chain(*self.live)]
        self.readers = [reader for each in objects if not is_ours(type(each)) for reader in _readers(each, skipped)]
        self.read = [_contents(reader()) for reader in self.readers]

    def matches(self) -> bool:
        """It takes a microsecond or two for built-in layers."""
        now = [*itertools.chain(*self.live)]
        if len(now) != len(self.then) or not all(map(operator.is_, now, self.then)):
            return False
        return not self.readers or self.read == [_contents(reader()) for reader in self.readers]


def _readers(instance: object, skipped: set[str]) -> Iterator[Callable[[], Any]]:
    """Functions that give an object's attributes, its classes', and the variables that their functions name."""
    yield lambda: [value for name, value in vars(instance).items() if name not in skipped]
    classes = [cls for cls in type(instance).__mro__[:-1] if not is_ours(cls) and cls.__module__ != "abc"]
    waiting = [*vars(instance).values(), *(value for cls in classes for value in vars(cls).values())]
    yield lambda: [value for cls in classes for name, value in vars(cls).items() if not name.startswith("__")]
    seen = set()
    for value in waiting:
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if inspect.isfunction(function) and function not in seen and not is_ours(function):
            seen.add(function)
            yield (reader := _variables_of(function))
            waiting += [each for each in reader() if getattr(each, "__module__", "") == function.__module__]


def _variables_of(function: Any) -> Callable[[], list[Any]]:
    codes, cells = [function.__code__], function.__closure__ or ()
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = [name for code in codes for name in code.co_names if name in function.__globals__]
    return lambda: [*map(function.__globals__.get, names), *(cell.cell_contents for cell in cells)]


def _contents(value: Any, depth: int = 4) -> Any:
    """Something that compares equal for as long as `value` holds the same."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return type(value), value if value == value else "nan"
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if depth and isinstance(value, list | tuple | set | dict):
        return [_contents(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
    # Settings are often kept on a plain object. What is minidl's is watched already.
    is_plain = not callable(value) and not inspect.ismodule(value) and not any(map(is_ours, type(value).__mro__))
    return id(value), _contents(getattr(value, "__dict__", None), depth - 1) if depth and is_plain else None
