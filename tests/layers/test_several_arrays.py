"""The layers that take or give a tuple of arrays."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import TAKE_TUPLES, assert_close, in_float32, randomize, tuple_cases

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
    md.check_gradients(case.model, case.x, training=case.training, seed=case.seed)


@pytest.mark.parametrize("cls", TAKE_TUPLES)
@examples(6)
@given(data=st.data())
def test_layer_learns_in_float32_as_in_float64(cls, backend, data):
    case = data.draw(tuple_cases(cls))
    branches = [[md.Select(i), md.Dense(array.shape[-1])] for i, array in enumerate(case.x)]
    if cls is md.CrossAttention and len(branches) == 3:
        branches[2].pop()  # it stays a mask
    layers = [md.Parallel(branches, merge=None), case.model]
    exact = md.Sequential(layers, input_shape=trees.row_shapes(case.x), dtype="float64", seed=0)
    rounded, y = in_float32(exact), trees.mapped(np.ones_like, exact.predict(case.x))
    assert trees.row_shapes(y) == case.model.output_shape(trees.row_shapes(case.x))
    for model in exact, rounded:
        loss = trees.mapped(lambda _: md.MeanSquaredError(), y)
        model.fit(case.x, y, loss=loss, optimizer=md.SGD(0.1), verbose=False)
    assert_close(rounded.get_weights(), exact.get_weights(), 2e-5)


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
