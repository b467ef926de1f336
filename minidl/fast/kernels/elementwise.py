"""The kernels that work value by value."""

from typing import Any

import numpy as np

from minidl.fast.kernels import pointers
from minidl.fast.kernels.compiling import LANES, Floats, Int, Words, compiled, switch
from minidl.fast.kernels.pointers import at

#: Rarer functions, which the C library works out a value at a time.
SCALAR_FUNCTIONS = (
    *("power", "fmod", "hypot", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh"),
    *("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"),
)


def formula(
    loop: Int, words: Words, count: Int, rows: Int, width: Int, row_unit: Int, bases: Words, scratch: Words,
    part: Int, parts: Int,
) -> None:  # fmt: skip
    """Run a compiled loop on `count` words, each held as an address is. Threads share columns if `row_unit` is 0."""
    for i in range(count):
        scratch[i] = pointers.address(at(words, i), bases)
    top, bottom = pointers.share(rows, row_unit, part, parts) if row_unit else (0, rows)
    left, right = (0, width) if row_unit else pointers.share(width, 12 * LANES, part, parts)
    pointers.run_loop(loop, scratch, top, bottom, left, right)


def _on_scalars(ufunc: np.ufunc) -> Any:
    arity = ufunc.nin

    @compiled
    def apply(out: Floats, x: float, y: float) -> None:
        out[0] = ufunc(x) if arity == 1 else ufunc(x, y)

    return apply


_apply_scalar = switch([_on_scalars(getattr(np, name)) for name in SCALAR_FUNCTIONS])


def one_by_one(out: Floats, x: Floats, y: Floats, function: Int, size: Int, part: Int, parts: Int) -> None:
    """Apply one of the `SCALAR_FUNCTIONS`."""
    for i in range(*pointers.share(size, LANES, part, parts)):
        _apply_scalar(function, (at(out, i), x[i], y[i]))
