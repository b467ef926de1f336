"""Padding changes no output or gradient, and a causal model never looks ahead."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given, reject
from strategies import SEEDS, assert_close, fitted, in_float32, sequence_stacks

import minidl as md
from minidl import (
    GRU,
    LSTM,
    BatchNorm,
    Conv1D,
    Dense,
    Embedding,
    Flatten,
    GlobalAvgPool1D,
    Parallel,
    QuadraticCost,
    Residual,
    Select,
    SelfAttention,
    Sequential,
)

STEPS = 9
TOKENS = np.array([[3, 1, 2, 0, 0], [0, 0, 4, 4, 1], [0, 2, 0, 0, 0]])


def text(width=4):
    return Embedding(6, width, padding=0)


def padded_rows(rng, rows):
    x = np.zeros((rows, STEPS))
    for row in x:
        length = rng.integers(1, STEPS + 1)
        start = rng.choice([0, STEPS - length, rng.integers(STEPS - length + 1)])
        row[start : start + length] = rng.integers(1, 6, length)
    return x


def takes(model, row):
    try:
        return bool(model.output_shape(row[row > 0].shape))
    except ValueError:  # too short for a window
        return False


def assert_as_if_unpadded(model, x, tolerance=1e-10, exact=None):
    """Each row goes through the float64 model by itself, with no padding and with nothing that knows of any."""
    plain, y = (exact or model).copy(), np.random.default_rng(0).standard_normal((len(x), 2))
    for layer in plain.walk():
        if isinstance(layer, Embedding):
            vars(layer)["padding"] = None
    outputs = []
    for row, target in zip(x, y, strict=True):
        ctx = plain.context()
        outputs.append(plain.forward(row[row > 0][None], ctx)[0])
        plain.backward((outputs[-1] - target)[None] / len(x), ctx)
    expected = [np.array(outputs), *(parameter.grad for parameter in plain.parameters())]
    assert_close([model.predict(x), *model.gradients(x, y, loss=QuadraticCost())], expected, tolerance)


@examples(60)
@given(layers=sequence_stacks(summarised=True), seed=SEEDS)
def test_padding_changes_no_output_or_gradient(backend, layers, seed):
    rng = np.random.default_rng(seed)
    model = fitted([text(), *layers, Dense(2)], (STEPS,), rng) or reject()
    x = np.array([row for row in padded_rows(rng, 6) if takes(model, row)] or reject())
    if backend == "numpy":  # float64 is the same on both
        assert_as_if_unpadded(model, x)
    assert_as_if_unpadded(in_float32(model), x, 1e-4, exact=model)


@examples(30)
@given(layers=sequence_stacks(keeps_steps=True), seed=SEEDS)
def test_each_real_step_keeps_its_place_and_its_output(layers, seed):
    rng = np.random.default_rng(seed)
    model, x = fitted([text(), *layers], (STEPS,), rng) or reject(), padded_rows(rng, 4)
    for row, outputs in zip(x, model.predict(x), strict=True):
        assert_close([outputs[row > 0]], model.predict(row[row > 0][None]), 1e-10)


@examples(8)
@given(layers=sequence_stacks(), seed=SEEDS)
def test_gradients_are_right_at_padded_steps_too(layers, seed):
    rng = np.random.default_rng(seed)
    model = fitted([text(), *layers], (STEPS,), rng) or reject()
    md.check_gradients(model, [*padded_rows(rng, 2), np.zeros(STEPS)], seed=seed)


@examples(30)
@given(layers=sequence_stacks(causal=True), seed=SEEDS)
def test_a_causal_model_never_depends_on_later_steps(backend, layers, seed):
    rng = np.random.default_rng(seed)
    first = Embedding(6, 4, padding=[0, None][seed % 2])
    model = in_float32(fitted([first, *layers], (STEPS,), rng) or reject())
    x, known = rng.integers(1, 6, (3, STEPS)), rng.integers(1, STEPS)
    x[0, :3] = 0
    other = np.concatenate([x[:, :known], rng.integers(1, 6, (3, STEPS - known))], axis=1)
    outputs = model.predict(x)[:, :known]
    np.testing.assert_array_equal(model.predict(other)[:, :known], outputs)
    assert_close([model.predict(x[:, :known])], [outputs], 2e-5)


@pytest.mark.parametrize("last", [GlobalAvgPool1D, lambda: LSTM(3), lambda: GRU(3, reverse=True)])
def test_a_row_of_nothing_but_padding_gives_zeros_and_no_gradient(backend, last):
    middle = [md.PositionEmbedding(5), SelfAttention(2), Conv1D(4, 2, padding=1), md.MaxPool1D(2, padding="same")]
    model, x = Sequential([text(), *middle, last()], seed=0), np.zeros((2, 5))
    assert not (outputs := model.predict(x)).any()
    assert not any(grad.any() for grad in model.gradients(x, outputs + 1, loss=QuadraticCost()))


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_or_nested_start_still_hands_on_the_padding(backend, frozen):
    start = Sequential([text(), BatchNorm(lr_scale=0)], dtype="float64")
    model = Sequential([start, SelfAttention(1), GRU(2)], input_shape=5, dtype="float64", seed=0)
    for layer in model.layers[:frozen]:
        layer.lr_scale = 0
    twin = in_float32(model)
    outputs = np.array([model.predict(row[row > 0][None])[0] for row in TOKENS])
    assert_close([twin.predict(TOKENS), twin.activations(TOKENS)[-1]], [outputs, outputs], 1e-5)
    history = twin.fit(TOKENS, outputs, loss=QuadraticCost(), optimizer=md.SGD(0.1), verbose=False)
    assert history["loss"][0] < 1e-10


def test_a_context_that_is_used_again_forgets_the_earlier_padding():
    model = Sequential([Parallel([text(), Embedding(6, 2)]), SelfAttention(1)], input_shape=5, dtype="float64")
    ctx = model.context()
    for x in (TOKENS, TOKENS[::-1], TOKENS[:2, :4]):
        assert_close([model.forward(x, ctx)], [model.predict(x)], 1e-12)


class Doubled(md.Layer):
    def forward(self, x, ctx):
        return 2 * x

    def backward(self, grad, ctx):
        return 2 * grad


class Promised(Doubled):
    stepwise = True


class Total(md.Layer):
    stepwise, return_sequences = True, False

    def forward(self, x, ctx):
        return (x if ctx.real_steps is None else x * ctx.real_steps).sum(axis=1)


class Centred(LSTM):
    def forward(self, x, ctx):
        return super().forward(x - x.mean(axis=1, keepdims=True), ctx)


class Squeezed(md.Layer):
    stepwise = True

    def forward(self, x, ctx):
        return x[..., 0]


def test_steps_that_lose_their_axis_of_features_are_refused(backend):
    with pytest.raises(ValueError, match=r"Squeezed gives rows.*padded steps would count"):
        Sequential([text(), Squeezed()]).evaluate(TOKENS, TOKENS, loss=md.Huber())


class Holder(md.Layer):
    def __init__(self, inner):
        self.inner = inner

    def build(self, input_shape, rng):
        self.inner.prepare(input_shape, rng)

    def forward(self, x, ctx):
        return self.inner.forward(x, ctx.child(0, self.inner))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [text(), Flatten()], "Flatten would.*GlobalAvgPool1D"),
        (lambda: [Sequential([text()]), Residual([Dense(4), BatchNorm()])], "BatchNorm would.*LayerNorm"),
        (lambda: [text(), md.Standardize()], "Standardize would"),
        (lambda: [text(), Select(1, axis=1)], "Select would"),
        (lambda: [text(), Select(0)], "Select would"),
        (lambda: [text(), Parallel([[], Doubled()])], "Doubled would.*stepwise = True"),
        (lambda: [text(), Centred(2)], "Centred would"),
        (lambda: [Holder(text()), Flatten()], "Flatten would"),
        (lambda: [Parallel([text(), [Embedding(6, 2), Conv1D(2, 3, padding="same")]])], "after the branches"),
        (lambda: [Parallel([text(), [Embedding(6, 2), BatchNorm()]])], "BatchNorm would"),
        (lambda: [md.Reshape((1, 5)), text()], "one sequence in each row"),
    ],
)
def test_a_layer_that_would_read_padding_is_refused_when_the_model_is_built(layers, message):
    with pytest.raises(ValueError, match=message):
        Sequential(layers(), input_shape=5)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [text(), Promised(), Select(slice(1, 3)), GRU(2), BatchNorm(), Flatten(), Doubled()],
        lambda: [Parallel([text(), [Embedding(6, 2), Dense(2)]]), LSTM(2)],
        lambda: [text(), Dense(2, bias_init="ones"), Parallel([Total(), GRU(2)]), BatchNorm()],
        lambda: [Holder(text()), LSTM(2)],
        lambda: [Holder(Sequential([text(), LSTM(2)], dtype="float64"))],
    ],
)
def test_what_keeps_the_promise_is_accepted(layers):
    model = Sequential(layers(), input_shape=5, dtype="float64")
    assert_close(model.predict(TOKENS), [model.predict(row[row > 0][None])[0] for row in TOKENS], 1e-12)


def test_a_large_prediction_is_not_cut_in_two_where_the_padding_would_be_lost():
    model = Sequential([text(), Promised(), GRU(2)], input_shape=5, seed=0)
    x = np.tile(TOKENS, (20_000, 1))
    assert_close([model.predict(x)[:3]], [model.predict(TOKENS)], 1e-6)


def test_batch_norm_that_is_thawed_later_is_refused_before_it_learns(backend):
    model = Sequential([text(), BatchNorm(lr_scale=0), GRU(2)], input_shape=5)
    model[1].lr_scale, before = 1, model.get_weights()
    with pytest.raises(ValueError, match=r"BatchNorm would.*LayerNorm"):
        model.fit(TOKENS, np.zeros((3, 2)), loss=QuadraticCost(), optimizer=md.SGD(0.1), verbose=False)
    assert_close(model.get_weights(), before, 0)


def test_padding_cannot_be_turned_on_behind_the_check():
    model = Sequential([Embedding(6, 2), Flatten()], input_shape=5)
    with pytest.raises(ValueError, match="padding cannot change"):
        model[0].padding = 0


def test_padding_between_tokens_is_refused(backend):
    with pytest.raises(ValueError, match="Move the padding to an end"):
        Sequential([text(), GRU(2)]).predict([[1, 2, 3], [1, 0, 3]])
