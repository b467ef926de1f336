"""The container: slices, freezing, shared layers, and the methods beside `fit`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot, stateful, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


def open_step(model, x, y):
    ctx = model.context(training=True)
    value, grad = model.loss(model.forward(x, ctx), y)
    input_grad = model.backward(grad, ctx)
    model.optimizer.step(model.parameters())
    return value, input_grad


def test_a_slice_shares_layers_and_a_copy_does_not():
    model = classifier(input_shape=4)
    assert len(model) == 4 and list(model)[-1] is model[-1] and model[2:][0] is model[2]
    np.testing.assert_allclose(model[2:].predict(model[:2].predict(X)), model.predict(X), atol=1e-6)
    part, twin, before = model[:2], model.copy(), weights(model)
    part.predict(X), fit(model)
    assert weights(twin) == before != weights(model)
    np.testing.assert_allclose(part.predict(X), model.activations(X)[1], atol=1e-6)


def test_a_new_head_on_a_frozen_base_that_is_thawed_later():
    old = stateful()
    fit(old)
    base, before = old[:-2], weights(old)
    base.lr_scale = 0
    model = md.Sequential([md.Sequential([base]), md.Dense(2), md.Softmax()], seed=1)
    history = fit(model, (X, Y == 0), loss=md.CrossEntropy(), optimizer=md.AdamW(0.05), epochs=5)
    assert weights(old) == before and history["loss"][-1] < history["loss"][0]
    base.lr_scale = 0.1
    fit(model, (X, Y == 0))
    assert all(now != then for now, then in zip(weights(base), before, strict=False))


def test_lr_scale_multiplies_through_containers():
    inner = md.Sequential([md.Dense(3, lr_scale=0.5)], lr_scale=0.5)
    model = md.Sequential([inner, md.Softmax()], lr_scale=2, loss=md.CrossEntropy(), optimizer=md.SGD(1))
    gradients, before = model.gradients(X, Y), model.get_weights()
    model.train_step(X, Y)
    for gradient, then, now in zip(gradients, before, model.get_weights(), strict=True):
        np.testing.assert_allclose(then - now, 0.5 * gradient, atol=1e-6)


def test_frozen_layers_have_no_part_in_clipping():
    model = classifier(input_shape=4, optimizer=md.SGD(1, clip_norm=0.01))
    model[2].lr_scale, before = 0, model.get_weights()
    model.train_step(X, Y)
    moves = [np.sum((then - now) ** 2) for then, now in zip(before, model.get_weights(), strict=True)]
    assert np.sqrt(sum(moves)) == pytest.approx(0.01, rel=1e-3) and moves[2:] == [0, 0]


def test_two_models_that_share_layers_train_in_turn():
    def trained(step):
        one = classifier(input_shape=4, optimizer=md.SGD(0.1, momentum=0.9))
        other = md.Sequential([one[:2], md.Dense(4)], seed=1, loss=md.Huber(), optimizer=md.SGD(0.2))
        for _ in range(3):
            step(one, X, Y), step(other, X, X), one.predict(X), other.predict(X)
        return np.hstack([one.predict(X), other.predict(X)])

    by_fit = trained(lambda model, x, y: fit(model, (x, y), batch_size=None))
    np.testing.assert_allclose(by_fit, trained(open_step), atol=1e-5)


def test_the_open_loop_is_train_step():
    opened, closed = (classifier(md.Dropout(0.3), optimizer=md.SGD(0.5)) for _ in range(2))
    for _ in range(3):
        value, input_grad = open_step(opened, X.tolist(), Y)
        assert value == pytest.approx(closed.train_step(X, Y), rel=1e-5)
    assert input_grad.shape == X.shape and not any(each.grad.any() for each in opened.parameters())
    np.testing.assert_allclose(opened.predict(X), closed.predict(X), atol=1e-5)


def test_a_shared_parameter_is_updated_once_by_the_sum():
    first, second = md.Dense(4), md.Dense(4)
    model = md.Sequential([first, first, second], input_shape=4, seed=0, loss=md.Huber(), optimizer=md.SGD(1))
    second.weights = first.weights
    ctx, before = model.context(), first.weights.value.copy()
    model.backward(model.loss(model.forward(X, ctx), X)[1], ctx)
    expected = first.weights.grad.copy()
    model.train_step(X, X)
    assert len(model.parameters()) == 3
    np.testing.assert_allclose(before - second.weights.value, expected, atol=1e-5)


CHANGES = {
    "rate": lambda model: setattr(model[1], "rate", 0.6),
    "layer's lr_scale": lambda model: setattr(model[0], "lr_scale", 0),
    "model's lr_scale": lambda model: setattr(model, "lr_scale", 0.5),
    "lr": lambda model: setattr(model.optimizer, "lr", 0.3),
    "schedule": lambda model: setattr(model.optimizer, "lr", md.StepDecay(0.1, steps=2)),
    "weight_decay": lambda model: setattr(model.optimizer, "weight_decay", 0.5),
    "betas": lambda model: setattr(model.optimizer, "betas", (0.5, 0.5)),
    "smoothing": lambda model: setattr(model.loss, "label_smoothing", 0.3),
    "value": lambda model: setattr(model[0].bias, "value", np.ones(8, np.float32)),
    "set_weights": lambda model: model.set_weights([2 * array for array in model.get_weights()]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_settings_take_effect_between_and_during_fits(change):
    class Changer(md.Callback):
        def on_epoch_begin(self, model, epoch):
            if epoch == 2:
                change(model)

    between, during, unchanged = (classifier(md.Dropout(0.1)) for _ in range(3))
    fit(between), between.predict(X), change(between)
    uncached = between.copy()
    fit(between), fit(uncached), fit(during, epochs=2, callbacks=[Changer()]), fit(unchanged, epochs=2)
    assert weights(between) == weights(uncached) == weights(during) != weights(unchanged)
    np.testing.assert_array_equal(between.predict(X), uncached.predict(X))


def test_looking_changes_nothing():
    model = stateful()
    fit(model)
    before = snapshot(model)
    model.predict(X), model.evaluate(X, Y, loss=md.CrossEntropy(label_smoothing=0.1), metrics=["f1"])
    assert [each.shape[1] for each in model.activations(X)] == [8, 8, 8, 8, 3, 3]
    assert [g.shape for g in model.gradients(X, Y, training=True)] == [p.grad.shape for p in model.parameters()]
    assert snapshot(model) == before and not any(each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("layers", [[], [md.Flatten(), md.Dropout(0.5)], [md.Dense(2)]], ids=repr)
def test_the_caller_owns_what_predict_returns(layers):
    model = md.Sequential(layers)
    first, second = model.predict(X), model.predict(X)
    assert first.flags.writeable and not np.shares_memory(first, X) and not np.shares_memory(first, second)


def test_weights_are_copies_in_keras_order():
    layers = [md.Conv2D(5, (3, 2)), md.BatchNorm(), md.GlobalAvgPool2D(), md.Dense(7)]
    model = md.Sequential(layers, input_shape=(4, 4, 1))
    arrays = model.get_weights()
    assert [array.shape for array in arrays] == [(3, 2, 1, 5), *[(5,)] * 5, (5, 7), (7,)]
    assert [array[0] for array in arrays[2:6]] == [1, 0, 0, 1]
    model.set_weights(arrays)
    arrays[-1] += 1
    assert not model.get_weights()[-1].any()


def test_a_models_own_arrays_may_be_swapped():
    model = md.Sequential([md.Dense(2), md.Dense(2)], input_shape=2)
    before, live = model.get_weights(), [parameter.value for parameter in model.parameters()]
    model.set_weights(live[2:] + live[:2])
    assert all(map(np.array_equal, model.get_weights(), before[2:] + before[:2], strict=True))


def test_eight_threads_predict_at_once_even_the_first_time():
    def model():
        layers = [md.Conv2D(4, 3), md.ReLU(), md.MaxPool2D(2), md.Flatten(), md.Dropout(0.5), md.Dense(3)]
        return md.Sequential(layers, seed=0)

    def predictions(x):
        start.wait()
        return {shared.predict(x).tobytes() for _ in range(20)}

    shared, alone, start = model(), model(), threading.Barrier(8)
    inputs = [np.random.default_rng(i).random((rows, 12, 12, 1)) for i, rows in enumerate([1, 5, 5, 600] * 2)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predictions, inputs)) == [{alone.predict(x).tobytes()} for x in inputs]


def test_summary(capsys):
    model = md.Sequential([md.Dense(1000, lr_scale=0), md.Residual([md.ReLU()]), md.Dense(1)])
    model.summary()
    assert "not built" in capsys.readouterr().out
    model.predict(X), model.summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines.pop() == ("compiled" if md.backend() == "numba" else "not compiled: the back end is NumPy")
    assert lines[-4:] == ["ReLU() (n, 1000) 0", "Dense(units=1) (n, 1) 1,001", "total 6,001", "frozen 5,000"]


def test_text_stays_text_in_a_notebook():
    class Tagged(md.ReLU):
        def __init__(self, tag):
            pass

    for shown in (md.Sequential([Tagged("<b>")]), md.History({"<b>": [1.0] * 99})):
        assert "&lt;b&gt;" in shown._repr_html_() and shown._repr_html_().count("<tr>") < 30


def test_activations_end_as_predict_does_once_padding_is_summed_up():
    model = md.Sequential([md.Embedding(9, 4, padding=0), md.LSTM(4), md.Reshape((4, 1)), md.GRU(2)], seed=0)
    np.testing.assert_allclose(model.activations([[1, 2, 0, 0]])[-1], model.predict([[1, 2, 0, 0]]), rtol=1e-4)
