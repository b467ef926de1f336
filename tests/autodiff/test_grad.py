"""`grad` against finite differences, operation by operation; its choices at kinks; and what it refuses."""

import copy
import gc
import math
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fixtures.memory import traced
from numpy.lib.stride_tricks import sliding_window_view  # noqa: F401  # for the expressions

from minidl.autodiff import NotDifferentiable, grad, stop_gradient
from minidl.autodiff.boxes import Box, Tape
from minidl.autodiff.rules import ELEMENTWISE

X = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 4))
#: In each, x has the shape (2, 3, 4), m is x[0], v is x[1, 0], and c is a plain array like x.
EXPRESSIONS = """
x + v; 1 - x; x * m[:, :1]; v / x; 2 / x; x * x; x**3; x**2; x**1; x**0; x**-0.5; 2**x; x**m; (-x)**3; +x; abs(x - 0.5)
x % 0.3; x * (x > 0.5); x * np.sign(x - 0.5) + np.floor(x * 3) + x // 0.3 + x.round(); c * x; c[0, 0, 0] - x
x.sum() * x; x * x.astype(int); x.astype(np.float64).astype(x.dtype); x.copy(); x * (x.argmax() > 0); sum(x); max(v)
np.where(x > 0.5, x, m); np.where(c > 0.5, 1, x); np.where(x, v, 0); np.clip(x, 0.3, 0.7); x.clip(min=0.5)
np.clip(x, None, v); np.clip(c, v / 2, v); np.tril(x); np.triu(x, 1); np.zeros_like(x) + np.full_like(x, 2) * x
m @ m.T; x @ m.T; m.T @ x; x @ x.mT; v @ v; x @ v; v @ m.T; v @ x.swapaxes(1, 2); x[:, None] @ x.mT; c @ m.T; m @ c.mT
np.dot(x, m.T); v.dot(v); np.dot(x, x.mT); np.dot(v[0], x); np.outer(v, m); np.tensordot(x, m)
np.tensordot(x, x, ([2, 0], [2, 0])); np.einsum("bij,bkj->bik", x, x); np.einsum("bij->j", x)
np.einsum("...j,kj->...k", x, m); np.einsum("bij,ij,j->b", x, m, v); np.einsum("...j,...j->...", x, m)
np.einsum("ij,ij->i", m[:, :1], m); np.einsum("...j,...j->...", x, m[None])
x.sum(); x.sum(0); x.sum(axis=(0, 2), keepdims=True); np.sum(x, axis=-1); x.mean(); x.mean(axis=(1, 2)); x.sum(axis=())
x.max(); x.max(axis=1); np.amin(x, (0, -1), keepdims=True); x.prod(axis=1); (x * (c > 0.4)).prod(axis=-1); x.var()
x.var(axis=1, ddof=1); x.std(axis=(0, 1), keepdims=True); np.linalg.norm(x); np.linalg.norm(x, axis=1, keepdims=True)
np.linalg.norm(x - 0.5, 1, -1); np.linalg.norm(v, np.inf); x.cumsum(); np.cumsum(x, axis=1); np.diff(x, axis=1)
np.logaddexp.reduce(x); np.logaddexp.reduce(x, axis=-1, keepdims=True)
np.trace(m); np.diag(m); np.diag(v); np.sort(x, axis=1); np.sort(x, axis=None)
x.reshape(6, -1); x.reshape((4, 6)); np.reshape(x.T, -1); x.ravel(); x.flatten(); x.T; x.transpose(1, 2, 0)
x.transpose(); x.transpose((-1, 0, 1)); np.moveaxis(x, 0, -1); np.expand_dims(x, (0, 2)); x[:1].squeeze(0)
np.broadcast_to(m[:, :1], (2, 3, 5)); np.flip(x, 1); np.flip(x); np.roll(x, 1, axis=2); np.roll(x, (1, -2), (1, 2))
np.roll(x, 5); x[1]; x[..., ::-2]; x[:, None, 1:]; x[0, 1, 2]; x[[0, 0, 1]]; x[:, [2, 2], [1, 1]]; x[x > 0.5]
x[0] * x[0] + x[1] + x.sum(0) + x[[1, 1]]; x.sum()[None] + x.sum()[...]; x[np.arange(2), x[:, :, 0].argmax(axis=1)]
np.take(x, [0, 0, 2], axis=1); np.take_along_axis(x, np.argsort(c, 1), 1); x.repeat(2, axis=1); np.tile(m, (2, 1, 2))
np.repeat(v, [1, 0, 2, 3]); np.delete(x, 1, 1); np.rot90(x); sliding_window_view(x, 2, axis=2)
np.concatenate([x, c, x[:, :1]], axis=1); np.concatenate((x, m), axis=None); np.concatenate(x, -1); np.stack([x, c], -1)
np.stack([v[0], v[1]]); np.hstack([m, m]); np.hstack([v, v[0]]); np.vstack([m, v]); np.split(x, 2, axis=-1)[1]
np.split(x, [1, 1, 3], axis=2)[2]; np.array_split(x, 2, axis=1)[0]; np.pad(x, 1); np.pad(m, ((0, 1), (2, 0)))
np.pad(m, (1, 2), constant_values=3); np.pad(x, 2, mode="reflect"); np.pad(m, 1, "edge"); np.pad(v, (3, 0), "wrap")
np.pad(x, {1: 2, -1: (0, 1)}); np.pad(m, {0: 1}, "edge"); np.var(x, 1, correction=1)
x.reshape(-1, copy=False); np.reshape(x, (4, 6), copy=True); np.sort(x, stable=True); np.sort(x, 1, descending=True)
np.std(x, correction=2)
"""
CASES = [each.strip() for line in EXPRESSIONS.strip().splitlines() for each in line.split(";")]
CASES += [f"np.{f.__name__}({['x', 'x, v + 0.05'][f.nin - 1]}{' + 1' * (f is np.arccosh)})" for f in ELEMENTWISE]


def function_of(expression):
    def f(x):
        constant = np.flip(X).astype(x.dtype)
        return eval(expression, globals() | {"x": x, "m": x[0], "v": x[1, 0], "c": constant})

    return f


def slopes(f, x, step=1e-6):
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + nudge) - f(x - nudge)) / (2 * step) for nudge in nudges], x.shape)


@pytest.mark.parametrize("expression", CASES)
def test_values_and_gradients(expression):
    f = function_of(expression)
    weights = np.random.default_rng(1).standard_normal(np.shape(f(X)))
    expected = slopes(lambda x: (f(x) * weights).sum(), X)
    for dtype, tolerance in [(np.float64, 1e-6), (np.float32, 1e-4)]:
        x = X.astype(dtype)
        x.flags.writeable = False
        with Tape() as tape:
            y = stop_gradient(f(tape.watch(x)))
        np.testing.assert_allclose(y, f(x), rtol=tolerance, strict=True)
        found = grad(lambda x: (f(x) * weights.astype(x.dtype)).sum())(x)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("expression", CASES)
def test_second_derivatives(expression):
    f, direction = function_of(expression), np.flip(X, 1)
    first = grad(lambda x: np.sin(f(x)).sum())
    expected = (first(X + 1e-6 * direction) - first(X - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(grad(lambda x: (first(x) * direction).sum())(X), expected, rtol=1e-4, atol=1e-5)


def test_an_inner_gradient_treats_the_outer_variable_as_a_constant():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: grad(lambda y: x * y)(2.0))(3.0) == 1
    assert grad(lambda x: grad(lambda y: x * x)(2.0))(3.0) == 0


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.maximum(x, 0), [0], [0.5]),
        (lambda x: np.minimum(x, x), [2], [1]),
        (abs, [0], [0]),
        (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (np.max, [1, 3, 3], [0, 0.5, 0.5]),
        (np.linalg.norm, [0, 0], [0, 0]),
        (np.std, [2, 2], [0, 0]),
        (lambda x: x**0 + x**1 + x**2, [0], [1]),
        (lambda x: (x * x).sum() ** 0.5, [0, 0], [0, 0]),
        (lambda x: (1e3 * (x * x).sum()) ** np.float32(0.01), [0, 0], [0, 0]),
        (lambda x: (x * x) ** np.array([0.25, 0.5, 1, 0.5]), [0, 0, 0, -3], [0, 0, 0, -1]),
        (lambda x: np.cbrt(x**4), [0, 1], [0, 4 / 3]),
        (lambda x: 0**x, [2], [0]),
        (np.prod, [0, 2, 3], [6, 0, 0]),
        (lambda x: 1 / (1 + np.exp(-x)), [-1000, 0, 1000], [0, 0.25, 0]),
        (lambda x: np.logaddexp(x, 0), [-1000, 0, 1000], [0, 0.5, 1]),
        (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), [-1000, 0, 1000], [0, 0.5, 1]),
        (lambda x: x * np.tanh(np.log1p(np.exp(x))), [-1000, 1000], [0, 1]),
        (lambda x: np.where(x > 0, x, np.expm1(x)), [-1000, 1000], [0, 1]),
        (lambda x: np.log(np.exp(x - x.max()).sum()) + x.max(), [1000, 1000, -np.inf], [0.5, 0.5, 0]),
        (lambda x: np.exp(np.where([True, False], x, -np.inf)), [0, 0], [1, 0]),
        (lambda x: x / np.maximum(np.sqrt((x * x).sum()), 0.5), [0, 0], [2, 2]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kinks_and_extremes(f, x, expected, dtype):
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(grad(lambda x: f(x).sum())(np.array(x, dtype)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("np.asarray(x)", "np.asarray"),
        ("np.array([x, x])", "np.array"),
        ("np.sum([x, x], axis=0)", "np.array"),
        ("x * [x[0, 0], 1]", "np.array"),
        ("plain.dot(x)", "np.asarray"),
        ("float(x.sum())", r"float\(\)"),
        ("math.exp(x.sum())", "math"),
        ("x.sum().item()", r"\.item"),
        ("x.tolist()", r"\.tolist"),
        ("x.sort()", r"\.sort"),
        ("np.linalg.inv(x)", "inv"),
        ("np.fft.fft(x)", "fft"),
        ("np.gcd(x, x)", "gcd"),
        ("np.add.at(plain, [0], x[0])", r"add\.at"),
        ("np.exp(x, where=x > 0)", "where="),
        ("x.sum(where=x > 0)", "np.sum with where="),
        ("np.var(x, mean=x)", "np.var with mean="),
        ("x.std(0, float)", "np.std with dtype="),
        ("np.diag(x, 1)", "np.diag with k="),
        ("np.pad(x, 1, 'mean')", "np.pad with mode='mean'"),
        ("np.take(x, [0], out=plain[0, :1])", "np.take with out="),
        ("x.flatten('F')", "flatten with order="),
        ("x.astype(float, order='F')", "astype with order="),
        ("np.logaddexp.reduce(x, initial=0)", "np.logaddexp.reduce with initial="),
        ("x.astype(complex)", "complex"),
        ("np.full_like(x, x.sum())", "full_like"),
        ("np.einsum('ii->i', x)", "einsum"),
        ("copy.deepcopy(x)", "copy"),
        ("y = x * 2; y[0] = 0", "Assignment"),
        ("plain[:] = x", "assignment"),
        ("plain[0] = x[0]", "assignment"),
        ("plain += x", "plain array in place"),
        ("x += 1", "in place"),
        ("y = x * 2; view = y[0]; y += 1; view * 2", "in place"),
        ("y = x * 2; view = y.T; view *= 2; y > 0", "in place"),
        ("y = x * 2; y[0] += 1; y.sum()", "Assignment"),
        ("y = x[0]; y += 1", "in place"),
    ],
)
def test_what_would_lose_a_gradient_is_named(code, named):
    with pytest.raises(NotDifferentiable, match=named):
        grad(lambda x: exec(code, {"np": np, "math": math, "copy": copy, "x": x, "plain": np.ones((2, 2))}))(np.eye(2))


@pytest.mark.parametrize("x", [np.float32(0), np.float64(0), np.float64(4)])
def test_half_a_power_has_the_slope_of_a_square_root(x):
    assert grad(lambda x: x**0.5)(x) == grad(np.sqrt)(x)


def test_a_reshaped_copy_may_change_by_itself():
    def f(x):
        copied = x.reshape(-1, copy=True)
        copied *= 2
        return copied.sum() + x.sum()

    assert grad(f)([[1, 1]]).tolist() == [[3, 3]]


LAZY = """
import numpy as np
import minidl as md

class Cube(md.Layer):
    traceable = rowwise = True

    def forward(self, x, ctx):
        return x * x * x.var(axis=1, keepdims=True)

x = np.random.default_rng(0).random((8, 3, 3, 1), np.float32)
model = md.Sequential([md.Conv2D(2, 2), md.Flatten(), Cube(), md.Dense(1)], seed=0)
model.fit(x, x[:, 0, 0], loss=md.MeanSquaredError(), optimizer=md.SGD(0.1), verbose=False)
print(model.predict(x).tolist())
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")
def test_lazy_imports_change_nothing(backend):
    def output(*flags):
        done = subprocess.run([sys.executable, *flags, "-c", LAZY], capture_output=True, text=True)
        assert done.returncode == 0 and "NumPy" not in done.stderr, done.stderr
        return done.stdout

    assert output("-X", "lazy_imports=all") == output()


def test_assigning_one_element_is_refused():
    def f(x):
        np.zeros(2)[0] = x.sum()

    with pytest.raises((NotDifferentiable, ValueError)) as caught:  # NumPy wraps the error in one of its own
        grad(f)(np.ones(2))
    assert "assignment" in str(caught.value.__cause__ or caught.value)


def test_updating_in_place_is_seen_under_every_name():
    def f(x):
        y = other = np.exp(x)
        y *= x
        y += 1
        return other.sum()

    np.testing.assert_allclose(grad(f)(X), slopes(f, X), rtol=1e-6)


def test_updating_a_scalar_makes_a_new_one():
    def f(x):
        total = first = x[0]
        total += x[1]
        return total * first

    assert grad(f)([1, 2]).tolist() == [4, 1]


def test_a_constant_may_change_after_its_use():
    def f(x):
        factor, index, total = np.ones(2), np.array([0]), 0
        for _ in range(2):
            total += (x * factor)[index].sum()
            factor *= 3
            index += 1
        return total

    assert grad(f)([1, 1]).tolist() == [1, 3]


def test_a_box_from_an_earlier_call_is_refused():
    kept = []
    grad(lambda x: kept.append(x) or x)(1.0)
    with pytest.raises(NotDifferentiable, match="kept from another call"):
        grad(lambda x: x * kept[0])(1.0)
    assert copy.deepcopy(kept) == [1.0]


def test_grad_takes_lists_and_further_arguments_and_wants_one_number():
    assert grad(lambda x, a, b=1: (a * b * x).sum())([1, 2], 3, b=2).tolist() == [6, 6]
    assert grad(lambda x: 5)([1.0, 2.0]).tolist() == [0, 0]
    assert grad(np.sum)([1.0]).flags.writeable
    with pytest.raises(ValueError, match="one number"):
        grad(np.exp)([1.0, 2.0])


def test_a_long_loop_takes_memory_in_proportion():
    def peak(steps):
        def f(x):
            state = 0 * x[0]
            for row in x:
                state = np.tanh(state @ mixing.T + row)
            return state.sum()

        with traced() as memory:
            assert grad(f)(np.ones((steps, 100)))[-1].all()
        return memory.peak

    mixing = np.eye(100) / 2
    assert peak(2500) < 2500 * 10_000  # a copy of the matrix, or of x, for each step would be 80 kB or more


def test_nothing_waits_for_the_garbage_collector():
    def f(x):
        y = np.concatenate([np.exp(x)[0], x.max(axis=0)])
        seen.append(weakref.ref(y.tape))
        return y.sum()

    seen = []
    gc.disable()
    try:
        grad(f)(X)
        assert seen[0]() is None
    finally:
        gc.enable()


def test_a_rule_runs_only_for_what_is_wanted():
    with Tape() as tape:
        x, w = tape.watch(X), tape.watch(X)
        y = tape.record(X, (), [(x.step, lambda *_: pytest.fail("x is not wanted"))]) * w
    assert isinstance(y, Box)
    np.testing.assert_array_equal(tape.backward([(y, np.ones_like(X))], [w])[0], X)


def test_threads_do_not_meet():
    f = grad(lambda x: sum(np.sin(x * k).sum() for k in range(200)))
    inputs = [X * scale for scale in range(8)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(f, inputs)), [f(x) for x in inputs])
