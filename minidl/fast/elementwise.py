"""The kernel that runs a whole element-wise formula in one pass over memory.

A formula is a list of operations. The kernel applies them all to one block of values, small enough to stay in
the first-level cache, before it moves to the next; intermediate results never leave that cache.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.fast import maths
from minidl.fast import vectors as v
from minidl.fast.moves import copy_run
from minidl.fast.vectors import LANES, Floats, Int, Table, Vector, Words, compiled

BLOCK = 1024
LONG_ROW = 4096  # values that are summed in float32 before they join a total in float64
#: An operation is its code; an (address word, bytes a value, index mask) for out, x and y; and the `_Rows`.
OPERATION_WORDS = 13
#: A strided array is rows of `period` values, `step` apart. Rows are `pitch` apart, or else listed in a table.
_Rows = tuple[Int, Int, Int]
LISTED = 1 << 40


def _sweep(function: Callable[..., Vector], arity: int) -> Any:
    @compiled
    def sweep(out: Floats, x: Floats, x_mask: Int, y: Floats, y_mask: Int, count: Int) -> None:
        whole = count - count % LANES
        for i in range(0, whole, LANES):
            first, second = v.load(x, i & x_mask), v.load(y, i & y_mask)  # a mask of 0 repeats a scalar
            v.store(out, i, function(first) if arity == 1 else function(first, second))
        if whole < count:
            rest = count - whole
            first, second = v.load_some(x, whole & x_mask, rest), v.load_some(y, whole & y_mask, rest)
            v.store_some(out, whole, rest, function(first) if arity == 1 else function(first, second))

    return sweep


def _one_by_one(ufunc: np.ufunc) -> Any:
    arity = ufunc.nin

    @compiled
    def apply(out: Floats, x: float, y: float) -> None:
        out[0] = ufunc(x) if arity == 1 else ufunc(x, y)

    return apply


_BINARY = {
    **{name: getattr(v, name) for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "either")},
    **{name: getattr(v, name) for name in ("greater", "greater_equal", "equal", "not_equal")},
    **{name: getattr(maths, name) for name in ("only_where", "unless")},
}
_UNARY = {
    **{name: getattr(v, name) for name in ("sqrt", "absolute", "floor", "rint")},
    **{name: getattr(maths, name) for name in ("sign", "exp", "expm1", "log", "tanh")},
}
#: Rarer functions, which the C library works out a value at a time.
SCALAR_FUNCTIONS = (
    *("power", "fmod", "hypot", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh"),
    *("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"),
)
#: The code of each operation, mostly under NumPy's name.
OPERATIONS = {name: code for code, name in enumerate(("read", "write", *_BINARY, *_UNARY, *SCALAR_FUNCTIONS))}
_FIRST_SCALAR = OPERATIONS[SCALAR_FUNCTIONS[0]]
_run_sweep = v.switch([_sweep(each, 2) for each in _BINARY.values()] + [_sweep(each, 1) for each in _UNARY.values()])
_run_scalar = v.switch([_one_by_one(getattr(np, name)) for name in SCALAR_FUNCTIONS])


@compiled
def _row(strided: Floats, starts: Table, pitch: Int, row: Int) -> Floats:
    return v.at(strided, starts[row] if pitch == LISTED else row * pitch)


@compiled
def _read(out: Floats, strided: Floats, starts: Table, rows: _Rows, start: Int, count: Int) -> None:
    """Put `count` values of a strided array side by side."""
    period, step, pitch = rows
    row, phase, done = start // period, start % period, 0
    while done < count:
        source, end = v.at(_row(strided, starts, pitch, row), phase * step), min(done + period - phase, count)
        if step == 1 and period % LANES == 0:
            while done < end:
                v.store(out, done, v.load(source, 0))
                source, done = v.at(source, LANES), done + LANES
        elif step == 1 and (period > LANES or done + LANES > count):
            copy_run(v.at(out, done), source, end - done)
        elif step == 1:  # here and below, the next row overwrites what is too much
            v.store(out, done, v.load_some(source, 0, end - done))
        elif step == 0:
            while done < end:
                v.store_some(out, done, count - done, v.splat(source[0]))
                done += LANES
        else:
            for i in range(end - done):
                out[done + i] = source[i * step]
        row, phase, done = row + 1, 0, end


@compiled
def _write(strided: Floats, x: Floats, starts: Table, rows: _Rows, start: Int, count: Int) -> None:
    """The reverse of `_read`."""
    period, step, pitch = rows
    row, phase, done = start // period, start % period, 0
    while done < count:
        target, end = v.at(_row(strided, starts, pitch, row), phase * step), min(done + period - phase, count)
        if step == 1:
            copy_run(target, v.at(x, done), end - done)
        else:
            for i in range(end - done):
                target[i * step] = x[done + i]
        row, phase, done = row + 1, 0, end


def formula(operations: Words, length: Int, size: Int, bases: Words, part: Int, parts: Int) -> None:
    """Apply `length` operations to `size` values."""
    first, last = v.share(size, 4 * LANES, part, parts)
    for start in range(first, last, BLOCK):
        count = min(BLOCK, last - start)
        for index in range(length):
            op = v.at(operations, index * OPERATION_WORDS)
            out = v.floats(v.address(v.at(op, 1), bases) + start * op[2])
            x = v.floats(v.address(v.at(op, 4), bases) + start * op[5])
            y = v.floats(v.address(v.at(op, 7), bases) + start * op[8])
            if op[0] == 0:
                _read(out, x, v.table(y), (op[10], op[11], op[12]), start, count)
            elif op[0] == 1:
                _write(out, x, v.table(y), (op[10], op[11], op[12]), start, count)
            elif op[0] < _FIRST_SCALAR:
                _run_sweep(op[0] - 2, (out, x, op[6], y, op[9], count))
            else:
                for i in range(count):
                    _run_scalar(op[0] - _FIRST_SCALAR, (v.at(out, i), x[i & op[6]], y[i & op[9]]))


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
