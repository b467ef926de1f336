"""NumPy's element-wise functions on symbols: a formula's own operations, and rules for the rest."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.fast.kernels.elementwise import SCALAR_FUNCTIONS, one_by_one
from minidl.fast.kernels.maths import OPERATIONS
from minidl.fast.passes.memory import FLOAT
from minidl.fast.trace.matrices import matmul
from minidl.fast.trace.symbols import PerStep, Recorder, Symbol, TraceError, held_as, tape_of

_broadcast_shapes = functools.lru_cache(1024)(np.broadcast_shapes)


def operation(name: str, *inputs: Any) -> Symbol:
    """One operation of a formula, into a new float32 symbol."""
    tape = tape_of(*inputs)
    return _into_new(tape, name, [*map(tape.symbol, inputs)])


def _into_new(tape: Recorder, name: str, symbols: list[Symbol]) -> Symbol:
    result = tape.new(_broadcast_shapes(symbols[0].shape, symbols[-1].shape))
    tape.operate(name, result, symbols)
    return result


def _one_by_one(name: str, *inputs: Any) -> Symbol:
    shape = _broadcast_shapes(inputs[0].shape, inputs[-1].shape)
    spread: list[Any] = [np.broadcast_to(each, shape) for each in (inputs[0], inputs[-1])]
    x, y = (each.plain() for each in spread)
    out = x.tape.new(shape)
    out.tape.call(one_by_one, 20 * out.size, out=out, x=x, y=y, function=SCALAR_FUNCTIONS.index(name), size=out.size)
    return out


def choose(test: Symbol, x: Any, y: Any) -> Symbol:
    """`np.where`. The side that is not chosen becomes zero bits, so a NaN there does no harm."""
    if isinstance(y, int | float) and y == 0:
        return operation("only_where", test, x)
    if isinstance(x, int | float) and x == 0:
        return operation("unless", test, y)
    return operation("either", operation("only_where", test, x), operation("unless", test, y))


def _power(x: Any, y: Any) -> Any:
    n: Any = y.place.buffer.number if y.ndim == 0 else None
    if n in (0.5, -0.5):
        return np.sqrt(x) ** (2 * n)
    if n not in range(-4, 9):
        return _one_by_one("power", x, y)
    if n <= 0:
        return (1 / x) ** -n if n else np.ones_like(x)
    if n == 1:
        return x * 1
    return x ** (n - 1) * x if n % 2 else np.square(x ** (n // 2))


def _log1p(x: Symbol) -> Symbol:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded  # what the rounding took, to first order; NaN at -1 and at infinity
    return np.log(rounded) + choose(lost == lost, lost, 0)


def _logaddexp(x: Symbol, y: Symbol) -> Symbol:
    return np.maximum(x, y) + np.log1p(np.exp(-abs(choose(x == y, 0, x - y))))


def _divmod(x: Any, y: Any) -> tuple[Any, Any]:
    rest = np.fmod(x, y)  # with the sign of x, where Python's has that of y
    is_short = np.sign(rest) * np.sign(y) < 0
    return choose(y == 0, x / y, np.rint((x - rest) / y - is_short)), rest + choose(is_short, y, 0)


def _truth(x: Symbol) -> Symbol:
    return x if x.dtype == bool else x != 0


#: The rules take and give float32 symbols, whatever NumPy's dtypes are.
DERIVED: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_one_by_one, name) for name in SCALAR_FUNCTIONS},
    "positive": lambda x: x * 1,
    "negative": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "fabs": abs,
    "power": _power,
    "float_power": _power,
    "cbrt": lambda x: np.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: 2**x,
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "ceil": lambda x: -np.floor(-x),
    "trunc": lambda x: np.sign(x) * np.floor(abs(x)),
    "less": lambda x, y: y > x,
    "less_equal": lambda x, y: y >= x,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: x == 0,
    "matmul": matmul,
}
#: The operation that each of these is on values that are 0 or 1.
LOGICAL = {"and": "multiply", "or": "maximum", "xor": "not_equal"}
ON_BOOLEANS = {
    "add": "logical_or",
    "invert": "logical_not",
    **{f"bitwise_{each}": f"logical_{each}" for each in LOGICAL},
}
# Programs count on these being exact beyond 2**24, or they round otherwise than on floats.
NOT_ON_INTEGERS = "remainder", "fmod", "floor_divide", "reciprocal"


def kind_of(value: Any) -> Any:
    """What NumPy's type promotion sees of a value. A number of Python adapts to the other side."""
    if isinstance(value, PerStep):
        return float
    if type(value) in (int, float):
        return type(value)
    return value.dtype if isinstance(value, Symbol) else np.asarray(value).dtype


@functools.cache
def _result_dtype(ufunc: np.ufunc, *kinds: Any) -> np.dtype:
    return held_as(ufunc.resolve_dtypes((*kinds, None))[-1])


def apply(tape: Recorder, ufunc: np.ufunc, inputs: Any, out: Any = None, **options: Any) -> Symbol:
    """The rule of every ufunc."""
    name, target = ufunc.__name__, out and out[0]
    if options or ufunc.nout != 1:
        raise TraceError(f"np.{name}" + "".join(f" with {option}=" for option in options))
    if not isinstance(target, Symbol | None):
        raise TraceError("changing a plain array in place (+=, out=)")
    symbols = [*map(tape.symbol, inputs)]
    dtype = _result_dtype(ufunc, *map(kind_of, inputs))
    name = ON_BOOLEANS.get(name, name) if dtype.kind == "b" else name
    may_be_fraction = name == "power" and (symbols[1].place.buffer.number or -1) < 0
    if dtype.kind == "i" and (name in NOT_ON_INTEGERS or may_be_fraction):
        raise TraceError(f"np.{name} of integers")
    if target is not None and target.is_scalar:
        target = None
    if target is not None and not np.can_cast(dtype, target.dtype, "same_kind"):
        raise TypeError(f"The result of np.{name} is {dtype}, which does not go into an array of {target.dtype}.")

    if logical := LOGICAL.get(name.removeprefix("logical_")):
        name, symbols = logical, [*map(_truth, symbols)]
    if name in DERIVED:
        result = DERIVED[name](*[each.as_dtype(FLOAT) for each in symbols])
        result = result != 0 if name == "matmul" and dtype.kind == "b" else result
    elif name not in OPERATIONS:
        raise TraceError(f"np.{name}")
    elif target is None:
        result = _into_new(tape, name, symbols)
    else:
        tape.operate(name, target, symbols)
        return target
    if target is not None:
        tape.operate("copy", target, [result])
        return target
    result = result.as_dtype(dtype)
    result.is_scalar = not result.shape
    return result
