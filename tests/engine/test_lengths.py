"""A recording costs the same at any number of steps, and small calls of many lengths share a few."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import minidl as md

fast = pytest.importorskip("minidl.fast", exc_type=ImportError)


@pytest.fixture
def tapes(monkeypatch):
    """Every tape that is finished during the test."""
    monkeypatch.setenv("MINIDL_BACKEND", "numba")
    finished, finish = [], fast.Tape.finish
    monkeypatch.setattr(fast.Tape, "finish", lambda tape: (finish(tape), finished.append(tape)))
    return finished


def block(**options):
    return [md.PositionEmbedding(45), md.Residual([md.LayerNorm(), md.SelfAttention(2, **options)]), md.GELU()]


class Holder(md.Layer):
    rowwise = traceable = True

    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, ctx):
        return 2 * self.inner(x, ctx)


BODIES = {
    "lstm": lambda: [md.LSTM(5)],
    "both ways": lambda: [
        md.Parallel([md.GRU(3, return_sequences=True), md.RNN(4, return_sequences=True, reverse=True)])
    ],
    "encoder": lambda: [*block(), md.GlobalAvgPool1D()],
    "decoder": lambda: block(causal=True, rotary=100),
    "dropout": lambda: [md.Dropout(0.3), *block(dropout=0.2), md.Select(-1, axis=1), md.Dropout(0.1)],
    "windows": lambda: [md.Conv1D(4, 3, stride=2, padding="same"), md.Conv1D(4, 2), md.MaxPool1D(2)],
    "windows and dropout": lambda: [md.Conv1D(4, 3), md.Dropout(0.3), md.GlobalAvgPool1D()],
    "in a layer of one's own": lambda: [Holder(md.LSTM(5, reverse=True))],
}
INPUTS = {"features": None, "ids": {}, "padded ids": {"padding": 6}}


def batches_for(model, inputs, lengths):
    rng = np.random.default_rng(0)
    for steps in lengths:
        x = rng.normal(size=(5, steps, 4)) if inputs == "features" else rng.integers(0, 6, (5, steps), np.uint8)
        if inputs == "padded ids":
            x[0, :2] = x[1, -3:] = 6
        labels = rng.integers(0, 3, model.predict(x).shape[:-1])
        yield x, np.eye(3)[labels] if type(model.loss) is md.QuadraticCost else labels


def model_with(body, inputs="ids", loss=None):
    first = [] if INPUTS[inputs] is None else [md.Embedding(7, 4, **INPUTS[inputs])]
    layers = [*first, *BODIES[body](), md.Dense(3), md.Softmax()]
    return md.Sequential(layers, seed=0, loss=loss or md.CrossEntropy(), optimizer=md.SGD(0.1))


def everything_from(model, inputs):
    batches = [*batches_for(model, inputs, [11, 16, 33, 45])]
    history = model.fit(batches, metrics=[md.metrics.accuracy], verbose=False)
    figures = [*history["loss"], *history["accuracy"], model.train_step(*batches[0])]
    figures += model.evaluate(batches).values()
    x = batches[2][0]
    return [np.array(figures), *model.get_weights(), model.predict(x[2:])]


def assert_as_on_numpy(make, inputs, monkeypatch):
    found = everything_from(make(), inputs)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    for got, wanted in zip(found, everything_from(make(), inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=2e-5, strict=True)


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("body", [*BODIES][:-1])
def test_added_steps_change_no_result(body, inputs, tapes, monkeypatch):
    assert_as_on_numpy(lambda: model_with(body, inputs), inputs, monkeypatch)


@pytest.mark.parametrize("inputs", ["ids", "padded ids"])
@pytest.mark.parametrize(
    "loss", [md.QuadraticCost(), md.CrossEntropy(ignore=1), md.CrossEntropy(class_weight=[3, 1, 2])]
)
def test_nor_that_of_a_loss_that_sums_or_weighs_steps(loss, inputs, tapes, monkeypatch):
    assert_as_on_numpy(lambda: model_with("decoder", inputs, loss), inputs, monkeypatch)


def test_nor_what_is_dropped_from_attention_in_blocks(tapes, monkeypatch):
    def train():
        layers = [md.SelfAttention(2, causal=True, dropout=0.3), md.GlobalAvgPool1D()]
        model = md.Sequential(layers, seed=0, loss=md.QuadraticCost(), optimizer=md.SGD(1.0))
        for steps in (515, 530):
            x = np.random.default_rng(steps).normal(size=(2, steps, 4))
            recorded = len(tapes)
            model.train_step(x, x[:, 0])
        assert len(tapes) == recorded  # the second length was rounded up to the same as the first
        return np.concatenate(model.get_weights(), axis=None)

    compiled = train()
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    np.testing.assert_allclose(compiled, train(), atol=1e-5)


def test_a_loop_inside_a_users_layer(tapes, monkeypatch):
    assert_as_on_numpy(lambda: model_with("in a layer of one's own"), "ids", monkeypatch)


@pytest.mark.parametrize("body", ["lstm", "encoder"])
def test_many_lengths_share_a_few_recordings_and_the_order_changes_no_bit(body, tapes):
    forwards, backwards = model_with(body), model_with(body)
    xs = [np.random.default_rng(steps).integers(0, 7, (2, steps)) for steps in range(9, 46)]
    outputs = [forwards.predict(x) for x in xs]
    assert len(tapes) == 4
    for x, output in zip(xs[::-1], outputs[::-1], strict=True):
        assert np.array_equal(backwards.predict(x), output)


@pytest.mark.parametrize("body", ["lstm", "in a layer of one's own"])
def test_a_recording_is_as_long_for_any_number_of_steps(body, tapes):
    for steps in (2_000, 8_000):
        model_with(body).train_step(np.zeros((1, steps), int), [0])
    assert len(tapes[0].code) == len(tapes[1].code) < 100


def test_threads_that_share_the_calls_of_a_loop_change_no_bit(tapes):
    x, found = np.random.default_rng(0).normal(size=(16, 30, 8)), []
    for threads in (1, 2, 3):
        model = md.Sequential([md.LSTM(256), md.Dense(1)], seed=0, loss=md.MeanSquaredError(), optimizer=md.Adam())
        with threadpool_limits(threads):
            model.fit(x, x[:, 0, :1], epochs=3, verbose=False)
        found.append(np.concatenate([each.ravel() for each in model.get_weights()]))
    assert "shared by threads\n  repeat the last" in str(tapes[-1])
    assert np.array_equal(found[0], found[1]) and np.array_equal(found[0], found[2])


class Noisy(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        ctx.add_loss((x * x).mean(axis=1))
        return x + ctx.normal(x.shape)


def test_batches_of_many_sizes_share_recordings_and_train_as_on_numpy(tapes, monkeypatch):
    def train():
        layers = [md.Dense(4), Noisy(), md.Dropout(0.2), md.Dense(1)]
        model, found = md.Sequential(layers, seed=0, loss=md.Huber(), optimizer=md.SGD(0.05)), []
        for rows in range(33, 49):
            x = np.random.default_rng(rows).normal(size=(rows, 3))
            found.append(model.train_step(x, x[:, :1], sample_weight=1 + np.arange(rows) % 3))
        return np.concatenate([found, *map(np.ravel, model.get_weights())])

    compiled = train()
    assert len(tapes) == 2
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    np.testing.assert_allclose(compiled, train(), atol=1e-5)
