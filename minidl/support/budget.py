"""A way to refuse arrays before they take memory, while a model is built from an untrusted description."""

from collections.abc import Callable
from contextvars import ContextVar

#: If set, is told the kind ("parameter" or "output") and size of each array before it exists, and may raise.
size_guard: ContextVar[Callable[[str, int], None] | None] = ContextVar("size_guard", default=None)
