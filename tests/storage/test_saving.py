"""Models come back whole, users' own classes included, and train on as if they had never left."""

import copy
import dataclasses
import pickle
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from fixtures.every_layer import RECIPE
from fixtures.models import classifier, fit, snapshot, stateful, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()
FIXTURES = Path(__file__).parents[1] / "fixtures"


def by_file(model, folder):
    model.save(folder / "model.safetensors")
    return md.load(folder / "model.safetensors")


def by_joblib(model, folder):
    joblib = pytest.importorskip("joblib")
    joblib.dump(model, folder / "model.joblib")
    return joblib.load(folder / "model.joblib", mmap_mode="r")  # as its workers get large arrays


WAYS = {
    "file": by_file,
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "joblib": by_joblib,
}


class Scale(md.Layer):
    """Turns an argument into a parameter, and draws a fixed mask."""

    def __init__(self, scale=1.0):
        self.scale = scale

    def build(self, input_shape, rng):
        self.scale = md.Parameter(np.full(input_shape, self.scale))
        self.mask = rng.random(input_shape) > 0.3

    def forward(self, x, ctx):
        ctx.x = x * self.mask
        return ctx.x * self.scale.value

    def backward(self, grad, ctx):
        self.scale.grad += (grad * ctx.x).sum(axis=0)
        return grad * self.scale.value * self.mask


class Sum(md.Layer):
    """Takes layers as *args, and makes one more from **kwargs."""

    def __init__(self, *branches, **settings):
        self.branches = [*branches, md.Sequential([md.Dense(8, **settings), md.Dropout(0.1)])]

    def build(self, input_shape, rng):
        for branch in self.branches:
            branch.prepare(input_shape, rng)

    def forward(self, x, ctx):
        return sum(branch.forward(x, ctx.child(i, branch)) for i, branch in enumerate(self.branches))

    def backward(self, grad, ctx):
        return sum(branch.backward(grad, ctx.child(i, branch)) for i, branch in enumerate(self.branches))


@dataclasses.dataclass
class Times(md.Layer):
    factor: float = 2.0

    def forward(self, x, ctx):
        return x * self.factor

    def backward(self, grad, ctx):
        return grad * self.factor


class ReLU(Times):
    """Has the name of a built-in layer."""


class Wide(md.Dense):
    def __init__(self, units, weight_init):
        super().__init__(2 * units, weight_init=weight_init)


class Shift(md.Layer):
    """Borrows another layer's parameter."""

    def __init__(self, offset):
        self.offset = offset

    def forward(self, x, ctx):
        return x + self.offset.value

    def backward(self, grad, ctx):
        self.offset.grad += grad.sum(axis=0)
        return grad


class Net(md.Sequential):
    def __init__(self, width, input_shape, dtype, **settings):
        layers = [md.Dense(width), md.Dropout(0.1), md.Dense(3), md.Softmax()]
        super().__init__(layers, input_shape=input_shape, dtype=dtype, seed=0, **settings)


class Quartic(md.Loss):
    def __init__(self, weight):
        self.half = weight / 2

    def check_targets(self, targets, output_shape):
        return np.eye(*output_shape)[targets]

    def rows(self, outputs, targets):
        return self.half * ((outputs - targets) ** 4).sum(axis=1), 4 * self.half * (outputs - targets) ** 3


class Adagrad(md.Optimizer):
    slots = 1

    def __init__(self, rate):
        super().__init__(rate)

    def update(self, weights, grad, state, lr, step):
        state[0] += grad * grad
        weights -= lr * grad / (np.sqrt(state[0]) + 1e-8)


class Linear(md.Schedule):
    def rate(self, step, length):
        return self.lr * (1 - step / length)


def small(shape, rng):
    return rng.normal(0, 0.1, shape)


def own_layers():
    branching = Sum(md.Dense(8), md.Tanh(), weight_init=small)
    branching.branches[-1][1].rate = 0.4
    return classifier(Scale(0.5), branching, Times(0.7), ReLU(3), md.ReLU(), Wide(3, small))


def own_model():
    model = Net(5, (4,), np.float64, loss=md.CrossEntropy(), optimizer=md.RMSprop())
    model[1].rate, model[0].lr_scale = 0.5, 0.1
    return model


def own_training():
    model = classifier(loss=Quartic(3), optimizer=Adagrad(9))
    model.optimizer.lr = Linear(0.1, epochs=5)
    return model


def tied():
    twice, other = md.Dense(8), md.Dense(8, weight_init=small)
    model = classifier(twice, twice, other, input_shape=4)
    other.weights = twice.weights
    return md.Sequential([model[:2], Shift(twice.bias), model[2:]], seed=0, loss=model.loss, optimizer=md.Adam())


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("make", [stateful, own_layers, own_model, own_training, tied])
def test_two_epochs_and_two_more_are_four(make, way, tmp_path):
    straight, paused = make(), make()
    fit(straight, epochs=4, validation_split=0.25, metrics=["f1"])
    fit(paused, epochs=2, validation_split=0.25, metrics=["f1"])
    before, resumed = snapshot(paused), way(paused, tmp_path)
    assert [type(layer) for layer in resumed.walk()] == [type(layer) for layer in paused.walk()]
    np.testing.assert_array_equal(resumed.predict(X), paused.predict(X))
    fit(resumed, epochs=2, validation_split=0.25)
    assert snapshot(resumed) | {"settings": None} == snapshot(straight) | {"settings": None}
    assert snapshot(paused) == before and weights(resumed) != weights(paused)


def test_saving_twice_over_loses_nothing(tmp_path):
    model = own_layers()
    fit(model, validation_split=0.25), fit(model, metrics=["recall"])
    assert snapshot(by_file(by_file(model, tmp_path), tmp_path)) == snapshot(model)


def test_a_frozen_layer_keeps_its_optimizer_state_for_later(tmp_path):
    model = stateful()
    fit(model)
    model[0].lr_scale = 0
    fit(model)
    loaded = by_file(model, tmp_path)
    assert loaded[0].lr_scale == 0
    for each in (model, loaded):
        each[0].lr_scale = 1
        fit(each)
    assert snapshot(loaded) == snapshot(model)


def test_a_class_may_be_redefined_or_moved_but_is_never_imported(tmp_path):
    def define(module):
        return type("Moving", (Times,), {"__module__": module})

    md.Sequential([define("this")(3.0)], input_shape=1).save(tmp_path / "model")
    latest = define("this")
    assert type(md.load(tmp_path / "model")[0]) is latest
    del md.Layer.registry["this:Moving"]
    with pytest.raises(ValueError, match="Define or import Moving"):
        md.load(tmp_path / "model")
    moved = define("elsewhere")
    assert md.load(tmp_path / "model")[0] == moved(3.0) and "this" not in sys.modules
    del md.Layer.registry["elsewhere:Moving"]


def test_what_a_file_cannot_hold_is_refused_when_saving(tmp_path):
    with pytest.raises(ValueError, match="no weights"):
        classifier().save(tmp_path / "model")
    with pytest.raises(ValueError, match="'scale' of Scale"):
        md.Sequential([Scale(range(2))], input_shape=2).save(tmp_path / "model")
    with pytest.raises(ValueError, match="folder"):
        classifier(input_shape=4).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_file_of_format_1_opens_whole_and_trains_on():
    model, data = md.load(FIXTURES / "every_layer_v1.safetensors"), np.load(FIXTURES / "every_layer_v1.npz")
    assert len({type(layer) for layer in model.walk()}) == 21
    assert (model.optimizer.steps, model.history.epochs, list(model.metrics)) == (6, 2, ["f1"])
    np.testing.assert_allclose(model.predict(data["x"]), data["outputs"], atol=1e-5)
    model.fit(data["x"], data["y"], loss=md.CrossEntropy(label_smoothing=0.1), **RECIPE)
    an_epoch_later = np.load(FIXTURES / "every_layer_v1_unweighted.npy")  # by 0.1.0, whose class weights differed
    np.testing.assert_allclose(model.predict(data["x"]), an_epoch_later, atol=1e-5)


def test_the_file_of_format_2_opens_whole_and_trains_on():
    model, data = md.load(FIXTURES / "every_layer_v2.safetensors"), np.load(FIXTURES / "every_layer_v2.npz")
    assert len({type(layer) for layer in model.walk()}) == 34
    np.testing.assert_allclose(model.predict(data["x"]), data["outputs"], atol=1e-5)
    model.fit(data["x"], data["y"], **RECIPE)
    np.testing.assert_allclose(model.predict(data["x"]), data["outputs_an_epoch_later"], atol=1e-5)


def test_the_file_of_format_3_opens_whole_and_trains_on():
    model, data = md.load(FIXTURES / "every_layer_v3.safetensors"), defaultdict(dict)
    for name, array in np.load(FIXTURES / "every_layer_v3.npz").items():
        group, key = name.split(".")
        data[group][key] = array
    assert len({type(layer) for layer in model.walk()}) == 38
    outputs = model.predict(data["x"])
    model.fit(data["x"], data["y"], **RECIPE)
    for key, later in model.predict(data["x"]).items():
        np.testing.assert_allclose(outputs[key], data["outputs"][key], atol=1e-5)
        np.testing.assert_allclose(later, data["outputs_an_epoch_later"][key], atol=1e-5)


def test_every_built_in_layer_is_in_a_kept_file():
    kept = {type(layer) for path in FIXTURES.glob("every_*.safetensors") for layer in md.load(path).walk()}
    assert kept == {each for each in vars(md).values() if md.Layer in getattr(each, "__mro__", ())[1:]}
