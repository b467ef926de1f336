"""Choosing between the NumPy and the compiled form of a primitive."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from minidl.extras import require

Function = TypeVar("Function", bound=Callable[..., Any])


def backend() -> str:
    """The back end in use: `$MINIDL_BACKEND` if it is set, else `"numba"` if installed, else `"numpy"`.

    Examples:
        >>> import minidl
        >>> minidl.backend() in ("numpy", "numba")
        True
    """
    name = os.environ.get("MINIDL_BACKEND") or _default()
    if name not in ("numpy", "numba"):
        raise ValueError(f"MINIDL_BACKEND must be numpy or numba, but it is {name!r}.")
    return name


@functools.cache
def _default() -> str:
    return "numba" if importlib.util.find_spec("numba") and importlib.util.find_spec("minidl.fast") else "numpy"


@functools.cache
def recorder() -> ModuleType:
    """`minidl.fast`, imported at first use because numba takes a while."""
    require("numba", "numba")
    return importlib.import_module("minidl.fast")


def compiled(dtype: np.dtype) -> bool:
    """Whether arrays of this dtype go to the compiled kernels, which are float32 only."""
    return backend() == "numba" and dtype == np.float32


def primitive(numpy_form: Function) -> Function:
    """Mark a function that has a compiled form of the same name in `minidl.fast.primitives`.

    The first argument decides which form runs.
    """

    @functools.wraps(numpy_form)
    def either_form(x: np.ndarray, *args: Any) -> Any:
        if isinstance(x, np.ndarray) and not (compiled(x.dtype) and x.size):
            return numpy_form(x, *args)
        return recorder().call(numpy_form.__name__, x, *args)

    return cast(Function, either_form)
