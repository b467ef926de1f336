"""The layers that take or give a tuple of arrays."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import TAKE_TUPLES, assert_close, both_passes, randomize, tuple_cases

import minidl as md
from minidl.support import trees


def built(layer, x):
    rng = np.random.default_rng(0)
    layer.prepare(trees.row_shapes(x), rng, np.float64)
    randomize(layer, rng)
    return lambda x: layer.forward(x, md.Context())


@pytest.mark.parametrize("cls", TAKE_TUPLES)
@examples(20)
@given(data=st.data())
def test_layer_matches_central_differences(cls, data):
    case = data.draw(tuple_cases(cls))
    layer, rng = case.model, np.random.default_rng(case.seed)
    y, upstream, (x_grads, *grads) = both_passes(layer, case.x, case.training, case.seed)
    assert trees.row_shapes(y) == layer.output_shape(trees.row_shapes(case.x))
    for array, grad in zip([*case.x, *(each.value for each in layer.parameters())], [*x_grads, *grads], strict=True):
        start, move, totals = array.copy(), 1e-6 * rng.standard_normal(array.shape), []
        for moved in start + move, start - move:
            array[...] = moved
            y = layer.forward(case.x, md.Context(case.training, case.seed))
            totals.append(sum(trees.leaves(trees.mapped(np.vdot, y, upstream))))
        array[...] = start
        assert np.vdot(grad, move) == pytest.approx((totals[0] - totals[1]) / 2, rel=1e-5, abs=1e-12)


def test_padding_of_a_memory_changes_nothing():
    x, memory = np.random.default_rng(0).standard_normal((2, 3, 5, 4))
    real = np.array([[1, 1, 0, 0, 0], [0, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
    layer = md.CrossAttention(2)
    run = built(layer, (x, memory))
    y = run((x, memory, real))
    assert_close([y[:1], y[1:2]], [run((x[:1], memory[:1, :2])), run((x[1:2], memory[1:2, 1:]))], 1e-14)
    np.testing.assert_array_equal(y[2], np.tile(layer.output_bias.value, (5, 1)))


@pytest.mark.parametrize("cls", [md.RNN, md.GRU, md.LSTM])
def test_a_returned_state_continues_the_sequence(cls):
    x = np.random.default_rng(0).standard_normal((2, 7, 3))
    run = built(cls(4, return_sequences=True, return_state=True), x)
    (whole, *last), (start, *middle) = run(x), run(x[:, :3])
    end, *state = run((x[:, 3:], *middle))
    assert_close([np.concatenate([start, end], axis=1), *state], [whole, *last], 1e-14)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (md.CrossAttention(2), (5, 4), r"\(x, memory\) or \(x, memory, real\)"),
        (md.CrossAttention(2), {"x": (5, 4), "memory": (5, 4)}, "takes a tuple"),
        (md.CrossAttention(2), ((5, 4), (4,)), r"\(n, steps, features\)"),
        (md.CrossAttention(2), ((5, 4), (3, 4), (5,)), r"shape \(n, 3\)"),
        (md.CrossAttention(3), ((5, 4), (3, 4)), "divides 4"),
        (md.LSTM(3), ((5, 4), (3,)), r"\(x, h, c\)"),
        (md.GRU(3), ((5, 4), (4,)), r"\(x, h\) with a starting state of shape \(n, 3\)"),
    ],
    ids=str,
)
def test_refusals(layer, shapes, message):
    with pytest.raises(ValueError, match=message):
        layer.prepare(shapes, np.random.default_rng(0))
