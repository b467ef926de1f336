"""What a model keeps between calls is used again while it is good, and never once it is not."""

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot, stateful, table

import minidl as md
from minidl.engine import cache

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


@pytest.fixture
def plans(monkeypatch):
    made, make = [], cache.Plan
    monkeypatch.setattr(cache, "Plan", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


class Columns(md.Layer):
    """Has promised nothing, and keeps all that it needs in lists."""

    def __init__(self):
        self.kept, self.inner = [0, 1], []

    def forward(self, x, ctx):
        for layer in self.inner:
            x = layer(x, ctx)
        return x[:, self.kept]


def regressor(layer):
    return md.Sequential([md.Dense(4), layer], seed=0, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))


def test_going_back_to_the_best_epoch_keeps_the_plans_and_trains_on_as_a_copy_would(plans):
    model, options = stateful(), {"epochs": 3, "validation_data": (X, Y)}
    fit(model, callbacks=[md.EarlyStopping(min_delta=9)], **options)
    twin, count = model.copy(), len(plans)
    fit(model, callbacks=[md.EarlyStopping(min_delta=9)], **options)
    fit(model, callbacks=[md.EarlyStopping(min_delta=9)], **options)
    assert len(plans) <= count + 1
    for _ in range(2):
        fit(twin, callbacks=[md.EarlyStopping(min_delta=9)], **options)
    assert snapshot(model) == snapshot(twin)


@pytest.mark.parametrize("change", ["freeze", "assign", "optimizer"])
def test_the_best_epoch_comes_back_whatever_a_callback_has_changed_since(change):
    given = np.ones((4, 4), np.float32)

    class Meddle(md.Callback):
        def on_epoch_begin(self, model, epoch):
            if epoch == 2 and change == "freeze":
                model[1].lr_scale = 0
            elif epoch == 2 and change == "assign":
                model[0].weights.value = given
            elif epoch == 2:
                model.optimizer = md.SGD(0.1)

    def new():
        layers = [md.Dense(4), md.BatchNorm(), md.Dense(3), md.Softmax()]
        return md.Sequential(layers, seed=0, loss=md.CrossEntropy(), optimizer=md.Adam())

    model, plain = new(), new()
    fit(model, epochs=3, callbacks=[Meddle(), md.EarlyStopping(monitor="loss", min_delta=9)])
    model[1].lr_scale = 1
    fit(model), fit(plain, epochs=2)
    np.testing.assert_equal(model.get_weights(), plain.get_weights())
    assert (given == 1).all()


def test_a_layer_that_has_promised_nothing_is_planned_once(plans):
    model = regressor(Columns())
    for _ in range(3):
        model.train_step(X, X[:, :2]), model.predict(X)
    count = len(plans)
    model.train_step(X, X[:, :2]), model.predict(X)
    assert len(plans) == count


def test_such_a_layer_may_change_its_shape_and_gain_weights_in_place():
    model = regressor(layer := Columns())
    for _ in range(3):
        model.train_step(X, X[:, :2])
    layer.kept.append(2)
    with pytest.raises(ValueError, match="must match"):
        model.train_step(X, X[:, :2])
    layer.inner.append(added := md.Sequential([md.Dense(4)], input_shape=(4,))[0])
    before = added.weights.read()
    model.train_step(X, X[:, :3])
    assert (added.weights.value != before).any()


@pytest.mark.parametrize(("kind", "name"), [(md.CrossEntropy, "class_weight"), (md.BinaryCrossEntropy, "pos_weight")])
def test_weights_by_label_may_be_changed_in_place(kind, name):
    model, y = classifier()[:-1], md.data.one_hot(Y)
    loss, changed = (kind(from_logits=True, **{name: {0: first, 1: 1, 2: 1}}) for first in (1, 5))
    before = model.evaluate(X, y, loss=loss)
    getattr(loss, name)[0] = 5.0
    assert before != model.evaluate(X, y, loss=loss) == model.evaluate(X, y, loss=changed)
