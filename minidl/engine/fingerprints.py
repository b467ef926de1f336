"""Telling whether anything that a recording has read has changed since."""

import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from minidl.support import is_ours

Reader = Callable[[], Mapping[Any, Any]]


class Fingerprint:
    """Watches the attributes of `objects`, and what else users' code among them or in `code_only` may read."""

    def __init__(self, objects: Sequence[Any], code_only: Sequence[Any] = ()) -> None:
        self.live = [vars(each).values() for each in objects]
        self.then = [*itertools.chain(*self.live)]
        self.readers: list[Reader] = [functools.partial(vars, each) for each in objects if not is_ours(type(each))]
        own = [each for each in (*objects, *code_only) if not is_ours(type(each))]
        self.readers += {id(source): reader for each in own for source, reader in _readers(each)}.values()
        self.excused: set[tuple[int, Any]] = set()
        self.read = self._read()

    def matches(self) -> bool:
        """It takes a microsecond or two for built-in layers."""
        now = [*itertools.chain(*self.live)]
        is_same = len(now) == len(self.then) and (
            all(map(operator.is_, now, self.then)) or all(map(_same, now, self.then))
        )
        return is_same and (not self.readers or self._read() == self.read)

    def excuse(self) -> None:
        """Stop watching what the code has just changed by itself, such as a count of its calls."""
        now = self._read()
        self.excused |= {key for key in now if now[key] != self.read.get(key)}
        self.read = self._read()

    def _read(self) -> dict[tuple[int, Any], Any]:
        found = (((number, name), v) for number, read in enumerate(self.readers) for name, v in read().items())
        return {key: contents(value) for key, value in found if key not in self.excused and key[1] != "_arguments"}


def _same(now: Any, then: Any) -> bool:
    """A layer that is frozen and thawed in turn, as a GAN's is, comes back to equal numbers."""
    return now is then or (type(now) is type(then) is float and now == then)


def _readers(instance: object) -> Iterator[tuple[object, Reader]]:
    """For each of a user's classes its attributes, and for each function that they reach its variables."""
    waiting, seen = list(vars(instance).values()), set()
    for cls in type(instance).__mro__[:-1]:
        if not is_ours(cls):
            names = [name for name in vars(cls) if not name.startswith("__")]
            waiting += map(vars(cls).get, names)
            yield cls, functools.partial(_picked, vars(cls), names)
    for value in waiting:
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if inspect.isfunction(function) and function not in seen and not is_ours(function):
            seen.add(function)
            yield function, (read := functools.partial(_variables, function, _global_names(function.__code__)))
            waiting += [each for each in read().values() if getattr(each, "__module__", "") == function.__module__]


def _picked(values: Mapping[str, Any], names: list[str]) -> dict[Any, Any]:
    return {name: values.get(name) for name in names}


def _variables(function: Any, names: list[str]) -> dict[Any, Any]:
    return _picked(function.__globals__, names) | dict(
        enumerate(cell.cell_contents for cell in function.__closure__ or ())
    )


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
    # Settings are often kept on a plain object. What is minidl's is watched already.
    is_plain = (
        not inspect.isroutine(value) and not inspect.ismodule(value) and not any(map(is_ours, type(value).__mro__))
    )
    attributes = getattr(value, "__dict__", {}).values() if depth and is_plain else ()
    return id(value), [contents(each, 0) for each in attributes]
