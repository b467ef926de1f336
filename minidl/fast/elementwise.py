"""The kernel that runs a whole element-wise formula in one pass over memory.

A formula is a list of operations. The kernel applies them all to one block of values, small enough to stay in
the first-level cache, before it moves to the next; intermediate results never leave that cache.
"""

import math
from collections.abc import Callable
from typing import Any

from minidl.fast import vectors as v
from minidl.fast.vectors import LANES, Floats, Int, Vector, Words, compiled

BLOCK = 1024
#: An operation is its code, a period, and an (address word, bytes a value, index mask) for out, x and y.
OPERATION_WORDS = 11
LONG_ROW = 4096  # values that are summed in float32 before they join a total in float64

_LOG2_HIGH = 0.693359375  # log(2) in two parts, the first so short that whole multiples of it are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(7, 0, -1))
_LOG_SERIES = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)


@compiled
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`scale` and `rest` such that exp(x) = scale * (1 + rest), where `scale` is a power of two."""
    x = v.at_most(v.at_least(x, v.splat(-88.0)), v.splat(89.0))  # scale is 0 and infinity there
    power = v.floor(v.multiply_add(x, v.splat(1 / math.log(2)), v.splat(0.5)))
    small = v.multiply_add(power, v.splat(-_LOG2_LOW), v.multiply_add(power, v.splat(-_LOG2_HIGH), x))
    series = v.splat(0.0)
    for coefficient in _EXP_SERIES:
        series = v.multiply_add(series, small, v.splat(coefficient))
    exponent = v.at_least(v.splat(0.0), v.add(power, v.splat(127.0)))  # this way round, NaN becomes 0
    return v.with_bits(v.multiply(exponent, v.splat(2.0**23))), v.multiply(series, small)


@compiled
def _exp(x: Vector) -> Vector:
    scale, rest = _exp_parts(x)
    return v.multiply(scale, v.add(rest, v.splat(1.0)))


@compiled
def _tanh(x: Vector) -> Vector:
    scale, rest = _exp_parts(v.at_most(v.add(x, x), v.splat(20.0)))
    less_one = v.multiply_add(scale, rest, v.subtract(scale, v.splat(1.0)))  # exp(2x) - 1, exact near 0
    return v.divide(less_one, v.add(less_one, v.splat(2.0)))


@compiled
def _log(x: Vector) -> Vector:
    """For positive, normal numbers, which is all that the losses take the logarithm of."""
    exponent = v.floor(v.multiply_add(v.bits_of(x), v.splat(2.0**-23), v.splat(0.586)))
    scale = v.with_bits(v.multiply(exponent, v.splat(2.0**23)))
    ratio = v.divide(v.subtract(x, scale), v.add(x, scale))  # log(x / scale) = 2 atanh(ratio)
    series = v.splat(0.0)
    for coefficient in _LOG_SERIES:
        series = v.multiply_add(series, v.multiply(ratio, ratio), v.splat(coefficient))
    return v.multiply_add(v.subtract(exponent, v.splat(127.0)), v.splat(math.log(2)), v.multiply(series, ratio))


def _sweep(function: Callable[..., Vector], arity: int) -> Any:
    @compiled
    def sweep(out: Floats, x: Floats, x_mask: Int, y: Floats, y_mask: Int, count: Int) -> None:
        whole = count - count % LANES
        for i in range(0, whole, LANES):
            first, second = v.load(x, i & x_mask), v.load(y, i & y_mask)  # a mask of 0 repeats a scalar
            v.store(out, i, function(first) if arity == 1 else function(first, second))
        if whole < count:
            first, second = (
                v.load_some(x, whole & x_mask, count - whole),
                v.load_some(y, whole & y_mask, count - whole),
            )
            v.store_some(out, whole, count - whole, function(first) if arity == 1 else function(first, second))

    return sweep


_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "greater", "greater_equal", "equal")
_UNARY = {"sqrt": v.sqrt, "absolute": v.absolute, "floor": v.floor, "exp": _exp, "log": _log, "tanh": _tanh}
#: The operations, under NumPy's names, in the order of their codes.
OPERATIONS = ("tile", "repeat", *_BINARY, *_UNARY)
_run_sweep = v.switch(
    [_sweep(getattr(v, name), arity=2) for name in _BINARY] + [_sweep(each, arity=1) for each in _UNARY.values()]
)


@compiled
def _broadcast(out: Floats, source: Floats, is_repeat: bool, period: Int, start: Int, count: Int) -> None:
    """Tile a row of `period` values, or repeat each value `period` times. May write a vector too many."""
    row, phase, done = start // period, start % period, 0
    while done < count:
        length = min(period - phase, count - done)
        for i in range(0, length, LANES):
            v.store(out, done + i, v.splat(source[row]) if is_repeat else v.load_some(source, phase + i, length - i))
        row, phase, done = row + 1, 0, done + length


def formula(operations: Words, length: Int, size: Int, bases: Words, part: Int, parts: Int) -> None:
    """Apply `length` operations to `size` values."""
    first, last = v.share(size, 4 * LANES, part, parts)
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        for index in range(length):
            op = v.at(operations, index * OPERATION_WORDS)
            out = v.floats(v.address(v.at(op, 2), bases) + start * op[3])
            x = v.floats(v.address(v.at(op, 5), bases) + start * op[6])
            y = v.floats(v.address(v.at(op, 8), bases) + start * op[9])
            if op[0] < 2:
                _broadcast(out, x, op[0] == 1, op[1], start, count)
            else:
                _run_sweep(op[0] - 2, (out, x, op[7], y, op[10], count))


def row_sums(out: Floats, x: Floats, rows: Int, width: Int, part: Int, parts: Int) -> None:
    """The sum of each row."""
    for row in range(*v.share(rows, LANES, part, parts)):
        total = 0.0
        for first in range(0, width, LONG_ROW):
            sums = v.splat(0.0)
            for i in range(first, min(first + LONG_ROW, width), LANES):
                sums = v.add(sums, v.load_some(x, row * width + i, width - i))
            total += v.lane_sum(sums)
        out[row] = total


def row_maxima(out: Floats, x: Floats, rows: Int, width: Int, part: Int, parts: Int) -> None:
    """The maximum of each row."""
    for row in range(*v.share(rows, LANES, part, parts)):
        best = lowest = v.splat(-math.inf)
        for i in range(0, width, LANES):
            best = v.maximum(best, v.load_over(x, row * width + i, width - i, lowest))
        out[row] = v.lane_maximum(best)
