"""The rules of each function of `minidl.ops`, against finite differences and then compiled."""

import numpy as np
import pytest

from minidl import ops
from minidl.autodiff import grad

SIZE, STRIDE, IMAGES, POOLED, KERNEL = (3, 2), (2, 1), (2, 6, 4, 2), (2, 2, 3, 2), (3, 2, 2, 2)
IDS = np.array([[2, 0], [2, 3]], np.float32)


def unpooled(g, x):
    return ops.max_pool_grad(g, x, ops.max_pool(x, SIZE, STRIDE), SIZE, STRIDE)


def joined(arrays):
    return np.concatenate([each.reshape(-1) for each in arrays])


def spread_out(x, kernel, filters):
    return joined(ops.conv2d(x, kernel, np.ones(filters, np.float32), (2, 1), (3, 2)))


CASES = {
    "sigmoid": (ops.sigmoid, (3, 4)),
    "erf": (ops.erf, (3, 4)),
    "softmax": (ops.softmax, (3, 4)),
    "log_softmax": (lambda x: ops.log_softmax(x, axis=0), (3, 2, 2)),
    "take_rows": (lambda x: ops.take_rows(x, IDS), (5, 2, 3)),
    "segment_sum": (lambda x: ops.segment_sum(x, IDS, count=5), (2, 2)),
    "conv2d": (lambda x, kernel, bias: joined(ops.conv2d(x, kernel, bias, STRIDE)), IMAGES, KERNEL, (2,)),
    "conv2d, depthwise": (lambda x, kernel: spread_out(x, kernel, 4), (2, 6, 5, 2), (2, 3, 1, 4)),
    "conv2d, in groups": (lambda x, kernel: spread_out(x, kernel, 2), (2, 6, 5, 4), (2, 3, 2, 2)),
    "conv2d_input_grad": (lambda g, kernel: ops.conv2d_input_grad(g, kernel, IMAGES, STRIDE), POOLED, KERNEL),
    "conv2d_weight_grads": (lambda x, g: joined(ops.conv2d_weight_grads(x, g, KERNEL, STRIDE)), IMAGES, POOLED),
    "max_pool": (lambda x: ops.max_pool(x, SIZE, STRIDE), IMAGES),
    "max_pool_grad": (unpooled, POOLED, IMAGES),
    "avg_pool": (lambda x: ops.avg_pool(x, SIZE, STRIDE), IMAGES),
    "avg_pool_grad": (lambda g: ops.avg_pool_grad(g, IMAGES, SIZE, STRIDE), POOLED),
    "pad": (lambda x: ops.pad(x, ((1, 0), (2, 1)), 0.5), IMAGES),
    "shift": (lambda x: ops.shift(x, np.array([[1, -2], [0, 1]], np.float32)), IMAGES),
}


def derivative(name, order):
    """The case as one number, or the squared length of its gradient, and so on; and a point to take it at."""
    function, *shapes = CASES[name]
    ends = np.cumsum([0, *map(np.prod, shapes)]).tolist()

    def number(flat):
        y = function(*[flat[a:b].reshape(shape) for a, b, shape in zip(ends, ends[1:], shapes, strict=False)])
        return (np.tanh(y / 4) * np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)).sum()

    def penalty(f):
        return lambda flat: np.square(grad(f)(flat)).sum()

    for _ in range(order - 1):
        number = penalty(number)
    return number, np.random.default_rng(0).normal(size=ends[-1])


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name, order):
    number, point = derivative(name, order)
    gradient = grad(number)(point)
    assert gradient.any()
    for step in 1e-6 * np.random.default_rng(1).normal(size=(3, len(point))):
        assert gradient @ step == pytest.approx((number(point + step) - number(point - step)) / 2, rel=1e-5, abs=0)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_in_float32_and_on_symbols(name, backend):
    number, point = derivative(name, 2)
    expected, single = grad(number)(point), point.astype(np.float32)
    found = [grad(number)(single)]
    if backend == "numba":
        from minidl.fast import Tape

        tape = Tape()
        found.append(np.empty(tape.result(grad(number)(tape.argument(point.shape))), np.float32))
        tape.finish()
        tape.run([single, found[-1]])
    for each in found:
        assert each.dtype == np.float32
        np.testing.assert_allclose(each, expected, atol=2e-5 * abs(expected).max())


def test_at_a_tie_both_derivatives_of_a_maximum_use_the_first_place():
    def cubed(x):
        return (ops.max_pool(x, (2, 2), (2, 2)) ** 3).sum()

    weights = np.arange(1.0, 5).reshape(1, 2, 2, 1)
    assert grad(lambda x: (grad(cubed)(x) * weights).sum())(np.ones_like(weights)).ravel().tolist() == [6, 0, 0, 0]
