"""Whatever is done to a symbol gives what NumPy gives, or raises `TraceError`."""

import copy
import math
import operator
import random
from unittest import mock

import numpy as np
import programs
import pytest
from fixtures.memory import peak_bytes
from fixtures.sampling import examples
from hypothesis import event, given, reject
from hypothesis import strategies as st

pytest.importorskip("minidl.fast", exc_type=ImportError)

from test_kernels import assert_agrees, on_threads, replayed
from test_kernels import random as normal

from minidl import ops
from minidl.fast import TraceError
from minidl.fast.kernels import elementwise, machine, maths, moves, products
from minidl.fast.passes import merging
from minidl.fast.tape import Tape
from minidl.fast.trace import ufuncs
from minidl.fast.trace.symbols import PerStep

many = examples(750)
seeds = st.integers(0, 2**32)
#: What a random program may be refused for.
REFUSALS = "of integers", "may be a view or a copy", "np.add.at", "changing a plain array"


def inputs_for(seed, specials=()):
    rng, choices = np.random.default_rng(seed), random.Random(seed)
    shape = choices.choices(programs.SIZES, k=choices.randint(1, 3))
    arrays = [(rng.integers(-4, 5, each) / 2).astype(np.float32) for each in (shape, shape, [*shape[::-1], 2])]
    for special in specials:
        choices.choice(arrays).flat[choices.randrange(arrays[0].size)] = special
    return arrays


def is_short(x):
    """Whether float32 holds sums of products of these values exactly."""
    finite = np.asarray(x, float)[np.isfinite(x)]
    return (abs(finite) < 64).all() and (finite * 4 % 1 == 0).all()


def traced(function, inputs, threads=1):
    sizes = {"LARGE": inputs[0].size % 2 * merging.LARGE, "FAR": inputs[0].size % 4 * merging.FAR}
    try:
        with on_threads(threads), mock.patch.multiple(merging, **sizes):
            return replayed(function, *inputs)
    except TraceError as error:
        assert any(words in str(error) for words in REFUSALS), error
        event(f"refused: {error}")
        reject()


def some_results(program, seed):
    """Only some arrays are wanted, so that the others may be dropped, folded or kept in scratch memory."""

    def function(*inputs):
        arrays = programs.run(program, inputs)
        wanted = [arrays[-1], *random.Random(seed).sample(arrays, seed % 4)]
        function.kinds = [(x.shape, x.dtype.kind) for x in arrays]
        return tuple(wanted)

    return function


@many
@given(programs.programs(programs.LINEAR, programs.JUMPS, programs.WRITES, programs.WRITES), seeds)
@np.errstate(all="ignore")
def test_exact_programs_give_the_very_same_values(program, seed):
    inputs = inputs_for(seed, [np.nan, np.inf, -np.inf] if seed % 3 == 0 else [])
    function = some_results(programs.valid_steps(program, inputs, is_short), seed)
    expected, kinds = function(*[x.copy() for x in inputs]), function.kinds
    for got, wanted in zip(traced(function, inputs, 1 + (seed % 5 == 0)), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert function.kinds == kinds


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-4 * max(1, np.abs(wanted).max(initial=0)))


def is_modest(x):
    return (np.abs(x) < 30).all()


@many
@given(programs.programs(programs.LINEAR, programs.SMOOTH, programs.SMOOTH), seeds)
def test_smooth_programs_give_the_same_values_to_rounding(program, seed):
    inputs = inputs_for(seed)
    function = some_results(programs.valid_steps(program, inputs, is_modest), seed)
    for got, wanted in zip(traced(function, inputs), function(*inputs), strict=True):
        assert_close(got, wanted)


@many
@given(st.booleans(), st.data(), seeds)
def test_derived_gradients_are_those_on_numpy(is_exact, data, seed):
    autodiff = pytest.importorskip("minidl.autodiff")
    inputs = inputs_for(seed)
    program = data.draw(programs.programs(programs.LINEAR, programs.JUMPS if is_exact else programs.SMOOTH))

    def mixed(x, y, z):
        return [x, x * y, z + x.T[..., None]]

    def loss(*inputs):
        arrays = programs.run(program, mixed(*inputs))[-3:]
        return sum((x * np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape)).sum() for x in arrays)

    is_fine = is_short if is_exact else is_modest
    program = programs.valid_steps(program, mixed(*inputs), lambda x: x.size and is_fine(x))
    try:
        expected = autodiff.grad(loss)(*inputs)
    except autodiff.NotDifferentiable as error:
        event(f"no gradient on NumPy: {error}")
        reject()
    assert_close(traced(autodiff.grad(loss), inputs)[0], expected)


TINY, HUGE = np.finfo(np.float32).smallest_subnormal, np.finfo(np.float32).max
SPECIAL = np.array([0, TINY, 1e-40, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 88.6, 200, 1e9, 2e38, HUGE, np.inf], np.float32)
SPECIAL = np.concatenate([SPECIAL, -SPECIAL[1:], np.float32([np.nan])])
UFUNCS = [name for name in (*maths.OPERATIONS, *ufuncs.DERIVED) if hasattr(np, name) and name != "matmul"]


@pytest.mark.parametrize("name", [*UFUNCS, "logical_and", "logical_or", "logical_xor"])
@np.errstate(all="ignore")
def test_every_ufunc_on_special_values(name):
    ufunc = getattr(np, name)
    inputs = (SPECIAL[:, None], SPECIAL)[: ufunc.nin]
    expected = ufunc(*inputs).astype(np.float32)
    np.testing.assert_allclose(replayed(ufunc, *inputs)[0], expected, rtol=3e-6, atol=1e-37)


@pytest.mark.parametrize("exponent", [-4, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 1.5, 7, 8, 11])
@np.errstate(all="ignore")
def test_constant_powers_of_special_values(exponent):
    x = SPECIAL[-np.inf != SPECIAL] if abs(exponent) == 0.5 else SPECIAL  # where NumPy's versions differ
    np.testing.assert_allclose(replayed(lambda x: x**exponent, x)[0], x**exponent, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.where(x > 0, np.log(x), 1 / (x - x) * 0 < 0),
        lambda x: (x.std(axis=(0, 2), ddof=1), x.var(), np.linalg.norm(x, axis=1), np.linalg.norm(x, 1, -1)),
        lambda x: (x.prod(axis=1), np.cumprod(x, 1), np.logaddexp.reduce(x, -1), np.maximum.accumulate(x, 2)),
        lambda x: (np.hstack([x, x]), np.vstack([x, x]), np.tile(x, 2), np.take(x, [1, 1], 1), x.mT, x.round(1)),
        lambda x: (np.pad(x, 2, constant_values=7), np.pad(x, 1, "reflect"), np.repeat(x, [1, 0, 2], 0), *x),
        lambda x: (x[:0].sum(axis=0), x[..., :0] @ x[0].T[:0], np.count_nonzero(x > 0, axis=0), copy.deepcopy(x)),
        lambda x: ops.take_rows(np.arange(12, dtype=np.float32).reshape(4, 3), (x > 0).sum(axis=0)),
        lambda x: ops.conv2d(x[..., None], normal(0, 2, 2, 1, 3), np.ones(3), (1, 1))[0],
        lambda x: (
            np.var(x, 1, correction=1),
            np.std(x, correction=2),
            np.trace(x, 1),
            np.diag(x[0]),
            np.diag(x[0, 0]),
        ),
        lambda x: (np.pad(x, {1: 2, -1: (0, 3)}), np.pad(x, {0: 1}, "edge"), x.reshape(-1, order="C", copy=False)),
        lambda x: (operator.imul(x.reshape(-1, copy=True), 2), operator.imul(np.reshape(x, -1, copy=True), 3), x),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, axis=1).max(axis=-1),
    ],
)
@np.errstate(all="ignore")
def test_further_functions(function):
    assert_agrees(function, normal(0, 3, 5, 6))


@examples(250)
@given(st.lists(st.permutations("abcd"), min_size=2, max_size=4), st.data(), st.sampled_from(["", "..."]))
def test_einsum(orders, data, dots):
    *terms, result = ("".join(order[: data.draw(st.integers(0, 4))]) for order in orders)
    formula = ",".join(dots + term for term in terms) + "->" + dots + "".join(c for c in result if c in "".join(terms))
    stacks = [data.draw(st.sampled_from([(), (2,), (3, 1)] if dots else [()])) for _ in terms]
    arrays = [normal(i, *stacks[i], *(2 + "abcd".index(c) for c in term)) for i, term in enumerate(terms)]
    assert_agrees(lambda *arrays: np.einsum(formula, *arrays), *map(np.asarray, arrays))


def into_plain_array(x):
    total = np.zeros(x.shape)
    total += x


def through_a_doubtful_reshape(x):
    y = x.T * 2
    y.reshape(-1)[0] = 0
    return y + 1


@pytest.mark.parametrize(
    ("words", "mistake"),
    [
        ("bool", lambda x: x if x.sum() > 0 else -x),
        ("bool", lambda x: max(x[0, 0], 0)),
        ("float", lambda x: float(x.sum())),
        ("float", lambda x: math.exp(x.sum())),
        ("int", lambda x: range(x.sum().astype(int))),
        ("asarray", np.asarray),
        ("asarray", lambda x: np.array([x, x])),
        ("asarray", lambda x: np.ones(3)[x.astype(int)]),
        ("asarray", lambda x: np.ones(x.shape).__setitem__(..., x)),
        ("plain array", into_plain_array),
        ("np.sort", np.sort),
        ("np.linalg.inv", np.linalg.inv),
        ("np.linalg.norm with ord=3", lambda x: np.linalg.norm(x[0], 3)),
        ("np.einsum", lambda x: np.einsum("ii->i", x)),
        ("np.frexp", np.frexp),
        ("np.add.outer", lambda x: np.add.outer(x, x)),
        (r"\.item", lambda x: x.item()),
        (r"\.flags", lambda x: x.flags),
        ("where=", lambda x: np.add(x, 1, where=x > 0)),
        ("initial=", lambda x: x.max(initial=0)),
        ("order=", lambda x: x.reshape(-1, order="F")),
        ("np.sort", lambda x: np.sort(x, stable=True)),
        ("np.var with mean=", lambda x: np.var(x, mean=x)),
        ("np.std with dtype=", lambda x: x.std(0, np.float32)),
        ("np.take with out=", lambda x: np.take(x, [0], out=np.zeros(1))),
        ("an array's .flatten with order=", lambda x: x.flatten("F")),
        ("np.add.reduce with initial=", lambda x: np.add.reduce(x, initial=1)),
        ("copy=False", lambda x: x.T.reshape(-1, copy=False)),
        ("depends on an array's values", lambda x: np.take_along_axis(x, x.argmax(0)[None], 0)),
        ("np.pad", lambda x: np.pad(x, 1, "mean")),
        ("np.where", lambda x: np.where(x > 0)),
        ("indexing", lambda x: x[x > 0]),
        ("indexing", lambda x: x[:, x.argmax(axis=1)]),
        ("float64", lambda x: x.astype(float)),
        ("uint8", lambda x: x.astype(np.uint8)),
        ("complex", lambda x: x * 1j),
        ("range of float32", lambda x: x * np.float64(1e300)),
        ("of integers", lambda x: x.astype(int) * 2654435761 % 7),
        ("view or a copy", through_a_doubtful_reshape),
        ("another call", lambda x: x + Tape().argument(())),
        ("formatting", lambda x: f"{x.sum():.2f}"),
        ("bool", lambda x: x if PerStep(np.sqrt) > 1 else -x),
        ("float", lambda x: x * math.sqrt(PerStep(np.sqrt))),
    ],
)
def test_what_cannot_be_recorded_is_named(words, mistake):
    with pytest.raises(TraceError, match=words):
        mistake(Tape().argument((3, 3)))


def kernels_of(function, *shapes):
    tape = Tape()
    tape.result(function(*map(tape.argument, shapes)))
    tape.finish()
    return [machine.KERNELS[number] for number in tape.code[:, machine.KERNEL]]


def test_a_stack_of_products_is_one_call_and_needs_no_copy_of_its_heads():
    def attend(weights, values):
        return weights @ values.reshape(5, 16, 4, 8).swapaxes(1, 2)

    assert kernels_of(attend, (5, 4, 16, 16), (5, 16, 32)) == [products.product]
    assert kernels_of(lambda x, w, b: x[:, ::2] @ w + b, (5, 16, 8), (8, 3), (3,)) == [products.product]


def test_neutral_and_repeated_work_is_left_out():
    def wasteful(x, w):
        return (x * np.ones_like(x) + 0) @ w.T + x @ w.T

    assert kernels_of(wasteful, (40, 8), (8, 8)) == [moves.transpose, products.product, elementwise.formula]


def test_parameters_that_share_memory_see_each_others_changes():
    tape, pack = Tape(), np.arange(3000, dtype=np.float32)
    front, back, whole = tape.existing(pack[:2000]), tape.existing(pack[1000:]), tape.existing(pack)
    before = np.exp(back * 1e-3)
    whole *= 2
    front += back
    tape.result(np.exp(back * 1e-3) - before + front)
    tape.finish()
    expected = 2.0 * np.arange(3000)
    expected[:2000] += expected[1000:]
    tape.run([got := np.empty(2000, np.float32)])
    np.testing.assert_array_equal(pack, expected)
    np.testing.assert_allclose(
        got, np.exp(expected[1000:] / 1e3) - np.exp(np.arange(1000, 3000) / 1e3) + expected[:2000], 1e-5
    )


def test_what_is_made_before_the_lanes_serves_them_all():
    tape, x = Tape(), normal(0, 4, 50)
    given, result = tape.argument(x.shape), tape.argument(x.shape)
    common = given.sum(axis=0)
    for tape.lane in range(4):
        result[tape.lane] = np.tanh(given[tape.lane]).sum() * common
    tape.finish()
    got = np.empty_like(x)
    with on_threads(3):
        tape.run([x, got])
    assert_close(got, np.tanh(x).sum(axis=1, keepdims=True) * x.sum(axis=0))


def test_a_long_loop_takes_memory_in_proportion():
    def peak(steps):
        def loop(x, w):
            states = [x[:, 0]]
            for t in range(1, steps):
                gate, new = np.split(np.concatenate([states[-1], x[:, t]], axis=1) @ w, 2, axis=1)
                states.append(np.tanh(new) * gate)
            return np.stack(states, axis=1)

        return peak_bytes(lambda: kernels_of(loop, (8, steps, 16), (32, 32)))

    peak(2)
    assert peak(400) < min(5 * peak(100), 400 * 20_000)
