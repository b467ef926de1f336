"""Reverse-mode automatic differentiation of ordinary NumPy code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Box, NotDifferentiable, Tape, register, stop_gradient
from minidl.autodiff.functions import FUNCTIONS

__all__ = ["NotDifferentiable", "grad", "stop_gradient"]

register(FUNCTIONS)


def grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which returns one number, for its first argument.

    Examples:
        >>> import numpy as np
        >>> from minidl.autodiff import grad
        >>> grad(lambda x: (x**2).sum())(np.array([1.0, 3.0]))
        array([2., 6.])
        >>> float(grad(grad(lambda x: x**3))(2))
        12.0
    """

    def gradient(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = x if hasattr(x, "dtype") else np.asarray(x)
        if x.dtype.kind not in "biuf":
            raise ValueError(f"grad takes real numbers, but the first argument holds {x.dtype}.")
        x = x if x.dtype.kind == "f" else x.astype(float)
        # --8<-- [start:grad]
        with Tape() as tape:
            box = tape.watch(x)
            y = f(box, *args, **kwargs)
        if isinstance(y, tuple | list) or y is None or np.size(y) != 1:
            raise ValueError(f"grad takes a function that returns one number, but this gave {y!r}. Sum it.")
        seeds = [(y, np.ones_like(y.value))] if isinstance(y, Box) and y.tape is tape else []
        (found,) = tape.backward(seeds, [box])
        # --8<-- [end:grad]
        return np.zeros_like(x) if found is None else found.copy()

    return gradient
