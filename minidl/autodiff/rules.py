"""The derivatives. A rule gets the gradient `g` of the result `y`, then the inputs, and gives one input's gradient."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Part, Rule, primitive, refuse
from minidl.autodiff.following import Array


def _finite(y: Array) -> Array:
    """An overflow that does not reach the result, as in 1 / (1 + exp(-x)), must not give 0 * inf."""
    return np.minimum(y, np.finfo(y.dtype).max)


def _nearly_zero(y: Array) -> Array:
    """Likewise for a root of 0, as in the distance between equal points: its slope divides by this, not by 0."""
    return np.finfo(y.dtype).tiny ** 0.5


def _above_zero(y: Array) -> Array:
    return np.maximum(y, _nearly_zero(y))


def _to_the_base(g: Array, y: Array, a: Array, b: Array) -> Array:
    lowered = b - 1 + (b == 0)
    if isinstance(b, numbers.Real) and not 0 < float(b) < 1:
        return g * b * a**lowered
    is_root_of_zero = np.logical_and(a == 0, np.logical_and(b > 0, b < 1))
    power = np.where(is_root_of_zero, 1, a) ** lowered
    return g * b * np.where(is_root_of_zero, 1 / _nearly_zero(a), power)


def _if_larger(g: Array, a: Array, b: Array) -> Array:
    """All of `g` where `a` wins, and half at a tie."""
    half = g * 0.5
    return half * (a > b) + half * (a >= b)


def _log(a: Array) -> Array:
    return math.log(a or 1) if isinstance(a, int | float) else np.log(a + (a == 0))


ELEMENTWISE: dict[Any, list[Rule]] = {
    # --8<-- [start:arithmetic]
    np.add: [lambda g, y, a, b: g, lambda g, y, a, b: g],
    np.subtract: [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    np.multiply: [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    np.divide: [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b],
    np.log: [lambda g, y, x: g / x],
    np.sin: [lambda g, y, x: g * np.cos(x)],
    np.tanh: [lambda g, y, x: g * (1 - y * y)],
    # --8<-- [end:arithmetic]
    np.positive: [lambda g, y, x: g],
    np.negative: [lambda g, y, x: -g],
    np.reciprocal: [lambda g, y, x: -g * y * y],
    np.remainder: [lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)],
    np.power: [_to_the_base, lambda g, y, a, b: g * y * _log(a)],
    np.square: [lambda g, y, x: g * 2 * x],
    np.sqrt: [lambda g, y, x: g * 0.5 / _above_zero(y)],
    np.cbrt: [lambda g, y, x: g / np.where(y == 0, 3 * _nearly_zero(y), 3 * y * y)],
    np.hypot: [lambda g, y, a, b: g * a / _above_zero(y), lambda g, y, a, b: g * b / _above_zero(y)],
    np.exp: [lambda g, y, x: g * _finite(y)],
    np.exp2: [lambda g, y, x: g * _finite(y) * math.log(2)],
    np.expm1: [lambda g, y, x: g * _finite(y + 1)],
    np.log2: [lambda g, y, x: g / (x * math.log(2))],
    np.log10: [lambda g, y, x: g / (x * math.log(10))],
    np.log1p: [lambda g, y, x: g / (1 + x)],
    np.logaddexp: [lambda g, y, a, b: g * np.exp(a - y), lambda g, y, a, b: g * np.exp(b - y)],
    np.cos: [lambda g, y, x: -g * np.sin(x)],
    np.tan: [lambda g, y, x: g * (1 + y * y)],
    np.arcsin: [lambda g, y, x: g / np.sqrt(1 - x * x)],
    np.arccos: [lambda g, y, x: -g / np.sqrt(1 - x * x)],
    np.arctan: [lambda g, y, x: g / (1 + x * x)],
    np.arctan2: [lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)],
    np.sinh: [lambda g, y, x: g * _finite(np.cosh(x))],
    np.cosh: [lambda g, y, x: g * np.tanh(x) * _finite(y)],
    np.arcsinh: [lambda g, y, x: g / np.cosh(y)],
    np.arccosh: [lambda g, y, x: g / np.sinh(y)],
    np.arctanh: [lambda g, y, x: g / (1 - x * x)],
    np.absolute: [lambda g, y, x: g * np.sign(x)],
    np.fabs: [lambda g, y, x: g * np.sign(x)],
    np.maximum: [lambda g, y, a, b: _if_larger(g, a, b), lambda g, y, a, b: _if_larger(g, b, a)],
    np.minimum: [lambda g, y, a, b: _if_larger(g, b, a), lambda g, y, a, b: _if_larger(g, a, b)],
}

where = primitive(
    lambda a, b, test: np.where(test, a, b),
    lambda g, y, a, b, test: np.where(test, g, 0),
    lambda g, y, a, b, test: np.where(test, 0, g),
)
convert = primitive(lambda x, dtype: x.astype(dtype), lambda g, y, x, dtype: g)

# Products

# --8<-- [start:matmul]
matmul = primitive(np.matmul, lambda g, y, a, b: g @ b.swapaxes(-1, -2), lambda g, y, a, b: a.swapaxes(-1, -2) @ g)
# --8<-- [end:matmul]


def einsum(formula: str, *arrays: Array, optimize: Any = False) -> Array:
    """An input's gradient is the same sum with that input and the result changing places."""
    left, arrow, result = str(formula).replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or any(term.count(letter) > 1 for term in terms for letter in term.replace(".", "")):
        refuse(f"np.einsum({formula!r})", "Write the result after ->, and repeat no letter within one input")

    def rule(i: int, g: Array, y: Array, *inputs: Array) -> Array:
        swapped = [*inputs[:i], np.ones_like(inputs[i]), *inputs[i + 1 :], g]
        own = terms[i] if "..." in terms[i] or "..." not in result else "..." + terms[i]
        return np.einsum(f"{left},{result}->{own}", *swapped, optimize=True)

    rules = [functools.partial(rule, i) for i in range(len(arrays))]
    return primitive(functools.partial(np.einsum, formula, optimize=optimize), *rules, is_view=len(rules) < 2)(*arrays)


# Reductions


def _reduction(name: str, rule: Rule) -> Callable[..., Array]:
    """The rule sees `g` and `y` with the reduced axes kept, so that they broadcast against `x`."""

    def with_axes_kept(g: Array, y: Array, x: Array, axes: Any, keepdims: bool) -> Array:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return rule(g, y, x, axes) if keepdims else rule(g.reshape(shape), y.reshape(shape), x, axes)

    return primitive(lambda x, axes, keepdims: getattr(x, name)(axis=axes, keepdims=keepdims), with_axes_kept)


def _to_winners(g: Array, y: Array, x: Array, axes: Any) -> Array:
    wins = (x == y).astype(g.dtype)
    return wins * (g / wins.sum(axis=axes, keepdims=True))


def _times_the_others(g: Array, y: Array, x: Array, axes: Any) -> Array:
    is_zero = x == 0
    factors = np.where(is_zero, 1, x)
    no_other_zero = is_zero.sum(axis=axes, keepdims=True) == is_zero
    return g * factors.prod(axis=axes, keepdims=True) / factors * no_other_zero


# --8<-- [start:reductions]
total = _reduction("sum", lambda g, y, x, axes: np.broadcast_to(g, x.shape))
mean = _reduction("mean", lambda g, y, x, axes: np.broadcast_to(g * (y.size / x.size), x.shape))
# --8<-- [end:reductions]
largest, smallest = _reduction("max", _to_winners), _reduction("min", _to_winners)
product = _reduction("prod", _times_the_others)
cumsum = primitive(np.cumsum, lambda g, y, x, axis: np.flip(np.cumsum(np.flip(g, axis), axis), axis))

# Moving values about: the gradient moves back the same way

# --8<-- [start:moves]
reshape = primitive(lambda x, shape: x.reshape(shape), lambda g, y, x, shape: g.reshape(x.shape), is_view=True)
transpose = primitive(np.transpose, lambda g, y, x, axes: g.transpose(np.argsort(axes).tolist()), is_view=True)
index = primitive(operator.getitem, lambda g, y, x, index: Part(index, g), is_view=True)
# --8<-- [end:moves]
broadcast = primitive(np.broadcast_to, lambda g, y, x, shape: g, is_view=True)
flip = primitive(np.flip, lambda g, y, x, axis: np.flip(g, axis), is_view=True)
roll = primitive(np.roll, lambda g, y, x, shift, axis: np.roll(g, np.negative(shift).tolist(), axis))
pad = primitive(
    lambda x, widths, fill: np.pad(x, widths, constant_values=fill),
    lambda g, y, x, widths, fill: g[tuple(slice(before, -after or None) for before, after in widths)],
)


def concatenate(arrays: Any, axis: int) -> Array:
    ends = itertools.accumulate((np.shape(each)[axis] for each in arrays), initial=0)
    parts = [(slice(None),) * axis + (slice(*pair),) for pair in itertools.pairwise(ends)]
    rules = [lambda g, *_, part=part: g[part] for part in parts]
    return primitive(lambda *arrays: np.concatenate(arrays, axis), *rules)(*arrays)
