"""Noting what some objects hold, to tell later whether that has changed, or to put it back."""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from minidl.support.configurable import Configurable, is_ours

_CONTAINERS = dict, list, set, collections.deque, tuple
_SCALARS = {int, float, str, bool, types.NoneType}


class Snapshot:
    """The attributes of `owners`, and the contents of the containers among them, at any depth.

    Args:
        is_thorough: Whether to look into arrays, random generators and plain objects as well.
    """

    def __init__(self, owners: Iterable[object], is_thorough: bool = True) -> None:
        self.is_thorough = is_thorough
        #: By its id, each container or array: a name for it, itself, and a copy.
        self.kept: dict[int, tuple[str, Any, Any]] = {}
        for owner in owners:
            self.module = type(owner).__module__
            self._keep(type(owner).__name__, vars(owner))
        self.live = [_items(each) for _, each, _ in self.kept.values() if isinstance(each, _CONTAINERS)]
        self.items = [*itertools.chain(*self.live)]

    def _keep(self, name: str, value: Any) -> None:
        if id(value) in self.kept:
            return
        if isinstance(value, np.ndarray) and self.is_thorough and value.flags.writeable:
            self.kept[id(value)] = name, value, value.copy()
        elif isinstance(value, _CONTAINERS):
            if not isinstance(value, tuple):
                self.kept[id(value)] = name, value, dict(value) if isinstance(value, dict) else list(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in _SCALARS:
                    self._keep(f"{name}.{key}", item)
        elif self.is_thorough and (bits := getattr(value, "_bit_generator", None) if _is_numpys(value) else None):
            self.kept[id(value)] = name, bits, bits.state
        elif self.is_thorough and self._holds_settings(value):
            self._keep(name, vars(value))

    def _holds_settings(self, value: Any) -> bool:
        """Whether it is a plain object of the user's. Another library's may be in use by other threads."""
        kind = type(value)
        is_plain = kind is types.SimpleNamespace or (kind.__module__ == self.module and not is_ours(kind))
        return is_plain and hasattr(value, "__dict__") and not isinstance(value, Configurable)

    def holds(self) -> bool:
        """Whether nothing has changed. With no arrays to compare, it takes about a microsecond."""
        now = [*itertools.chain(*self.live)]
        is_untouched = len(now) == len(self.items) and all(map(operator.is_, now, self.items, strict=True))
        return (is_untouched and not self.is_thorough) or self.changed() is None

    def changed(self) -> str | None:
        """The name of something that has changed, such as `Counter.calls`."""
        return next((name for name, _, _ in self._changes()), None)

    def restore(self) -> None:
        """Undo every change, in the same containers and arrays."""
        for _, holder, copy in [*self._changes()]:
            if isinstance(holder, np.ndarray):
                holder[...] = copy
            elif _is_numpys(holder):
                holder.state = copy
            else:
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(copy)

    def _changes(self) -> Iterator[tuple[str, Any, Any]]:
        for name, holder, copy in self.kept.values():
            if isinstance(holder, dict):
                keys = [key for key in copy | holder if not _is_same(holder.get(key, ...), copy.get(key, ...))]
                if keys:
                    yield f"{name}.{keys[0]}", holder, copy
            elif isinstance(holder, np.ndarray):
                if holder.tobytes() != copy.tobytes():
                    yield name, holder, copy
            elif _is_numpys(holder):
                if repr(holder.state) != repr(copy):
                    yield name, holder, copy
            elif len(holder) != len(copy) or not all(map(_is_same, holder, copy, strict=True)):
                yield name, holder, copy


def _is_numpys(generator: Any) -> bool:
    return str(type(generator).__module__).startswith("numpy.random")


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_same(now: Any, then: Any) -> bool:
    """A layer that is frozen and thawed in turn, as a GAN's is, comes back to equal numbers."""
    return now is then or (type(now) is type(then) and type(now) in (int, float, str) and now == then)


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
