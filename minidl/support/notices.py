"""Telling the user something that is no error."""

import inspect
import sys
import warnings


def notify(text: str) -> None:
    """One line on stderr, about something that minidl did or chose."""
    if sys.stderr is not None:
        print(f"minidl: {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """A warning of a likely mistake, which points at the user's own line."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("minidl."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)
