"""Every way to freeze a layer keeps it still, in `fit` and in the open loop; and trained layers do not leak."""

import copy

import numpy as np
import pytest
from fixtures.models import classifier, fit, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


def backward(model, x=X, y=Y):
    ctx = model.context(training=True)
    return model.backward(model.loss(model.forward(x, ctx), y)[1], ctx)


def set_each(parameters, trainable):
    for parameter in parameters:
        parameter.trainable = trainable


WAYS = {
    "layer.trainable": lambda model, on: setattr(model[0], "trainable", on),
    "slice.lr_scale": lambda model, on: setattr(model[:-2], "lr_scale", int(on)),
    "slice.trainable": lambda model, on: setattr(model[:1], "trainable", on),
    "parameter.trainable": lambda model, on: set_each(model[0].state(), on),
}


@pytest.mark.parametrize("switch", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("train", [fit, lambda model: (backward(model), model.optimizer.step(model.parameters()))])
def test_freezing_holds_survives_a_file_and_can_be_undone(switch, train, tmp_path):
    model = classifier(optimizer=md.AdamW(0.01))
    train(model), switch(model, False), model.save(tmp_path / "model")
    for each in (model, md.load(tmp_path / "model")):
        body, head = weights(each[0]), weights(each[2])
        train(each)
        assert weights(each[0]) == body and weights(each[2]) != head
        switch(each, True), train(each)
        assert weights(each[0]) != body


def test_a_slices_scale_counts_once_wherever_the_slice_goes(tmp_path):
    body = classifier(input_shape=4)[:2]
    body.lr_scale = 0.5
    model = md.Sequential([body, md.Dense(3)], input_shape=4)
    model.save(tmp_path / "model")
    for each in (model, model.copy(), md.load(tmp_path / "model")):
        assert each[0].lr_scale == 0.5 and list(each.scales().values()) == [0.5, 0.5, 1, 1]
        each[0].lr_scale = 1
        assert list(each.scales().values()) == [1] * 4


@pytest.mark.parametrize("keep", [lambda parameters: parameters, list], ids=["as returned", "in a plain list"])
def test_asking_for_parameters_writes_nothing(keep):
    body = md.Sequential([md.Dense(4)], lr_scale=0)
    model = classifier(body, input_shape=4, optimizer=md.AdamW(0.1, weight_decay=0.5))
    parameters, before = keep(model.parameters()), weights(body)
    body[0].parameters()
    for parameter in parameters:
        parameter.grad += 1
    model.optimizer.step(parameters)
    assert weights(body) == before


def test_a_frozen_layer_gathers_no_gradients_and_zero_grad_drops_the_rest():
    model = classifier(input_shape=4)
    input_grad = backward(model)
    pending = [parameter.grad.copy() for parameter in model.parameters()]
    model.lr_scale = 0
    np.testing.assert_array_equal(backward(model), input_grad)
    assert all((each.grad == before).all() for each, before in zip(model.parameters(), pending, strict=True))
    model.zero_grad()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_a_model_that_is_frozen_inside_another_still_trains_by_itself():
    inner, alone = classifier(input_shape=4), classifier(input_shape=4)
    outer = md.Sequential([md.Dense(4), md.Sequential([inner], lr_scale=0)], loss=inner.loss)
    backward(inner), backward(outer), backward(alone)
    for model in (inner, alone):
        model.optimizer.step(model.parameters())
    assert weights(inner) == weights(alone)


def test_a_context_serves_one_forward_pass_at_a_time():
    model = md.Sequential([md.Dense(1)], input_shape=1)
    ctx = model.context()
    for x in (1, 100):
        model.forward([[x]], ctx), model.backward(np.ones((1, 1)), ctx)
    assert model[0].weights.grad == 101
    model.forward([[1]], ctx), model.forward([[100]], ctx)
    with pytest.raises(ValueError, match="context of its own"):
        model.backward(np.ones((1, 1)), ctx)


@pytest.mark.parametrize(
    ("head", "loss", "logits", "target", "expected"),
    [
        (md.Sigmoid, md.BinaryCrossEntropy, [40], 0, [1]),
        (md.Sigmoid, md.BinaryCrossEntropy, [-200], 1, [-1]),
        (md.Softmax, md.CrossEntropy, [200, 0], 1, [1, -1]),
    ],
)
def test_the_open_loop_learns_from_outputs_that_are_wrong_beyond_rounding(head, loss, logits, target, expected):
    model = md.Sequential([md.Sequential([head()])], loss=loss())
    np.testing.assert_allclose(backward(model, [logits], [target]), [expected], rtol=1e-5)


def test_the_layers_of_a_trained_model_are_refused_for_another():
    layers = [md.Dense(3), md.Softmax()]
    first, second = (md.Sequential(layers, seed=seed, loss=md.CrossEntropy(), optimizer=md.SGD()) for seed in (0, 1))
    fit(first), fit(first)
    with pytest.raises(ValueError, match="make new layers"):
        fit(second)
    del first
    for again in (layers, [layers[0], md.Softmax()]):
        with pytest.raises(ValueError, match="make new layers"):
            md.Sequential(again)


def test_a_new_standardize_does_not_make_trained_layers_new():
    layers = [md.Dense(3), md.Softmax()]
    fit(md.Sequential([md.Standardize(), *layers]), loss=md.CrossEntropy(), optimizer=md.SGD())
    with pytest.raises(ValueError, match="make new layers"):
        md.Sequential([md.Standardize(), *layers])


def test_slices_copies_and_larger_models_go_on_sharing():
    model = classifier()
    fit(model)
    for other in (model[:], model[:], md.Sequential([model]), md.Sequential([*model[:-2], md.Dense(3), md.Softmax()])):
        before = weights(model)
        fit(other, loss=model.loss, optimizer=md.SGD(0.1))
        assert weights(model) != before
    assert weights(md.Sequential(copy.deepcopy(model.layers))) == weights(model)
    fit(model)
