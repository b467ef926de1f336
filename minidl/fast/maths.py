"""Functions of a vector that take more than an instruction."""

import math

from minidl.fast import vectors as v
from minidl.fast.vectors import Vector, compiled

_LOG2_HIGH = 0.693359375  # log(2) in two parts, the first so short that whole multiples of it are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_EXP_FIRST, _EXP_SERIES = 1 / math.factorial(7), tuple(1 / math.factorial(n) for n in range(6, 0, -1))
_LOG_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)


@compiled
def only_where(test: Vector, x: Vector) -> Vector:
    return v.where(test, x, v.splat(0.0))


@compiled
def unless(test: Vector, x: Vector) -> Vector:
    return v.where(test, v.splat(0.0), x)


@compiled
def sign(x: Vector) -> Vector:
    return v.where(v.equal(x, x), v.subtract(v.greater(x, v.splat(0.0)), v.greater(v.splat(0.0), x)), x)


@compiled
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`scale` and `rest` such that exp(x) = scale * (1 + rest), where `scale` is a power of two."""
    x = v.at_most(v.at_least(x, v.splat(-88.0)), v.splat(89.0))  # the result is 0 and infinity there
    power = v.at_most(v.floor(v.multiply_add(x, v.splat(1 / math.log(2)), v.splat(0.5))), v.splat(127.0))
    small = v.multiply_add(power, v.splat(-_LOG2_LOW), v.multiply_add(power, v.splat(-_LOG2_HIGH), x))
    series = v.splat(_EXP_FIRST)
    for coefficient in _EXP_SERIES:
        series = v.multiply_add(series, small, v.splat(coefficient))
    exponent = v.at_least(v.splat(0.0), v.add(power, v.splat(127.0)))  # this way round, NaN becomes 0
    return v.with_bits(v.multiply(exponent, v.splat(2.0**23))), v.multiply(series, small)


@compiled
def exp(x: Vector) -> Vector:
    """Results below 1e-38 are 0, as subnormal numbers would slow all that follows."""
    scale, rest = _exp_parts(x)
    return v.multiply(scale, v.add(rest, v.splat(1.0)))


@compiled
def expm1(x: Vector) -> Vector:
    scale, rest = _exp_parts(x)
    return v.multiply_add(scale, rest, v.subtract(scale, v.splat(1.0)))


@compiled
def tanh(x: Vector) -> Vector:
    less_one = expm1(v.at_most(v.add(x, x), v.splat(20.0)))
    return v.divide(less_one, v.add(less_one, v.splat(2.0)))


@compiled
def log(x: Vector) -> Vector:
    # Subnormal and huge numbers are first brought into range, by 2 to the power of 24 * moved.
    moved = v.subtract(v.greater(v.splat(2.0**-126), x), v.greater(x, v.splat(2.0**125)))
    y = v.multiply(x, v.with_bits(v.multiply_add(moved, v.splat(24 * 2.0**23), v.splat(127 * 2.0**23))))
    exponent = v.floor(v.multiply_add(v.bits_of(y), v.splat(2.0**-23), v.splat(0.586)))
    scale = v.with_bits(v.multiply(exponent, v.splat(2.0**23)))
    ratio = v.divide(v.subtract(y, scale), v.add(y, scale))  # log(y / scale) = 2 atanh(ratio)
    series = v.splat(0.0)
    for coefficient in _LOG_SERIES:
        series = v.multiply_add(series, v.multiply(ratio, ratio), v.splat(coefficient))
    power = v.subtract(exponent, v.multiply_add(moved, v.splat(24.0), v.splat(127.0)))
    result = v.multiply_add(power, v.splat(math.log(2)), v.multiply(series, ratio))
    result = v.where(v.equal(x, v.splat(math.inf)), x, result)
    return v.where(v.greater(x, v.splat(0.0)), result, v.where(x, v.splat(math.nan), v.splat(-math.inf)))
