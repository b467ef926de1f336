"""Telling whether anything that a recording has read has changed since."""

import collections
import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from minidl.support import is_ours

#: Variables, each under its owner's id and its name, and with a function that reads it.
Variables = dict[tuple[int, str], Callable[[], Any]]
_BOOKKEEPING = ("_arguments", "_derived_classes")


class Fingerprint:
    """Watches the attributes of `objects` with all that they hold, and the variables that users' code may read.

    Args:
        code_only: Objects whose code is watched, but not their attributes.
        shallow: Objects that are watched for assignments alone, to them or to their classes.
    """

    def __init__(self, objects: Sequence[Any], code_only: Sequence[Any] = (), shallow: Sequence[Any] = ()) -> None:
        classes = {cls for each in shallow for cls in _users_classes(type(each))}
        self.live = [vars(each).values() for each in (*objects, *shallow, *classes)]
        self.assigned = [*itertools.chain(*self.live)]
        variables = (_variables(each) for each in (*objects, *code_only) if not is_ours(type(each)))
        self.readers = [*collections.ChainMap(*variables).values()]
        self.read = [read() for read in self.readers]
        held = {id(value): value for value in (*self.read, *itertools.chain(*map(_held_by, objects)))}
        self.held = [(value, contents(value)) for value in held.values() if _can_change(value)]

    def matches(self) -> bool:
        """It takes a few microseconds, unless there are large arrays to compare."""
        return (
            _all_same([*itertools.chain(*self.live)], self.assigned, _same_number)
            and (not self.readers or _all_same([*map(operator.call, self.readers)], self.read, _same_contents))
            and (not self.held or all(contents(value) == then for value, then in self.held))
        )

    def excuse(self) -> None:
        """Stop watching what the code has just changed by itself, such as a count of its calls."""
        kept = [
            (read, then) for read, then in zip(self.readers, self.read, strict=True) if _same_contents(read(), then)
        ]
        self.readers, self.read = [read for read, _ in kept], [then for _, then in kept]
        self.held = [(value, then) for value, then in self.held if contents(value) == then]


def _all_same(now: list[Any], then: list[Any], same: Callable[[Any, Any], bool]) -> bool:
    return len(now) == len(then) and (
        all(map(operator.is_, now, then, strict=False)) or all(map(same, now, then, strict=False))
    )


def _same_number(now: Any, then: Any) -> bool:
    """A layer that is frozen and thawed in turn, as a GAN's is, comes back to equal numbers."""
    return now is then or (type(now) is type(then) is float and now == then)


def _same_contents(now: Any, then: Any) -> bool:
    return now is then or contents(now) == contents(then)


def _held_by(owner: object) -> list[Any]:
    """The attributes that its code may look into. minidl's own code keeps its arrays in parameters."""
    kinds = (list, dict) if is_ours(type(owner)) else object
    return [value for name, value in vars(owner).items() if isinstance(value, kinds) and name not in _BOOKKEEPING]


def _users_classes(cls: type) -> list[type]:
    return [] if is_ours(cls) else [base for base in cls.__mro__[:-1] if not is_ours(base)]


def _variables(instance: object) -> Variables:
    """The attributes of a user's classes, and the globals and closures of each function that they reach."""
    found: Variables = {}
    for cls in _users_classes(type(instance)):
        names = (name for name in vars(cls) if not name.startswith("__") and name not in _BOOKKEEPING)
        found |= _entries(cls, vars(cls), names)
    waiting, seen = [*vars(instance).values(), *(read() for read in found.values())], set()
    for value in waiting:
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(function) and function not in seen and not is_ours(function):
            seen.add(function)
            own = _entries(function.__globals__, function.__globals__, _global_names(function.__code__))
            for cell in function.__closure__ or ():
                own[id(cell), ""] = functools.partial(getattr, cell, "cell_contents")
            values = (read() for read in own.values())
            waiting += [each for each in values if getattr(each, "__module__", "") == function.__module__]
            found |= own
    return found


def _entries(owner: object, values: Mapping[str, Any], names: Iterable[str]) -> Variables:
    return {(id(owner), name): functools.partial(values.get, name) for name in names}


@functools.lru_cache(256)
def _global_names(code: CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in filter(inspect.iscode, code.co_consts) for name in _global_names(inner)]


def contents(value: Any, depth: int = 3) -> Any:
    """Something that compares equal for as long as `value` holds the same."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return type(value), value if value == value else "nan"
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if depth and isinstance(value, list | tuple | set | dict):
        return [contents(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
    attributes = vars(value).values() if depth and _is_plain(value) else ()
    return id(value), [contents(each, 0) for each in attributes]


def _is_plain(value: Any) -> bool:
    """Whether it is an object that may hold a user's settings. What is minidl's is watched already."""
    is_code = inspect.isroutine(value) or inspect.ismodule(value)
    return hasattr(value, "__dict__") and not is_code and not any(map(is_ours, (value, *type(value).__mro__)))


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return (isinstance(value, np.ndarray | list | set | dict) and not is_ours(type(value))) or _is_plain(value)
