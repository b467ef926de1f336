"""Noting what some objects hold, to tell later whether that has changed, or to put it back."""

import collections
import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from minidl.support.configurable import Configurable, is_ours

_SCALARS = {int, float, str, bool, types.NoneType}


class Snapshot:
    """The attributes of `owners`, and what is in their containers, arrays, random generators and plain objects."""

    def __init__(self, owners: Iterable[object]) -> None:
        #: By its id, each thing that can change: the names that lead to it, itself, and a copy.
        self.kept: dict[int, tuple[tuple[Any, ...], Any, Any]] = {}
        for owner in owners:
            self.module = type(owner).__module__
            self._keep((type(owner).__name__,), vars(owner))

    def _keep(self, path: tuple[Any, ...], value: Any) -> None:
        if id(value) in self.kept:
            return
        if isinstance(value, dict | list | set | collections.deque | tuple):
            self.kept[id(value)] = path, value, dict(value) if isinstance(value, dict) else list(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in _SCALARS:
                    self._keep((*path, key), item)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self.kept[id(value)] = path, value, value.copy()
        elif _is_random(value) and hasattr(value, "_bit_generator"):
            self.kept[id(value)] = path, value._bit_generator, value._bit_generator.state
        elif hasattr(value, "__dict__") and self._is_plain(type(value)):
            self._keep(path, vars(value))

    def _is_plain(self, kind: type) -> bool:
        """Another library's objects may be in use by other threads, so only the user's own are looked into."""
        is_users = kind.__module__ == self.module and not is_ours(kind) and not issubclass(kind, Configurable)
        return is_users or kind is types.SimpleNamespace

    def changed(self) -> str | None:
        """The name of something that has changed, such as `Counter.calls`."""
        return next((".".join(map(str, path)) for path, _, _ in self._changes()), None)

    def restore(self) -> None:
        """Undo every change, in the same containers and arrays."""
        for _, holder, copy in [*self._changes()]:
            if isinstance(holder, np.ndarray):
                holder[...] = copy
            elif _is_random(holder):
                holder.state = copy
            else:
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(copy)

    def _changes(self) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
        for path, holder, copy in self.kept.values():
            if isinstance(holder, dict):
                keys = [key for key in copy | holder if not is_same(holder.get(key, ...), copy.get(key, ...))]
                path, is_changed = (*path, *keys[:1]), bool(keys)
            elif isinstance(holder, np.ndarray):
                is_changed = holder.tobytes() != copy.tobytes()
            elif _is_random(holder):
                is_changed = repr(holder.state) != repr(copy)
            else:
                is_changed = len(holder) != len(copy) or not all(map(is_same, holder, copy, strict=True))
            if is_changed:
                yield path, holder, copy


def _is_random(generator: Any) -> bool:
    """Whether it is from `numpy.random`, which is slow to import just to ask."""
    return str(type(generator).__module__).startswith("numpy.random")


def is_same(now: Any, then: Any) -> bool:
    """Whether it is the same object, or an equal number or text."""
    return now is then or (type(now) is type(then) and type(now) in _SCALARS and now == then)


@contextlib.contextmanager
def leaving_no_trace(owners: Iterable[object]) -> Iterator[Snapshot]:
    """A block after which the attributes of `owners` are as they were before it."""
    before = Snapshot(owners)
    try:
        yield before
    finally:
        before.restore()


@contextlib.contextmanager
def patched(owner: object, name: str, value: Any) -> Iterator[None]:
    """A block in which one object, and not its class, has this attribute."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
