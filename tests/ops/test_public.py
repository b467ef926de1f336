import math

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.autodiff import grad


def test_erf_is_right_to_rounding(backend):
    x = np.concatenate([np.linspace(-6, 6, 20_001), np.geomspace(1e-30, 1e30, 200), [np.inf, -np.inf, np.nan]])
    for dtype, tolerance in (np.float32, 4e-7), (np.float64, 0):
        found = ops.erf(x.astype(dtype))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, [*map(math.erf, x.astype(dtype))], rtol=tolerance)
        assert found[-3:-1].tolist() == [1, -1]
        assert np.nanmax(abs(found)) == 1


@pytest.mark.parametrize("function", [ops.sigmoid, ops.erf])
def test_far_from_zero_the_derivatives_are_zero(function, backend):
    for x in np.float32([-1e4, -200, 200, 1e4]):
        assert grad(function)(x) == grad(grad(function))(x) == 0


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_along_any_axis(axis):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    np.testing.assert_allclose(ops.softmax(x + 1000, axis), expected)
    np.testing.assert_allclose(ops.log_softmax(x + 1000, axis), np.log(expected))


def test_a_masked_score_has_no_gradient():
    assert grad(lambda x: ops.log_softmax(x)[0])(np.array([1, 1, -np.inf])).tolist() == [0.5, -0.5, 0]


@pytest.mark.parametrize("kind", [np.uint8, int, np.float32, float])
@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 2, 2), (0, 3)])
def test_rows_by_id(kind, shape, backend):
    rng = np.random.default_rng(0)
    x, ids = rng.integers(-9, 9, shape).astype(np.float32, order="F"), rng.integers(0, 4, shape[0])
    sums = ops.segment_sum(x, ids.astype(kind), 5)
    np.testing.assert_array_equal(sums, [x[ids == i].sum(axis=0) for i in range(5)], strict=True)
    np.testing.assert_array_equal(ops.take_rows(sums, ids.astype(kind)), sums[ids], strict=True)


@pytest.mark.parametrize("wrong", [-1, 3, 0.5, np.nan, np.inf])
def test_a_wrong_id_is_named(wrong, backend):
    x = np.ones((3, 2), np.float32)
    for function in lambda x: ops.take_rows(x, [0, wrong]), lambda x: ops.segment_sum(x, [0, wrong, 1], 3):
        for call in function, grad(function):
            with pytest.raises(ValueError, match=f"from 0 to 2, but got {wrong}"):
                call(x)


def test_other_mistakes_with_ids():
    with pytest.raises(ValueError, match="an id for each row"):
        ops.segment_sum(np.ones((3, 2)), [0, 1], 2)
    with pytest.raises(ValueError, match="count"):
        ops.segment_sum(np.ones(2), [0, 0], 1.5)
    with pytest.raises(ValueError, match="these are bool"):
        ops.take_rows(np.ones(2), [True, False])


class Passing(md.Layer):
    """Each row is a node: the id of the node that it listens to, then its features."""

    traceable = True

    def __init__(self):
        self.message = md.Dense(2)

    def read(self, x, ids):
        return ops.take_rows(x, ids)

    def forward(self, x, ctx):
        ids, messages = x[:, 0], ops.erf(self.message(x[:, 1:], ctx))
        return ops.softmax(self.read(messages, ids) + ops.sigmoid(ops.segment_sum(messages, ids, len(x))))


class Indexing(Passing):
    def read(self, x, ids):
        return x[ids.astype(int)]


def test_a_graph_whose_edges_are_an_input(backend, capsys):
    x, y = np.array([[2, 0.5], [2, -1], [0, 2]]), np.eye(3, 2)
    settings = {"loss": md.MeanSquaredError(), "epochs": 3, "batch_size": None, "shuffle": False, "verbose": False}
    model, other = md.Sequential([Passing()], seed=0), md.Sequential([Indexing()], seed=0)
    model.fit(x, y, optimizer=md.SGD(1.0), **settings)
    assert "NumPy" not in "".join(capsys.readouterr())
    other.fit(x, y, optimizer=md.SGD(1.0), **settings)
    assert ("NumPy" in "".join(capsys.readouterr())) == (backend == "numba")
    np.testing.assert_allclose(model.predict(x), other.predict(x), atol=1e-6)
    with pytest.raises(ValueError, match="from 0 to 2, but got 3"):
        model.fit(np.add(x, [1, 0]), y, optimizer=md.SGD(1.0), **settings)
