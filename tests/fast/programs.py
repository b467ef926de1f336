"""Random NumPy programs. A step picks its operands from the arrays so far, by their shapes and dtypes alone."""

import operator
import random

import numpy as np
from hypothesis import strategies as st

SIZES = 1, 2, 2, 3, 3, 4, 5, 8, 9, 17, 40


class Picker(random.Random):
    """The choices of one step."""

    def __init__(self, seed, arrays):
        super().__init__(seed * 100 + len(arrays))
        self.arrays = arrays

    def array(self, fits=lambda x: True):
        some = [x for x in self.arrays if fits(x)]
        return self.choice(some[-3:] if self.random() < 0.6 else some)

    def constant(self, shape):
        values = np.random.default_rng(self.getrandbits(32)).integers(-3, 4, shape[::-1]).T
        return values.astype(self.choice([np.float32] * 4 + [np.float64, int, bool]), order=self.choice("CCCF"))

    def partner(self, x):
        """Something that broadcasts to the shape of `x`."""
        kind = self.random()
        if kind < 0.2:
            return self.choice([0, 1, 2, -1, 0.0, 1.0, 0.5, True, np.float32(3)])
        if kind < 0.3:
            return self.constant([self.choice([1, size]) for size in x.shape[self.randint(0, x.ndim) :]])
        other = self.array(lambda y: y.ndim >= x.ndim or kind < 0.6)
        while other.ndim > x.ndim:
            other = other[self.randrange(len(other))]
        other = other.transpose(self.order(other)) if self.random() < 0.2 and other.ndim > 1 else other
        starts = [
            self.randint(0, max(has - wanted, 0))
            for has, wanted in zip(other.shape, x.shape[x.ndim - other.ndim :], strict=True)
        ]
        sizes = [
            wanted if has >= wanted else 1
            for has, wanted in zip(other.shape, x.shape[x.ndim - other.ndim :], strict=True)
        ]
        return other[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]

    def both(self, x):
        return self.sample([x, self.partner(x)], 2)

    def axis(self, x, more=0):
        return self.randrange(-x.ndim - more, x.ndim + more)

    def axes(self, x):
        return self.choice([None, self.axis(x), tuple(self.sample(range(x.ndim), self.randint(0, x.ndim)))])

    def order(self, x):
        return self.sample(range(x.ndim), x.ndim)

    def shape_for(self, x):
        sizes, left = [], x.size
        for _ in range(self.randint(0, 3)):
            sizes.append(self.choice([n for n in range(1, 41) if left % n == 0]))
            left //= sizes[-1]
        return self.sample([*sizes, self.choice([left, -1])], len(sizes) + 1)

    def slices(self, x):
        def entry(size):
            low, high = (
                self.choice([None, self.randint(-size, size // 2)]),
                self.choice([None, None, self.randint(-1, size)]),
            )
            some = [slice(low, high), slice(low, high, 2), slice(high, low, self.choice([-1, -3])), slice(None)]
            return self.choice([*some, slice(None), self.randint(-size, size - 1)])

        index = [entry(size) for size in x.shape]
        if self.random() < 0.3:
            index[(start := self.randint(0, x.ndim)) : self.randint(start, x.ndim)] = [...]
        if self.random() < 0.2:
            index.insert(self.randint(0, len(index)), None)
        return tuple(index)

    def picks(self, x):
        index, count = [slice(None, None, self.choice([1, 1, -1])) for _ in x.shape], self.randint(1, 4)
        for axis in self.sample(range(x.ndim), self.randint(1, min(2, x.ndim))):
            size = x.shape[axis]
            numbers = [self.randrange(-size, size) for _ in range(count)]
            index[axis] = self.choice([numbers, np.array(numbers)[:, None], np.arange(size) % 2 == 0])
        return tuple(index)

    def matrices_for(self, x):
        """A right operand."""
        stack = [self.choice([1, size, size]) for size in x.shape[:-2][self.randint(0, 2) :]]
        shape = self.choice([[*stack, x.shape[-1], self.choice(SIZES)]] * 4 + [[x.shape[-1]]])
        kind = self.random()
        if kind < 0.3 and x.ndim > 1:
            return x.swapaxes(-1, -2)
        if kind < 0.5:
            return self.constant(shape)
        values = self.array(lambda y: y.size).reshape(-1)
        return np.tile(values, np.prod(shape) // values.size + 1)[: np.prod(shape)].reshape(shape)


def assign(p, x, index, change=None):
    if change:
        x[index] = change(x[index], p.partner(x[index]))
    else:
        value = p.partner(x[index])
        # Through a mask, NumPy reads what it has just written. Elsewhere, as on a tape, it reads everything first.
        x[index] = value * 1 if any(isinstance(each, np.ndarray) for each in index) else value
    return x


def add_at(p, x, index):
    x[:0] = 0  # refuses a read-only array, which np.add.at would write to
    np.add.at(x, index, p.partner(x[index]))
    return x


def joined(p, x, join, axis):
    others = [x * 2, np.flip(x), p.constant(x.shape), p.array(lambda y: y.shape == x.shape)]
    return join([*p.sample(others, p.randint(0, 2)), x, *p.sample(others, p.randint(0, 1))], axis)


def named(names):
    return [getattr(np, name) for name in names.split()]


IN_PLACE = operator.iadd, operator.isub, operator.imul
#: Steps that are continuous, and exact on short binary fractions.
LINEAR = {
    "arithmetic": lambda p, x: p.choice([operator.add, operator.sub, operator.mul])(*p.both(x)),
    "chain": lambda p, x: (x * p.partner(x) + p.partner(x)) * 1 - (x + 0),
    "unary": lambda p, x: p.choice([operator.neg, operator.pos, np.square, np.copy, lambda x: x.copy()])(x),
    "power": lambda p, x: x ** p.choice([0, 1, 2, 3, 2.0]),
    "product": lambda p, x: x @ p.matrices_for(x),
    "product and sum": lambda p, x: (y := x @ p.matrices_for(x)) + p.partner(y),
    "constant product": lambda p, x: p.constant((p.choice(SIZES), x.shape[-min(x.ndim, 2)])) @ x,
    "dot": lambda p, x: p.choice([np.dot, lambda a, b: np.tensordot(a, b, 1), np.outer])(x, x.T),
    "sum": lambda p, x: x.sum(axis=p.axes(x), keepdims=p.random() < 0.5),
    "cumsum": lambda p, x: np.cumsum(x, p.choice([None, p.axis(x)])),
    "diff": lambda p, x: np.diff(x, axis=p.axis(x)),
    "reshape": lambda p, x: x.reshape(p.shape_for(x)),
    "flatten": lambda p, x: p.choice([np.ravel, lambda x: x.flatten(), np.squeeze, lambda x: x.T])(x),
    "transpose": lambda p, x: x.transpose(p.order(x)),
    "two axes": lambda p, x: p.choice([np.swapaxes, np.moveaxis])(x, p.axis(x), p.axis(x)),
    "expand": lambda p, x: np.expand_dims(x, p.axis(x, 1)),
    "broadcast": lambda p, x: np.broadcast_to(x, [2, *(3 if size == 1 else size for size in x.shape)]),
    "flip": lambda p, x: np.flip(x, p.axes(x)),
    "repeat": lambda p, x: p.choice([np.repeat, np.roll])(x, p.randint(1, 3), p.choice([None, p.axis(x), p.axis(x)])),
    "slice": lambda p, x: x[p.slices(x)],
    "pick": lambda p, x: x[p.picks(x)],
    "concatenate": lambda p, x: joined(p, x, np.concatenate, p.axis(x)),
    "stack": lambda p, x: joined(p, x, np.stack, p.axis(x, 1)),
    "split": lambda p, x: p.choice(np.array_split(x, p.choice([2, 3, [1, 2]]), p.axis(x))),
    "pad": lambda p, x: np.pad(
        x, [(p.randint(0, 2), p.randint(0, 2)) for _ in x.shape], p.choice(["constant", "edge"])
    ),
    "like": lambda p, x: p.choice([np.zeros_like, np.ones_like])(x, shape=p.choice([None, x.shape[::-1]])) + x.sum(),
    "triangle": lambda p, x: p.choice([np.tril, np.triu])(np.atleast_2d(x), p.randint(-1, 1)),
}
#: Steps that are exact too, but that would turn a rounding error into a jump of the value or of the gradient.
JUMPS = {
    "compare": lambda p, x: p.choice(named("less less_equal greater greater_equal equal not_equal"))(*p.both(x)),
    "logic": lambda p, x: p.choice(named("logical_and logical_or logical_xor"))(*p.both(x)),
    "bits": lambda p, x: ~(x > 0) & (x != p.partner(x)) | (x == 1),
    "test": lambda p, x: p.choice(named("isnan isinf isfinite logical_not sign abs floor ceil trunc rint"))(x),
    "extreme": lambda p, x: p.choice([np.maximum, np.minimum])(*p.both(x)),
    "where": lambda p, x: np.where(p.choice([x > 0, x, p.constant(x.shape) > 0]), *p.both(x)),
    "clip": lambda p, x: np.clip(x, p.choice([None, -1, p.partner(x)]), p.choice([2, p.partner(x)])),
    "reduce": lambda p, x: p.choice(named("max min any all"))(x, axis=p.axes(x), keepdims=p.random() < 0.5),
    "position": lambda p, x: p.choice([np.argmax, np.argmin])(x, axis=p.choice([None, p.axis(x)])),
    "cast": lambda p, x: np.where(np.isfinite(x), x, 0).astype(p.choice([int, np.int32, bool, np.float32])),
    "divide whole": lambda p, x: p.choice([operator.floordiv, operator.mod])(x, p.choice([2.0, -3.0, 0.5])),
}
#: Steps that change an array, and so its views.
WRITES = {
    "in place": lambda p, x: p.choice(IN_PLACE)(x, p.partner(x)),
    "assign": lambda p, x: assign(p, x, p.slices(x)),
    "add to slice": lambda p, x: assign(p, x, p.slices(x), p.choice(IN_PLACE)),
    "assign picks": lambda p, x: assign(p, x, p.picks(x), p.choice([None, operator.iadd])),
    "add at": lambda p, x: add_at(p, x, p.picks(x)),
    "mask": lambda p, x: operator.setitem(x, x > 0, p.choice([0, -1])) or x,
    "add product": lambda p, x: operator.iadd(x, x @ p.choice([p.constant(x.shape[-1:] * 2), x.swapaxes(-1, -2) @ x])),
    "shift along": lambda p, x: operator.iadd(x[1:], x[:-1]),
    "fresh": lambda p, x: np.full_like(x, p.choice([0, 1, 2])),
}
#: Steps that round.
SMOOTH = {
    "bounded": lambda p, x: p.choice(named("tanh sin cos arctan"))(x * 0.5),
    "growing": lambda p, x: p.choice(named("exp expm1 exp2 sinh cosh"))(np.tanh(x * 1.0)),
    "of positive": lambda p, x: p.choice(named("log log1p log2 sqrt reciprocal"))(1.0 + x * x),
    "divide": lambda p, x: p.partner(x) / (1.0 + x * x),
    "real power": lambda p, x: (1.0 + x * x) ** p.choice([-1, -2, 0.5, -0.5, 0.3, np.tanh(x * 1.0)]),
    "logaddexp": lambda p, x: np.logaddexp(*p.both(x * 1.0)),
    "moments": lambda p, x: p.choice([np.mean, np.var])(x, axis=p.axes(x), keepdims=p.random() < 0.5),
}
STEPS = LINEAR | JUMPS | WRITES | SMOOTH


def programs(*tables):
    """Lists of (name, seed)."""
    names = st.sampled_from([name for table in tables for name in table])
    return st.lists(st.tuples(names, st.integers(0, 2**32)), min_size=3, max_size=14)


def run(program, inputs):
    """The inputs, and then the result of each step."""
    arrays = list(inputs)
    for name, seed in program:
        picker = Picker(seed, arrays)
        arrays.append(STEPS[name](picker, picker.array()))
    return arrays


def valid_steps(program, inputs, is_fine):
    """The steps that NumPy accepts, and after which all the arrays are of a modest size and `is_fine`."""
    kept = []
    for step in program:
        try:
            arrays = run([*kept, step], [x.copy() for x in inputs])
        except ValueError, TypeError, IndexError, ZeroDivisionError, RuntimeWarning:
            continue
        if all(
            x.size < 20_000 and x.ndim < 6 and x.dtype.itemsize + 3 * (x.dtype == bool) >= 4 and is_fine(x)
            for x in arrays
        ):
            kept.append(step)
    return kept
