"""The operations that a formula is made of. Each takes `Values`, and emits the instructions that work it out."""

import functools
import math
from collections.abc import Callable
from typing import Any

from minidl.fast.kernels import vectors as v

_LOG2_HIGH = 0.693359375  # log(2) in two parts, the first so short that whole multiples of it are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
#: Added to a small number, this rounds it to a whole one, and leaves that plus 127 in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def _on_values(instruction: Any) -> Callable[..., Any]:
    def apply(*inputs: Any) -> Values:
        first = next(x for x in inputs if isinstance(x, Values))
        spread = [x.vectors if isinstance(x, Values) else [v.constant(x)] * len(first.vectors) for x in inputs]
        return Values(first.builder, [instruction.emit(first.builder, *each) for each in zip(*spread, strict=True)])

    return apply


class Values:
    """A few vectors in a loop that is being written. A processor works on one while it waits for another."""

    def __init__(self, builder: Any, vectors: list[Any]) -> None:
        self.builder, self.vectors = builder, vectors

    __add__, __sub__, __mul__, __truediv__ = map(_on_values, (v.add, v.subtract, v.multiply, v.divide))


where, greater, equal, floor, multiply_add = map(_on_values, (v.where, v.greater, v.equal, v.floor, v.multiply_add))
at_least, at_most, bits_of, with_bits = map(_on_values, (v.at_least, v.at_most, v.bits_of, v.with_bits))


def _polynomial(x: Any, *coefficients: float) -> Any:
    """By Horner's rule, from the highest power down."""
    return functools.reduce(lambda total, coefficient: multiply_add(x, total, coefficient), coefficients)


def _exp_parts(x: Any) -> tuple[Any, Any]:
    """`scale` and `rest` such that exp(x) = scale * (1 + rest), where `scale` is a power of two."""
    x = at_most(at_least(x, -88), 89)  # the result is 0 and infinity there
    rounded = at_most(multiply_add(x, 1 / math.log(2), _ROUNDER), _ROUNDER + 127)
    power = rounded - _ROUNDER
    small = multiply_add(power, -_LOG2_LOW, multiply_add(power, -_LOG2_HIGH, x))
    series = _polynomial(small, *(1 / math.factorial(n) for n in range(7, 0, -1)))
    return _on_values(v.as_exponent)(rounded), series * small


def exp(x: Any) -> Any:
    """Results below 1e-38 are 0, as subnormal numbers would slow all that follows."""
    scale, rest = _exp_parts(x)
    return multiply_add(scale, rest, scale)


def expm1(x: Any) -> Any:
    scale, rest = _exp_parts(x)
    return multiply_add(scale, rest, scale - 1)


def tanh(x: Any) -> Any:
    less_one = expm1(at_most(x + x, 20))
    return less_one / (less_one + 2)


def log(x: Any) -> Any:
    # Subnormal and huge numbers are first brought into range, by 2 to the power of 24 * moved.
    moved = greater(2.0**-126, x) - greater(x, 2.0**125)
    y = x * with_bits(multiply_add(moved, 24 * 2.0**23, 127 * 2.0**23))
    exponent = floor(multiply_add(bits_of(y), 2.0**-23, 0.586))
    scale = with_bits(exponent * 2.0**23)
    ratio = (y - scale) / (y + scale)  # log(y / scale) = 2 atanh(ratio)
    series = _polynomial(ratio * ratio, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2)
    result = multiply_add(exponent - multiply_add(moved, 24, 127), math.log(2), series * ratio)
    return where(greater(x, 0), where(equal(x, math.inf), x, result), where(x, math.nan, -math.inf))


_INSTRUCTIONS = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "at_least", "at_most", "either"),
    *("greater", "greater_equal", "equal", "not_equal", "sqrt", "absolute", "floor", "rint"),
)
#: Mostly under NumPy's names.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _on_values(getattr(v, name)) for name in _INSTRUCTIONS},
    **{function.__name__: function for function in (exp, expm1, tanh, log)},
    "sign": lambda x: where(equal(x, x), greater(x, 0) - greater(0, x), x),
    "only_where": lambda test, x: where(test, x, 0),
    "unless": lambda test, x: where(test, 0, x),
}
#: Those that take longer than fetching their result from memory would.
COSTLY = {"exp", "expm1", "log", "tanh"}
