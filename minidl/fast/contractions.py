"""NumPy's other sums of products, in terms of `@`."""

import collections
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.fast.memory import FLOAT
from minidl.fast.symbols import RULES, tape_of


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = map(tape_of(a, b).symbol, (a, b))
    of_a, of_b = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    count = len(normalize_axis_tuple(of_a, a.ndim))
    a, b = np.moveaxis(a, of_a, range(a.ndim - count, a.ndim)), np.moveaxis(b, of_b, range(count))
    left, shared, right = a.shape[: a.ndim - count], b.shape[:count], b.shape[count:]
    if a.shape != left + shared:
        raise ValueError(f"Cannot sum over axes of sizes {a.shape[len(left) :]} and {shared}.")
    rows, depth, width = map(math.prod, (left, shared, right))
    return (a.reshape(rows, depth) @ b.reshape(depth, width)).reshape(left + right).copy()


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return np.matmul(a, b) if np.ndim(b) <= 2 else _tensordot(a, b, (-1, -2))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector = x.ndim == 1 or (axis is not None and np.size(axis) == 1)
    if ord is None or ord == (2 if is_vector else "fro"):
        return np.sqrt(np.square(x.astype(FLOAT)).sum(axis, keepdims=keepdims))
    if not is_vector or ord not in (1, np.inf):
        return NotImplemented
    return getattr(abs(x.astype(FLOAT)), "sum" if ord == 1 else "max")(axis, keepdims=keepdims)


def _arranged(x: Any, term: str, *groups: str) -> Any:
    """`x`, whose axes are the letters of `term`, with an axis for each group of letters, and summed over the rest."""
    wanted = "".join(groups)
    if unwanted := tuple(axis for axis, letter in enumerate(term) if letter not in wanted):
        x, term = x.sum(axis=unwanted), "".join(letter for letter in term if letter in wanted)
    sizes = [math.prod(x.shape[term.index(letter)] for letter in group) for group in groups]
    return x.transpose([*map(term.index, wanted)]).reshape(sizes)


def _einsum(formula: Any, *arrays: Any, optimize: Any = False) -> Any:
    """Each input in turn meets the product so far, in a stack of matrix products."""
    symbols: list[Any] = [*map(tape_of(*arrays).symbol, arrays)] if isinstance(formula, str) else []
    left, arrow, result = str(formula).replace(" ", "").partition("->")
    if not arrow or len(terms := left.split(",")) != len(symbols) or FLOAT not in [x.dtype for x in symbols]:
        return NotImplemented
    # The axes that "..." stands for get digits, counted from the last.
    extra = [x.ndim - len(term.replace("...", "")) for x, term in zip(symbols, terms, strict=True)]
    *terms, result = (
        term.replace("...", "9876543210"[10 - count :])
        for term, count in zip([*terms, result], [*extra, max(extra)], strict=True)
    )
    if any(len(set(term)) != x.ndim or len(term) != x.ndim for x, term in zip(symbols, terms, strict=True)):
        return NotImplemented
    sizes: dict[str, int] = collections.defaultdict(lambda: 1)
    for x, term in zip(symbols, terms, strict=True):
        sizes.update({letter: size for letter, size in zip(term, x.shape, strict=True) if size != 1})
    spread: list[Any] = [np.broadcast_to(x, [sizes[c] for c in term]) for x, term in zip(symbols, terms, strict=True)]
    x, *others = (each.as_dtype(FLOAT) for each in spread)
    term = terms.pop(0)
    for y in others:
        other, later = terms.pop(0), result + "".join(terms)
        stack, depth = ("".join(c for c in term if c in other and (c in later) == kept) for kept in (True, False))
        rows, columns = ("".join(c for c in a if c in later and c not in b) for a, b in ((term, other), (other, term)))
        x = _arranged(x, term, *stack, rows, depth) @ _arranged(y, other, *stack, depth, columns)
        term = stack + rows + columns
        x = x.reshape([sizes[letter] for letter in term])
    if not others and len(term) == len(result):
        return symbols[0].transpose([*map(term.index, result)])  # a view, as in NumPy
    x = _arranged(x, term, *result)
    x.place.buffer.family_writes = x.place.buffer.family_writes or [0]  # NumPy orders its axes as it likes
    return x


RULES.update({
    np.dot: _dot,
    np.tensordot: _tensordot,
    np.outer: lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    np.einsum: _einsum,
    np.linalg.norm: _norm,
})  # fmt: skip
