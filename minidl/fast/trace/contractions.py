"""`np.einsum` on symbols, in terms of `@`."""

import math
from typing import Any

import numpy as np

from minidl.autodiff.following import Unsupported
from minidl.fast.passes.memory import FLOAT
from minidl.fast.trace.symbols import tape_of


def _arranged(x: Any, term: str, *groups: str) -> Any:
    """`x`, whose axes are the letters of `term`, with an axis for each group of letters, and summed over the rest."""
    wanted = "".join(groups)
    if unwanted := tuple(axis for axis, letter in enumerate(term) if letter not in wanted):
        x, term = x.sum(axis=unwanted), "".join(letter for letter in term if letter in wanted)
    sizes = [math.prod(x.shape[term.index(letter)] for letter in group) for group in groups]
    return x.transpose([*map(term.index, wanted)]).reshape(sizes)


def _spelled_out(formula: str, symbols: list[Any]) -> list[str]:
    """The letters of each input, and then of the result. The axes that "..." stands for get digits, from the last."""
    left, arrow, result = formula.replace(" ", "").partition("->")
    if not arrow or len(terms := left.split(",")) != len(symbols):
        raise Unsupported(repr(formula))
    extra = [x.ndim - len(term.replace("...", "")) for x, term in zip(symbols, terms, strict=True)]
    counted = zip([*terms, result], [*extra, max(extra)], strict=True)
    spelled = [term.replace("...", "9876543210"[10 - count :]) for term, count in counted]
    if not all(len(set(term)) == len(term) == x.ndim for x, term in zip(symbols, spelled, strict=False)):
        raise Unsupported(repr(formula))
    return spelled


def einsum(formula: Any, *arrays: Any, optimize: Any = False) -> Any:
    """Each input in turn meets the product so far, in a stack of matrix products."""
    symbols: list[Any] = [*map(tape_of(*arrays).symbol, arrays)] if isinstance(formula, str) else []
    if FLOAT not in [x.dtype for x in symbols]:
        raise Unsupported("no formula, or no array of floats")
    *terms, result = _spelled_out(formula, symbols)
    sizes = dict.fromkeys("".join(terms), 1)
    for x, term in zip(symbols, terms, strict=True):
        sizes.update({letter: size for letter, size in zip(term, x.shape, strict=True) if size != 1})
    spread: list[Any] = [np.broadcast_to(x, [sizes[c] for c in term]) for x, term in zip(symbols, terms, strict=True)]
    x, *others = (each.as_dtype(FLOAT) for each in spread)
    term = terms.pop(0)
    for y in others:
        other, later = terms.pop(0), result + "".join(terms)
        stack = "".join(c for c in term if c in other and c in later)
        depth = "".join(c for c in term if c in other and c not in later)
        rows = "".join(c for c in term if c not in other and c in later)
        columns = "".join(c for c in other if c not in term and c in later)
        x = _arranged(x, term, *stack, rows, depth) @ _arranged(y, other, *stack, depth, columns)
        term = stack + rows + columns
        x = x.reshape([sizes[letter] for letter in term])
    if not others and len(term) == len(result):
        return symbols[0].transpose([*map(term.index, result)])  # a view, as in NumPy
    x = _arranged(x, term, *result)
    x.place.buffer.family_writes = x.place.buffer.family_writes or [0]  # NumPy orders its axes as it likes
    return x
