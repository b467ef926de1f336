"""Work on each pair of a query and a key, done a block of pairs at a time, in memory proportional to the length."""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from minidl.layers.looping import scan, stacked

FEW = 512  # with so few queries, or keys, it is quicker to keep the weights than to work them out again
#: Keys go in runs of a multiple of RUN: rows a power of two apart crowd the cache. Each run takes a while to record.
RUN, MOST_RUNS = 144, 8
#: A run meets a block of queries at a time. The cache should hold their pairs, and products like some rows.
BLOCK_PAIRS, FEWEST_QUERIES = 2**18, 64


class Side(SimpleNamespace):
    """Arrays `(n, heads, rows, columns)` about the queries, with a row for each, or about the keys, with a column."""

    times: Any = None
    draws: Any = None
    powers: Any = None

    def mapped(self, function: Callable[[Any], Any]) -> Side:
        return Side({name: function(array) for name, array in vars(self).items()})

    @functools.cached_property
    def mT(self) -> Side:
        return self.mapped(operator.attrgetter("mT"))


def is_whole(queries: Side, keys: Side) -> bool:
    """Whether all the pairs are taken at once."""
    return min(queries.vectors.shape[2], keys.vectors.shape[3]) <= FEW


def in_blocks(work: Callable[..., Any], queries: Side, keys: Side, join: Callable[..., Any], sums: int = 0) -> Any:
    """What `work(queries, keys)` gives: arrays about the queries, and then so many `sums` over them, a vector a key.

    `join` makes one of two such results about the same queries. If those have `times`, most later keys are skipped.
    """
    if is_whole(queries, keys):
        return work(queries, keys)
    count, key_count = queries.vectors.shape[2], keys.vectors.shape[3]
    length = RUN * max(math.ceil(key_count / (MOST_RUNS * RUN)), MOST_RUNS if queries.times is None else 1)
    found: list[Any] = []
    of_keys: list[list[Any]] = []
    for start in range(0, key_count, length):
        first = 0 if queries.times is None else start * count // key_count
        run, later = operator.itemgetter(np.s_[..., start : start + length]), operator.itemgetter(np.s_[:, :, first:])
        totals, new = _for_run(work, queries.mapped(later), keys.mapped(run), sums)
        if found:
            new = join([*map(later, found)], new)
            new = [np.concatenate([old[:, :, :first], rest], axis=2) for old, rest in zip(found, new, strict=True)]
        found, of_keys = new, [*of_keys, totals]
    return *found, *(np.concatenate(runs, axis=2) for runs in zip(*of_keys, strict=True))


def _for_run(work: Callable[..., Any], queries: Side, keys: Side, sums: int) -> tuple[list[Any], list[Any]]:
    """The sums, and the results about the queries."""
    (n, heads, count, _), copy = queries.vectors.shape, operator.methodcaller("copy")
    most = max(BLOCK_PAIRS // (n * heads * keys.vectors.shape[3]), FEWEST_QUERIES)
    size = math.ceil(count / math.ceil(count / most))
    near = keys.mapped(copy)  # once, in both of the orders that products need
    near.mT = keys.mT.mapped(copy)

    def cut(rows: np.ndarray) -> np.ndarray:
        filled = np.pad(rows, [(0, 0), (0, 0), (0, -count % size), (0, 0)]) if count % size else rows
        return np.moveaxis(filled.reshape(*rows.shape[:2], -1, size, rows.shape[3]), 2, 0)

    def step(totals: list[Any], *block: Any) -> tuple[list[Any], tuple[Any, ...]]:
        found = work(Side(zip(vars(queries), block, strict=True)), near)
        rows, terms = found[: len(found) - sums], found[len(found) - sums :]
        return [np.add(total, term, out=total) for total, term in zip(totals, terms, strict=True)], rows

    zeros = [np.zeros_like(near.mT.vectors) for _ in range(sums)]
    totals, outputs = scan(step, zeros, *map(cut, vars(queries).values()))
    by_block = [stacked(each, axis=2) for each in outputs]
    return totals, [each.reshape(n, heads, -1, each.shape[4])[:, :, :count] for each in by_block]
