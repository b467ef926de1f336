"""Data as people have it: labelled by pandas, unbalanced, on odd scales, or with its axes in another order."""

import warnings

import numpy as np
import pytest
from fixtures.models import classifier, fit, table

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 4, 16, 128, None])
def test_class_weights_count_the_same_at_every_batch_size(batch_size):
    x, y = np.zeros((2000, 1)), np.arange(2000) % 100 == 0
    model = md.Sequential([md.Dense(2), md.Softmax()], seed=0, loss=md.CrossEntropy(class_weight={1: 99}))
    model.predict(x), model.set_weights([np.zeros((1, 2)), [1, 0]])
    fit(model, (x, y), optimizer=md.SGD((batch_size or 2000) / 4000), batch_size=batch_size, epochs=12)
    assert model.predict(x[:1])[0, 1] == pytest.approx(0.5, abs=0.04)


def test_class_weights_from_pandas_are_read_by_label(pd):
    y = pd.Series([1, 1, 1, 0])
    outputs, expected = [[0.5, 0.5]] * 3 + [[0.25, 0.75]], np.log(2) * 1.5
    for labels in (y, y == 1, y.astype(float)):
        for given in (1 / labels.value_counts(), (1 / labels.value_counts()).to_frame()):
            assert md.CrossEntropy(class_weight=given)(outputs, labels)[0] == pytest.approx(expected)
    names = y.map({0: "cat", 1: "dog"})
    by_name = md.CrossEntropy(class_weight=1 / names.value_counts())
    assert by_name(outputs, pd.get_dummies(names))[0] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"\['dog', 'cat'\].*numbers from 0"):
        by_name(outputs, y)


def test_pos_weights_from_pandas_are_read_by_label(pd, tmp_path):
    y = pd.DataFrame(X[:, :2] > 0, columns=["p", "q"])
    models = [
        md.Sequential([md.Dense(2), md.Sigmoid()], seed=0, loss=md.BinaryCrossEntropy(pos_weight=weights))
        for weights in (pd.Series({"q": 5, "p": 2}), [2, 5])
    ]
    assert fit(models[0], (X, y), optimizer=md.SGD()) == fit(models[1], (X, y), optimizer=md.SGD())
    models[0].save(tmp_path / "model")
    assert md.load(tmp_path / "model").evaluate(X, y[["q", "p"]]) == models[1].evaluate(X, y)


def test_rows_that_pandas_labels_in_different_orders_are_refused(pd):
    x, y, model = pd.DataFrame(X), pd.Series(Y), classifier()
    calls = [
        lambda: fit(model, (x, y.sort_values())),
        lambda: fit(model, (x, y), sample_weight=(y + 1).sort_values()),
        lambda: fit(model, (x, y), validation_data=(x[::-1], y)),
        lambda: model.train_step(x[::-1], y),
        lambda: model.evaluate(x[::-1], y),
        lambda: md.metrics.accuracy(y, y[::-1]),
        lambda: md.Huber()(y, y[::-1]),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"different orders.*\.loc\["):
            call()
    assert model.evaluate(x, y.set_axis(y.index + 100)) == model.evaluate(X, Y)


@pytest.mark.parametrize(("cell", "shown"), [("#DIV/0!", "'#DIV/0!'"), (np.nan, "nan"), (np.inf, "inf")])
def test_a_bad_cell_is_named_by_row_column_and_value(pd, cell, shown):
    frame = pd.DataFrame(X, columns=list("abcd"), index=range(100, 148))
    frame["c"] = [cell if row == 7 else type(cell)(value) for row, value in enumerate(X[:, 2])]
    with pytest.raises(ValueError, match=rf"\(row 107, column 'c'\) is {shown}"):
        fit(classifier(), (frame, Y))


def test_a_model_that_starts_with_anothers_layers_takes_its_columns(pd, tmp_path):
    frame, model = pd.DataFrame(X, columns=list("abcd")), classifier()
    fit(model, (frame, Y)), model.save(tmp_path / "model")
    for each in (model, md.load(tmp_path / "model")):
        np.testing.assert_array_equal(md.Sequential([*each[:2]]).predict(frame.iloc[:, ::-1]), model[:2].predict(X))


def test_standardize_remembers_the_columns_that_it_was_adapted_to(pd):
    frame = pd.DataFrame(X * [1, 10, 100, 1000], columns=list("abcd"))
    model = md.Sequential([md.Standardize().adapt(frame)])
    np.testing.assert_allclose(model.predict(frame.iloc[:, ::-1]).std(axis=0), 1, atol=1e-5)


@pytest.mark.parametrize("times", [1.7e9 + np.linspace(0, 300, 500), 1_700_000_000_000 + np.arange(500)])
@pytest.mark.parametrize("adapted", [False, True])
def test_unix_times_keep_their_digits(times, adapted, tmp_path):
    x, expected = times[:, None], (times[:, None] - times.mean()) / times.std()
    model = md.Sequential([md.Flatten(), md.Standardize().adapt(x) if adapted else md.Standardize(), md.Dense(1)])
    fit(model, (x, expected), loss=md.MeanSquaredError(), optimizer=md.SGD(0.1), epochs=3)
    model.save(tmp_path / "model")
    twin = md.Sequential([md.Standardize(), md.Dense(1)], input_shape=1)
    twin.set_weights(model.get_weights())
    outputs = [each.predict(x) for each in (model, md.load(tmp_path / "model"), twin, model[:2])]
    for got in (*outputs, model.activations(x)[1], model.forward(x, model.context())):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, expected, atol=1e-3)


def test_digits_that_float32_would_drop_are_refused_without_standardize_in_front():
    x = 1.7e9 + np.linspace(0, 300, 48)[:, None]
    with pytest.raises(ValueError, match=r"varies by only 300.*Standardize"):
        fit(md.Sequential([md.BatchNorm(), classifier()]), (x, Y), loss=md.CrossEntropy(), optimizer=md.SGD())


@pytest.mark.parametrize("shuffle", [True, False])
def test_all_models_hold_out_the_same_rows(shuffle):
    def held_out(model, **settings):
        seen = []
        metric = [lambda y, outputs: seen.append(y.tolist()) or 0]
        settings |= {"loss": md.Huber(), "optimizer": md.SGD(0), "metrics": metric}
        fit(model, (X, np.arange(48)), validation_split=0.25, **settings)
        return seen[-1]

    model = md.Sequential([md.Dense(3), md.Dense(1)], seed=0)
    rows = held_out(model, shuffle=shuffle)
    assert held_out(md.Sequential([model[:-1].copy(), md.Dense(1)], seed=0)) == rows
    assert held_out(md.Sequential([*model[:-1], md.Dense(1)], seed=0)) == rows
    assert held_out(md.Sequential([md.Dense(1)], seed=9), shuffle=shuffle) == rows


@pytest.mark.parametrize("shape", [(4, 10, 10, 1), (4, 10, 10), (4, 50, 2)])
def test_masks_count_by_position_and_grey_targets_get_no_accuracy(shape):
    logits = np.random.default_rng(0).choice([-3.0, 3.0], shape)
    masks = logits > 0
    masks.reshape(4, -1)[:, 0] ^= True
    model = md.Sequential([md.Sigmoid()], loss=md.BinaryCrossEntropy())
    assert model.evaluate(logits, masks)["accuracy"] == 0.99
    assert md.metrics.accuracy(masks, model.predict(logits)) == 0.99
    assert list(model.evaluate(logits, masks / 2)) == ["loss"]


@pytest.mark.parametrize("channels", [1, 3])
def test_channels_first_is_refused_with_the_transpose(channels):
    x = np.zeros((2, channels, 32, 32))
    for model in (md.Sequential([md.Conv2D(4, 1)]), md.Sequential([md.Conv2D(4, 1)], input_shape=(32, 32, channels))):
        with pytest.raises(ValueError, match=r"x\.transpose\(0, 2, 3, 1\)"):
            model.predict(x)
    assert md.Sequential([md.Conv2D(4, 1)], input_shape=x.shape[1:]).predict(x).shape == (2, channels, 32, 4)


def test_pixels_divided_by_255_never_or_twice_get_a_warning():
    pixels, model = np.random.default_rng(0).integers(256, size=(48, 100)), classifier()
    with pytest.warns(UserWarning, match="from 0 to 255"):
        fit(classifier(), (pixels, Y))
    with warnings.catch_warnings(action="error"):
        fit(model, (pixels / 255, Y))
        fit(md.Sequential([md.Standardize(), classifier()]), (pixels, Y), loss=model.loss, optimizer=md.SGD())
    with pytest.warns(UserWarning, match=r"from 0 to 0\.00392"):
        model.predict(pixels / 255 / 255)


def test_a_short_last_batch_does_not_lengthen_the_bursts_of_full_ones(monkeypatch):
    clock, bursts = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr("minidl.training.progress.Progress.steps_done", lambda self, count: bursts.append(count))

    class Slow(md.Tanh):
        def forward(self, x, ctx):
            clock[0] += len(x) * 0.002 * ctx.training
            return super().forward(x, ctx)

    fit(classifier(Slow(), optimizer=md.SGD()), table(64 * 20 + 1), batch_size=64, epochs=2)
    assert max(bursts) == 1  # a step takes half of a burst's time
