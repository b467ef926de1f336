"""A setting that is assigned later works, or is refused. What is saved always loads."""

import inspect

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


def parts():
    optimizers = [md.SGD(0.1, momentum=0.5), md.AdamW(), md.RMSprop()]
    schedules = [md.OneCycle(0.1, epochs=3), md.StepDecay(0.1, steps=3)]
    layers = [md.Dense(2), md.Conv2D(2, 3), md.MaxPool2D(), md.Dropout(0.1), md.BatchNorm(), md.Embedding(3, 2)]
    losses = [md.CrossEntropy(), md.BinaryCrossEntropy(), md.Huber()]
    return [*optimizers, *schedules, *layers, md.LeakyReLU(), md.Reshape(4), md.Sequential([]), *losses]


@pytest.mark.parametrize("part", parts(), ids=repr)
@pytest.mark.parametrize("value", [float("inf"), float("nan"), -3.5, "much"])
def test_a_bad_setting_is_refused_when_assigned(part, value):
    before = repr(part)
    for name, argument in inspect.signature(type(part)).parameters.items():
        if not isinstance(argument.default, bool):
            with pytest.raises((ValueError, TypeError)):
                setattr(part, name, value)
    assert repr(part) == before


def test_an_assigned_setting_is_kept_as_the_constructor_keeps_it():
    pool, convolution, schedule = md.MaxPool2D(), md.Conv2D(1, 3), md.OneCycle(0.1, steps=9)
    pool.stride, convolution.kernel_size, schedule.lr = 1, 5, 0.5
    model = md.Sequential([convolution, pool], input_shape=(8, 8, 1))
    assert model.output_shape((8, 8, 1)) == (3, 3, 1) and schedule(5) == md.OneCycle(0.5, steps=9)(5)
    with pytest.raises(ValueError, match="whole number"):
        schedule.steps *= 1.5


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (lambda m: m[0], "units", 5, "cannot change"),
        (lambda m: m[0], "weights", np.zeros((4, 8)), r"weights\.value"),
        (lambda m: m[0], "requires_grad", False, "trainable"),
        (lambda m: m[0].bias, "requires_grad", False, "trainable"),
        (lambda m: m[0].bias, "lr_scale", 0, "trainable"),
        (lambda m: m.optimizer, "learning_rate", 0.1, "Assign to lr"),
        (lambda m: m, "seed", 1, "Pass it to Sequential"),
        (lambda m: m, "dtype", "float64", "Pass it to Sequential"),
        (lambda m: m, "loss", md.Huber, r"Huber\(\)"),
    ],
)
def test_an_assignment_that_would_do_nothing_or_harm_is_refused(owner, name, value, message):
    with pytest.raises((ValueError, AttributeError), match=message):
        setattr(owner(classifier(input_shape=4)), name, value)


def test_a_file_is_replaced_only_by_one_that_loads(tmp_path):
    class Own(md.Adam):
        def __init__(self, clip_norm):
            super().__init__(clip_norm=clip_norm)

    path, model = tmp_path / "model", classifier(input_shape=4, optimizer=Own(1.0))
    model.save(path)
    good, model.optimizer.clip_norm = path.read_bytes(), float("inf")
    with pytest.raises(ValueError, match=r"not saved.*clip_norm"):
        model.save(path)
    model.optimizer.clip_norm, model[0].bias = 1.0, md.Parameter([0.0])
    with pytest.raises(ValueError, match=r"not saved.*(bias|too large)"):
        model.save(path)
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        classifier(input_shape=4).save(path)
    with pytest.raises(ValueError, match="read-only"):
        fit(classifier(), callbacks=[md.Checkpoint(path)])
    assert path.read_bytes() == good


@pytest.mark.parametrize("kind", [list, np.asfortranarray, lambda rows: np.array(rows, ">f8")])
def test_an_assigned_parameter_is_used_whatever_its_dtype(kind):
    model = md.Sequential([md.Dense(2)], input_shape=2, loss=md.QuadraticCost(), optimizer=md.SGD(1))
    model.predict([[1, 1]])
    model[0].weights = md.Parameter(kind([[1.0, 2.0], [3.0, 4.0]]))
    model[0].bias.grad = np.zeros(4)[::2]
    assert model.forward([[1, 1]], model.context()).dtype == np.float32
    assert model.predict([[1, 1]]).tolist() == [[4, 6]]
    model.train_step([[1, 1]], [[3, 6]])
    assert model.predict([[1, 1]]).tolist() == [[1, 6]]


def test_assigned_layers_are_built():
    model = classifier(input_shape=4)
    model.predict(X)
    model.layers = [*model[:2], md.Dense(7)]
    assert model.predict(X).shape == (48, 7)


def test_momentum_may_be_turned_on_and_off():
    changed, replaced = (classifier(optimizer=md.SGD(0.1)) for _ in range(2))
    for momentum in (0, 0.9, 0, 0.5):
        changed.optimizer.momentum, replaced.optimizer = momentum, md.SGD(0.1, momentum=momentum)
        fit(changed), fit(replaced)
        assert weights(changed) == weights(replaced)


def test_freezing_and_thawing_in_turn_plans_each_once(monkeypatch):
    inner = classifier(input_shape=4)
    outer = md.Sequential([md.Dense(4), inner], loss=inner.loss, optimizer=md.SGD())
    for turn in range(4):
        if turn == 3:
            monkeypatch.setattr("minidl.engine.plan.Plan.__init__", lambda *_, **__: pytest.fail("planned again"))
        inner.trainable = True
        inner.train_step(X, Y)
        inner.trainable, before = False, weights(inner)
        outer.train_step(X, Y)
        assert weights(inner) == before


def test_training_and_predicting_in_turn_plans_each_once(monkeypatch):
    model = classifier(md.BatchNorm())
    model[0].lr_scale = 0.5
    for _ in range(2):
        model.train_step(X, Y), model.predict(X), fit(model, validation_split=0.25), model.parameters()
    monkeypatch.setattr("minidl.engine.plan.Plan.__init__", lambda *_, **__: pytest.fail("planned again"))
    before = snapshot(model)
    model.train_step(X, Y), model.predict(X), fit(model, validation_split=0.25)
    assert snapshot(model) != before


def test_an_unknown_argument_is_refused_with_those_that_are_known():
    with pytest.raises(TypeError, match=r"Conv2D has no argument strides\. It takes filters, .*stride"):
        md.Conv2D(8, 3, strides=2)
