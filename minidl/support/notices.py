"""Telling the user something that is no error."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def notify(text: str) -> None:
    """One line on stderr, about something that minidl did or chose."""
    if sys.stderr is not None:
        print(f"minidl: {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """A warning of a likely mistake, which points at the user's own line."""
    warnings.warn(text, skip_file_prefixes=(_PACKAGE,))
