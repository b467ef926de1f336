"""Choosing between NumPy and the compiled kernels."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from minidl.ops.forms import run_primitives_with
from minidl.support import notify

OLDEST_NUMBA = (0, 68)


def backend() -> str:
    """The back end in use: `$MINIDL_BACKEND` if it is set, else `"numba"` if it works here, else `"numpy"`.

    Examples:
        >>> import minidl
        >>> minidl.backend() in ("numpy", "numba")
        True
    """
    name = os.environ.get("MINIDL_BACKEND") or _default()
    if name not in ("numpy", "numba"):
        raise ValueError(f"MINIDL_BACKEND must be numpy or numba, but it is {name!r}.")
    if name == "numba":
        recorder()
    return name


@functools.cache
def _default() -> str:
    try:
        recorder()
    except Exception as error:  # a numba that is too new may fail in any way
        if not (isinstance(error, ModuleNotFoundError) and error.name in ("numba", "minidl.fast")):
            notify(f"running on NumPy. {_one_line(error)}")
        return "numpy"
    return "numba"


def check_numba() -> None:
    """Raise an `ImportError` that says why, unless numba can compile the kernels."""
    needs = "The compiled back end needs numba {}.{} or later".format(*OLDEST_NUMBA)
    try:
        numba = importlib.import_module("numba")
        version, is_disabled = numba.__version__, numba.config.DISABLE_JIT
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "numba":
            raise ModuleNotFoundError(f"{needs}: pip install numba", name="numba") from None
        raise ImportError(f"{needs}, but it does not load ({_one_line(error)}): pip install --upgrade numba") from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_NUMBA:  # LLVM would abort the process
        raise ImportError(f"{needs}, but this is {version}: pip install --upgrade numba")
    if is_disabled:
        raise ImportError("The compiled back end needs numba's compiler, but NUMBA_DISABLE_JIT turns it off.")
    try:
        importlib.import_module("llvmlite.binding").check_jit_execution()
    except OSError as error:  # a hardened system forbids it
        raise ImportError(f"The compiled back end must run the code that it compiles: {error}") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or repr(error)


@functools.cache
def recorder() -> ModuleType:
    """`minidl.fast`, imported at first use because numba takes a while."""
    check_numba()
    return importlib.import_module("minidl.fast")


def compiled(dtype: np.dtype) -> bool:
    """Whether arrays of this dtype go to the compiled kernels, which are float32 only."""
    return dtype == np.float32 and backend() == "numba"


def _on_arrays(x: np.ndarray, numpy_form: Callable[..., Any], *args: Any) -> Any:
    """Even a model that cannot be recorded gets the compiled convolutions, pools and look-ups."""
    return recorder().run_primitive(x, numpy_form, *args) if compiled(x.dtype) and x.size else numpy_form(x, *args)


run_primitives_with(_on_arrays)
