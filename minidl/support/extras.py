"""Importing the packages that only some features need."""

import importlib
from types import ModuleType


def require(module: str, package: str) -> ModuleType:
    """Import an optional module, or say in one line which package provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ImportError(f"This part of minidl needs {package}: pip install {package}") from None
