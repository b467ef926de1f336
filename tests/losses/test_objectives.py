"""Objectives, `per_row`, and second derivatives through built-in layers."""

import numpy as np
import pytest
from fixtures.models import classifier, table, weights
from strategies import assert_close

import minidl as md
from minidl.autodiff import grad

X, Y = table()


class Plain(md.Objective):
    rowwise = traceable = True

    def __init__(self, loss):
        self.loss = loss

    def rows(self, model, x, y, ctx):
        return self.loss.per_row(model(x, ctx), y)


@pytest.mark.parametrize("loss", [md.CrossEntropy(label_smoothing=0.1), md.BinaryCrossEntropy(), md.Huber()])
def test_an_objective_of_per_row_trains_as_the_loss_does(backend, loss, capsys):
    y = Y if isinstance(loss, md.CrossEntropy) else md.data.one_hot(Y)
    options = {
        "epochs": 2,
        "batch_size": 16,
        "validation_split": 0.25,
        "sample_weight": np.arange(48),
        "verbose": False,
    }
    models = [classifier(md.Dropout(0.2), md.Standardize(), loss=each) for each in (loss, Plain(loss))]
    plain, pursued = (model.fit(X, y, **options) for model in models)
    assert_close(
        [*pursued.values(), *models[1].get_weights()],
        [plain["loss"], plain["val_loss"], *models[0].get_weights()],
        1e-4,
    )
    assert "NumPy" not in capsys.readouterr().err


def test_per_row_leaves_padding_out_and_refuses_a_wrong_label(backend):
    tokens = np.array([[1, 2, 0], [3, 0, 0]])
    model = md.Sequential([md.Embedding(4, 3, padding=0), md.Dense(4)], seed=0, optimizer=md.SGD())
    loss = md.CrossEntropy(from_logits=True)
    alone = [model.evaluate(row[row > 0][None], row[row > 0][None], loss=loss)["loss"] for row in tokens]
    assert model.evaluate(tokens, tokens, loss=Plain(loss))["loss"] == pytest.approx(np.mean(alone))
    with pytest.raises(ValueError, match="0 to 3"):
        model.fit(tokens, tokens + 1, loss=Plain(loss), verbose=False)


class Distilling(md.Objective):
    rowwise = traceable = True

    def __init__(self, teacher):
        self.teacher, self.scale = teacher, md.Parameter(np.ones(1))

    def rows(self, model, x, y, ctx):
        noisy = x + ctx.normal(x.shape)
        return ((self.teacher(model((noisy, x), ctx), ctx) * self.scale.value - 1) ** 2).sum(axis=1)


def test_another_model_runs_as_in_predict_and_is_saved_with_the_objective(backend, tmp_path, capsys):
    teacher = md.Sequential([md.Dense(4), md.BatchNorm(), md.Dropout(0.5), md.Dense(2)], input_shape=3, seed=1)
    layers = [md.Parallel([md.Select(0), md.Select(1)]), md.Dense(3)]
    model, before = md.Sequential(layers, seed=0, loss=Distilling(teacher), optimizer=md.Adam(0.05)), weights(teacher)
    history = model.fit(X, epochs=5, batch_size=16, validation_data=X, verbose=False)
    assert history["val_loss"][-1] < history["val_loss"][0] and model.loss.scale.value != 1
    assert weights(teacher) == before and model.input_shape == ((4,), (4,))
    model.save(tmp_path / "model")
    twin = md.load(tmp_path / "model")
    for each in (model, twin):
        each.train_step(X), each.fit([X[:16], X[16:32]], verbose=False), each.fit(iter([(X,)]), verbose=False)
    assert weights(model) == weights(twin) and twin.loss.scale.value == model.loss.scale.value
    teacher.set_weights([0 * each for each in teacher.get_weights()])
    assert model.evaluate(X) == {"loss": 2} and "NumPy" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        lambda teacher: setattr(teacher.layers[1], "slope", 0.9),
        lambda teacher: setattr(teacher.layers[0].bias, "value", np.ones(4, np.float32)),
        lambda teacher: teacher.replace(teacher.layers[1], md.Tanh()),
        lambda teacher: teacher.fit(X[:, :3], X[:, 0], loss=md.Huber(), optimizer=md.SGD(0.1), verbose=False),
    ],
)
def test_any_change_to_another_model_is_followed(backend, change):
    teacher = md.Sequential([md.Dense(4), md.LeakyReLU(), md.Dense(1)], input_shape=3, seed=1)
    layers = [md.Parallel([md.Select(0), md.Select(1)]), md.Dense(3)]
    model = md.Sequential(layers, seed=0, loss=Distilling(teacher), optimizer=md.SGD(0.01))
    model.train_step(X), model.train_step(X)
    change(teacher)
    assert model.copy().train_step(X) == model.train_step(X)


class Penalty(md.Objective):
    rowwise = traceable = True

    def rows(self, model, x, y, ctx):
        slopes = grad(lambda x: model(x, ctx).sum())(x)
        return (slopes**2).reshape(len(x), -1).sum(axis=1)


class Swish(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        return x * md.Sigmoid()(x, ctx)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [md.Conv2D(2, 2), md.BatchNorm(), Swish(), md.MaxPool2D(), md.Flatten()],
        lambda: [md.Reshape((3, 3)), md.Residual([md.LayerNorm(), md.SelfAttention(1)]), md.LSTM(2)],
    ],
)
def test_a_gradient_penalty_has_its_true_gradient(backend, layers, capsys):
    x = np.random.default_rng(0).standard_normal((4, 3, 3, 1))
    exact, model = (
        md.Sequential([*layers(), md.Dense(1)], seed=0, loss=Penalty(), dtype=each) for each in ("float64", "float32")
    )
    found, start = exact.gradients(x), [each.value.copy() for each in exact.parameters()]
    assert_close(model.gradients(x), found, 1e-4)
    direction, values = [np.random.default_rng(1).standard_normal(each.shape) for each in start], []
    for step in (1e-6, -1e-6):
        for parameter, value, change in zip(exact.parameters(), start, direction, strict=True):
            parameter.value[...] = value + step * change
        values.append(exact.evaluate(x)["loss"])
    assert sum(map(np.vdot, found, direction, strict=True)) == pytest.approx((values[0] - values[1]) / 2e-6, rel=1e-5)
    model.fit(x, optimizer=md.SGD(), verbose=False)
    assert "NumPy" not in capsys.readouterr().err


def test_grad_nests_through_a_model():
    model = md.Sequential([md.Dense(3), md.Tanh(), md.Dense(1)], input_shape=1, seed=0, dtype="float64")
    curvature = grad(lambda t: grad(lambda t: model(t, model.context()).sum())(t).sum())(np.array([[0.3]]))
    near = model.predict([[0.299], [0.3], [0.301]]).ravel()
    assert curvature.item() == pytest.approx(np.diff(near, 2).item() / 1e-6, rel=1e-4)


def test_with_no_targets_a_tuple_to_validate_on_is_the_inputs():
    class Alike(md.Objective):
        def rows(self, model, x, y, ctx):
            return ((model(x[0], ctx) - model(x[1], ctx)) ** 2).sum(axis=1)

    for given in [(X, X), ((X, X),), [((X, X),)]]:
        assert classifier(loss=Alike()).fit((X, -X), validation_data=given, verbose=False)["val_loss"] == [0]


def test_mistakes_in_an_objective_are_named():
    def objective(rows):
        return type("Own", (md.Objective,), {"rows": rows})()

    with pytest.raises(ValueError, match="one loss a row"):
        classifier().fit(X, loss=objective(lambda self, model, x, y, ctx: model(x, ctx).sum()))
    with pytest.raises(ValueError, match="did not call model"):
        classifier().fit(X, loss=objective(lambda self, model, x, y, ctx: x[:, 0]))
    with pytest.raises(IndexError, match=r"That was in Own.*astype\(int\)"):
        classifier().fit(X, Y, loss=objective(lambda self, model, x, y, ctx: model(x, ctx)[np.arange(len(x)), y]))
    with pytest.raises(ValueError, match="no outputs to score"):
        classifier().fit(X, Y, loss=Plain(md.CrossEntropy()), metrics=["f1"])


@pytest.mark.parametrize(("last", "loss"), [(md.Softmax, md.CrossEntropy()), (md.Sigmoid, md.BinaryCrossEntropy())])
@pytest.mark.parametrize("has_heads", [False, True])
def test_outputs_that_have_rounded_to_0_or_1_still_teach(backend, last, loss, has_heads):
    class FirstHead(Plain):
        def rows(self, model, x, y, ctx):
            return self.loss.per_row(model(x, ctx)[0], y)

    head, y = [md.Dense(3), last()], md.data.one_hot(Y)
    wanted = md.Sequential(head, seed=0).gradients(1000 * X, y, loss=loss)
    model = md.Sequential([md.Parallel([head, []], merge=None)] if has_heads else head)
    assert_close(model.gradients(1000 * X, y, loss=(FirstHead if has_heads else Plain)(loss)), wanted, 1e-2)


def test_a_slice_of_the_model_trains_as_the_model_does(backend):
    class InSlices(Plain):
        def rows(self, model, x, y, ctx):
            return self.loss.per_row(model[2:](model[:2](x, ctx), ctx), y)

    whole, sliced = (
        classifier(md.BatchNorm(), md.Dropout(0.5), loss=kind(md.CrossEntropy()), input_shape=X.shape[1:])
        for kind in (Plain, InSlices)
    )
    for model in whole, sliced:
        model.fit(X, Y, optimizer=md.SGD(0.1), verbose=False)
    assert_close(sliced.get_weights(), whole.get_weights(), 1e-5)
