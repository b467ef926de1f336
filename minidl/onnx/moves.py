"""NumPy's functions that make, move, pick and join arrays, on a graph's values."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minidl.autodiff.composites import along, axes_of, padding
from minidl.autodiff.following import Array, Unsupported
from minidl.onnx.arithmetic import broadcast_shape, common
from minidl.onnx.graph import INT, active
from minidl.onnx.values import Size, Value, example_of, factors_of, is_same

_FAR = 2**62


def _view(x: Array, kind: str | None, *inputs: Any, shape: Any, **attributes: Any) -> Array:
    """An operator where NumPy may give a view. With no `kind`, it has nothing to do."""
    return x if kind is None else x.graph.op(kind, x, *inputs, shape=shape, **attributes).viewing(x)


def _sizes(shape: Any) -> list[Any]:
    sizes = [active.get().size(each) for each in (shape if isinstance(shape, tuple | list) else [shape])]
    return [each if isinstance(each, Size) else operator.index(each) for each in sizes]


def _are_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b, strict=True))


def _quotient(sizes: Any, divisors: Any) -> Any:
    """The product of some sizes over that of others. It is a plain number if the free ones cancel."""
    above, below = list(factors_of(*sizes)), []
    for factor in factors_of(*divisors):
        place = next((i for i, each in enumerate(above) if isinstance(each, Size) and is_same(each, factor)), None)
        if place is None:
            below.append(factor)
        else:
            del above[place]
    top, bottom = (math.prod(int(each) for each in side if not isinstance(each, Size)) for side in (above, below))
    if any(isinstance(each, Size) for each in below) or top % bottom:
        return math.prod(above) // math.prod(below)
    free = [each for each in above if isinstance(each, Size)]
    return math.prod(free[1:], start=free[0]) if free and top == bottom else math.prod(free, start=top // bottom)


def _reshape(x: Array, shape: Any) -> Array:
    sizes = _sizes(shape)
    known = [each for each in sizes if not is_same(each, -1)]
    sizes = [_quotient(x.shape, known) if is_same(each, -1) else each for each in sizes]
    # A runtime is quicker if it need not work out the shape: 0 keeps an axis as it is, and -1 takes what is left.
    kept = [axis < x.ndim and is_same(size, x.shape[axis]) for axis, size in enumerate(sizes)]
    short = [
        size if not isinstance(size, Size) else 0 if is_kept else -1 for size, is_kept in zip(sizes, kept, strict=True)
    ]
    is_short = short.count(-1) < 2 and not any(is_same(size, 0) for size in sizes)
    kind = None if _are_same(sizes, x.shape) else "Reshape"
    return _view(x, kind, x.graph.integers(short if is_short else sizes), shape=sizes, allowzero=int(not is_short))


def _reshaping(function: Any) -> Callable[..., Array]:
    """NumPy adds or drops axes of 1 in an array whose other sizes say which axis they are."""

    def rule(x: Array, *args: Any, **options: Any) -> Array:
        marked = np.empty([1 if is_same(size, 1) else axis + 2 for axis, size in enumerate(x.shape)], [])
        return _reshape(x, [1 if mark == 1 else x.shape[mark - 2] for mark in function(marked, *args, **options).shape])

    return rule


def _squeeze(x: Array, axis: Any = None) -> Array:
    dropped = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else axes_of(x, axis)
    return _reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


def _transposing(function: Any) -> Callable[..., Array]:
    """On an array whose sizes are 0, 1, 2, ..., the new shape is the new order of the axes."""

    def rule(x: Array, *args: Any, **options: Any) -> Array:
        order = function(np.empty(range(x.ndim)), *args, **options).shape
        kind = None if order == tuple(range(x.ndim)) else "Transpose"
        return _view(x, kind, shape=[x.shape[axis] for axis in order], perm=order)

    return rule


def _broadcast_to(array: Array, shape: Any) -> Array:
    graph, sizes = active.get(), _sizes(shape)
    x = graph.value(array)
    return _view(x, None if _are_same(sizes, x.shape) else "Expand", graph.integers(sizes), shape=sizes)


def _full_like(x: Array, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Array:
    filling = x.graph.value(fill_value, x.dtype if dtype is None else dtype)
    return _broadcast_to(filling, x.shape if shape is None else shape).copy()


def _filling(value: float) -> Callable[..., Array]:
    return lambda x, dtype=None, *, shape=None: _full_like(x, value, dtype, shape=shape)


def _astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    y = x.graph.value(x, dtype)
    return y.copy() if copy else y


def _concatenate(arrays: Any, axis: int | None = 0) -> Array:
    parts = common(*arrays)
    if axis is None:
        return _concatenate([part.reshape(-1) for part in parts])
    axis = normalize_axis_index(axis, parts[0].ndim)
    lengths = [part.shape[axis] for part in parts]
    shape = [*parts[0].shape[:axis], sum(lengths[1:], lengths[0]), *parts[0].shape[axis + 1 :]]
    return active.get().op("Concat", *parts, shape=shape, axis=axis)


def _sliced(x: Array, axis: int, part: slice) -> Array:
    graph, length, step = x.graph, x.shape[axis], operator.index(1 if part.step is None else part.step)
    if part.start is part.stop is None and step == 1:
        return x
    first, last = (0, _FAR) if step > 0 else (-1, -_FAR)
    ends = _sizes([first if part.start is None else part.start, last if part.stop is None else part.stop])
    free = [each for each in (length, *ends) if isinstance(each, Size)]
    if step < 0 and not is_same(ends[0], -1):  # ONNX would move a start that lies before the array onto its first place
        ends[1] = np.where(ends[0] < -length, _FAR, ends[1])

    def cut(array: Array, axis: int, size: Any) -> Array:
        settings = (graph.integers([each]) for each in (*ends, axis, step))
        return _view(array, "Slice", *settings, shape=[*array.shape[:axis], size, *array.shape[axis + 1 :]])

    size: Any = len(range(example_of(length))[example_of(part.start) : example_of(part.stop) : step])
    if part.start is part.stop is None and step == -1:
        size = length
    elif free:
        size = graph.measured(cut(graph.range(length), 0, size), 0, size, frozenset().union(*[s.axes for s in free]))
    return cut(x, axis, size)


def _take(x: Array, indices: Array, axis: int | None = None) -> Array:
    graph = active.get()
    x, indices = graph.value(x).reshape(-1) if axis is None else graph.value(x), graph.value(indices, INT)
    axis = normalize_axis_index(axis or 0, x.ndim)
    return graph.op("Gather", x, indices, shape=[*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]], axis=axis)


def _take_along_axis(x: Array, indices: Array, axis: int = -1) -> Array:
    graph = active.get()
    x, indices = graph.value(x), graph.value(indices, INT)
    axis = normalize_axis_index(axis, x.ndim)
    others = broadcast_shape(*[(*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, indices)])
    x, indices = (_broadcast_to(each, [*others[:axis], each.shape[axis], *others[axis + 1 :]]) for each in (x, indices))
    return graph.op("GatherElements", x, indices, shape=indices.shape, axis=axis)


def _index(x: Array, index: Any) -> Array:
    graph = x.graph
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(part, Value | np.ndarray | list | bool) and graph.value(part).dtype == bool
        if is_mask and (isinstance(part, Value) or not np.ndim(part)):
            graph.refuse("indexing by a mask that depends on the values has no ONNX form. Use np.where")
        parts += np.nonzero(part) if is_mask else [part]
    rest = x.ndim - sum(part is not None and part is not ... for part in parts)
    picks: dict[int, Any] = {}
    places, axis = [], 0
    for place, part in enumerate(parts):
        if part is None:
            x = np.expand_dims(x, axis)
        elif isinstance(part, slice):
            x = _sliced(x, axis, part)
        elif part is not ...:
            picks[axis] = graph.value(part, INT)
            places.append(place)
        axis += rest if part is ... else 1
    if not any(each.ndim for each in picks.values()):
        for axis, pick in reversed(picks.items()):
            x = _view(x, "Gather", pick, shape=[*x.shape[:axis], *x.shape[axis + 1 :]], axis=axis)
        return x
    are_neighbours = places[-1] - places[0] < len(places)  # NumPy puts the picks of any others first
    return _picked(x, picks, min(picks) if are_neighbours else 0)


def _picked(x: Array, picks: dict[int, Array], start: int) -> Array:
    """`x` indexed by an array on each of these axes. The axes of those arrays go from `start` on."""
    if len(picks) == 1:
        return _take(x, picks[min(picks)], start)
    shape = broadcast_shape(*[each.shape for each in picks.values()])
    together = np.stack([_broadcast_to(each, shape) for each in picks.values()], axis=-1)
    x = np.moveaxis(x, [*picks], range(len(picks)))
    y = x.graph.op("GatherND", x, together, shape=[*shape, *x.shape[len(picks) :]])
    return np.moveaxis(y, range(len(shape)), range(start, start + len(shape)))


def _split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    cuts, length = indices_or_sections, x.shape[axis]
    if isinstance(cuts, int | np.integer):
        each, extra = length // cuts, length % cuts
        cuts = [each * i + np.minimum(i, extra) for i in range(1, cuts)]
    return [along(x, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


def _repeat(x: Array, repeats: Any, axis: int | None = None) -> Array:
    if axis is None:
        return _repeat(x.reshape(-1), repeats, 0)
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(repeats):
        return _take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)
    copies = _tile(np.expand_dims(x, axis + 1), [repeats, *[1] * (x.ndim - axis - 1)])
    return copies.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _tile(x: Array, reps: Any) -> Array:
    graph, counts = active.get(), _sizes(reps)
    x = graph.value(x)[(None,) * (len(counts) - np.ndim(x))]
    counts = [1] * (x.ndim - len(counts)) + counts
    shape = [b if is_same(a, 1) else a if is_same(b, 1) else a * b for a, b in zip(x.shape, counts, strict=True)]
    return graph.op("Tile", x, graph.integers(counts), shape=shape)


def _roll(x: Array, shift: Any, axis: Any = None) -> Array:
    if axis is None:
        return _roll(x.reshape(-1), shift, 0).reshape(x.shape)
    for steps, each in np.broadcast(shift, axis) if np.ndim(shift) or np.ndim(axis) else [(shift, axis)]:
        x = _take(x, (x.graph.range(x.shape[each]) - steps) % x.shape[each], each)
    return x


def surround(x: Array, widths: Any, value: Any) -> Array:
    """`np.pad`, with two widths for each axis, which may be free sizes."""
    if np.ndim(value):
        raise Unsupported("several constant_values=")
    shape = [size if is_same(sum(both), 0) else size + sum(both) for size, both in zip(x.shape, widths, strict=True)]
    pads = x.graph.integers(side for ends in zip(*widths, strict=True) for side in ends)
    numbers = x.astype(INT) if x.dtype == bool else x
    return x.graph.op("Pad", numbers, pads, x.graph.value(value, numbers.dtype), shape=shape).astype(x.dtype)


def _pad_with_own_values(x: Array, pad_width: Any, mode: str) -> Array:
    widths = dict(enumerate(np.broadcast_to(pad_width, (x.ndim, 2)))) if not isinstance(pad_width, dict) else pad_width
    for axis, width in widths.items():
        before, after = np.broadcast_to(width, 2).tolist()
        if before or after:
            length = x.shape[axis]
            places: Any = x.graph.range(length + before + after) - before
            period = np.maximum(2 * length - 2 * (mode == "reflect"), 1)
            mirrored = np.minimum(places % period, period - (mode == "symmetric") - places % period)
            x = _take(x, {"edge": places.clip(0, length - 1), "wrap": places % length}.get(mode, mirrored), axis)
    return x.copy()


def _diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    square: Any = np.moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = x.graph.range(*_sizes(np.minimum(*square.shape[-2:])))
    return square[..., places, places]


def _triangle(keeps: Any) -> Callable[..., Array]:
    def rule(x: Array, k: Any = 0) -> Array:
        rows, columns = map(x.graph.range, (x.shape * 2)[-2:])
        return np.where(keeps(columns, rows[:, None] + k), x, False)

    return rule


def _row_numbers(ids: Array, count: Any) -> Array:
    """What predict refuses must fail here too. Gather fails past the end, but would read -1 as the last row."""
    graph = active.get()
    ids = graph.value(ids)
    graph.indices.add(ids.name)
    return np.where((ids < 0) | (ids > np.floor(ids)), count, ids).astype(INT)


def _sum_rows(x: Array, ids: Array, count: Any) -> Array:
    graph = active.get()
    x, ids = graph.value(x), _row_numbers(ids, count)
    zeros = _full_like(x, 0, shape=(count, *x.shape[ids.ndim :]))
    return graph.op("ScatterND", zeros, ids[..., None], x, reduction="add")


RULES: dict[Any, Callable[..., Any]] = {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x, axis=None: x.size if axis is None else x.shape[axis],
    np.result_type: lambda *arrays: np.result_type(
        *[each.dtype if isinstance(each, Value) else each for each in arrays]
    ),
    np.astype: _astype,
    np.copy: Value.__copy__,
    np.full_like: _full_like,
    np.ones_like: _filling(1),
    **dict.fromkeys([np.zeros_like, np.empty_like], _filling(0)),
    np.reshape: _reshape,
    np.ndarray.reshape: lambda x, *sizes: _reshape(x, sizes[0] if len(sizes) == 1 else sizes),
    np.ravel: lambda x: _reshape(x, -1),
    np.squeeze: _squeeze,
    **{function: _reshaping(function) for function in (np.expand_dims, np.atleast_1d, np.atleast_2d)},
    **{each: _transposing(each) for each in (np.transpose, np.ndarray.transpose, np.swapaxes, np.moveaxis)},
    np.matrix_transpose: lambda x: x.mT,
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    **dict.fromkeys([np.split, np.array_split], _split),
    operator.getitem: _index,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
    np.flip: lambda x, axis=None: x[*[slice(None, None, -1 if i in axes_of(x, axis) else 1) for i in range(x.ndim)]],
    np.repeat: _repeat,
    np.tile: _tile,
    np.roll: _roll,
    np.delete: lambda x, obj, axis: _take(x, np.delete(np.arange(x.shape[axis]), obj), axis),
    np.pad: padding(surround, _pad_with_own_values),
    np.diagonal: _diagonal,
    np.tril: _triangle(np.less_equal),
    np.triu: _triangle(np.greater_equal),
    "take_rows": lambda table, ids: _take(table, _row_numbers(ids, np.shape(table)[0]), 0),
    "sum_rows": _sum_rows,
}
