"""Random sequences of public calls: the back ends agree, files load whole, and what is frozen does not move."""

import contextlib
import importlib.util
import os
from unittest import mock

import numpy as np
import pytest
from fixtures.models import fit, snapshot, table, weights
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st

import minidl as md

X, Y = table()
PLACES = st.integers(0, 5)
SETTINGS = [
    (lambda m: m.optimizer, "lr", st.sampled_from([0.01, 0.05, md.StepDecay(0.05, factor=0.9, steps=7)])),
    (lambda m: m.optimizer, "momentum", st.sampled_from([0, 0.5, 1.5])),
    (lambda m: m.optimizer, "clip_norm", st.sampled_from([None, 0.3, float("inf")])),
    (lambda m: m.optimizer, "weight_decay", st.sampled_from([0, 0.1, -1])),
    (lambda m: m.loss, "class_weight", st.sampled_from([None, {1: 4}, [1, 2, 3]])),
    (lambda m: m.loss, "label_smoothing", st.sampled_from([0, 0.2, 2])),
    (lambda m: m[3], "rate", st.sampled_from([0, 0.4, 1])),
    (lambda m: m[2], "eps", st.sampled_from([0.1, 0.01, 0])),
    (lambda m: m[1], "units", st.sampled_from([6, 7])),
    (lambda m: m[1], "bias", st.just("a float64 parameter")),
]
CALLS = st.one_of(
    st.tuples(st.just("fit"), st.sampled_from([7, 16, None]), st.sampled_from([None, 0.25])),
    st.tuples(st.sampled_from(["train_step", "open_step", "predict"]), st.integers(4, 20)),
    st.tuples(st.just("scale"), PLACES, st.sampled_from([0, 0, 0.5, 1])),
    st.tuples(st.just("scale_slice"), PLACES, PLACES, st.sampled_from([0, 0, 0.5, 1])),
    st.tuples(st.sampled_from(["trainable", "trainable_parameter"]), PLACES, st.booleans()),
    st.tuples(st.just("fit_slice"), st.integers(1, 4)),
    st.one_of([st.tuples(st.just("assign"), st.just(i), values) for i, (*_, values) in enumerate(SETTINGS)]),
    st.tuples(st.sampled_from(["save", "reload", "copy"])),
)


def refused_if_frozen(model):
    return contextlib.nullcontext() if any(model.scales().values()) else pytest.raises(ValueError, match="can learn")


class Session:
    """A model, and a record of what has been frozen that is kept apart from minidl's own."""

    def __init__(self, path):
        block = md.Residual([md.Dense(6), md.Tanh()])
        layers = [md.Standardize().adapt(X), md.Dense(6), md.BatchNorm(eps=0.1), md.Dropout(0.2), block, md.Dense(3)]
        training = {"loss": md.CrossEntropy(), "optimizer": md.SGD(0.05, momentum=0.5, weight_decay=0.01)}
        self.model = md.Sequential([*layers, md.Softmax()], input_shape=4, seed=0, **training)
        self.path, self.frozen, self.frozen_parameters = path, set(), set()

    def still(self):
        values = [layer.state()[0].value.tobytes() for layer in map(self.model.__getitem__, self.frozen_parameters)]
        return values, [weights(self.model[place]) for place in self.frozen]

    def call(self, name, *arguments):
        before = self.still()
        getattr(self, name)(*arguments)
        if name in ("fit", "fit_slice", "train_step", "open_step", "predict", "save", "reload", "copy"):
            assert self.still() == before

    def fit(self, batch_size, split):
        with refused_if_frozen(self.model):
            fit(self.model, batch_size=batch_size, validation_split=split)

    def fit_slice(self, stop):
        part = self.model[:stop]
        with refused_if_frozen(part):
            fit(part, (X, part.predict(X) / 2), loss=md.Huber(), optimizer=md.SGD(0.05))

    def train_step(self, rows):
        with refused_if_frozen(self.model):
            self.model.train_step(X[:rows], Y[:rows])

    def open_step(self, rows):
        model, ctx = self.model, self.model.context(training=True)
        model.backward(model.loss(model.forward(X[:rows], ctx), Y[:rows])[1], ctx)
        model.optimizer.step(model.parameters())

    def predict(self, rows):
        np.testing.assert_allclose(self.model.predict(X[:rows]), self.model.activations(X[:rows])[-1], atol=1e-5)

    def scale(self, place, scale):
        self.model[place].lr_scale = scale
        self.frozen = self.frozen - {place} if scale else self.frozen | {place}

    def scale_slice(self, start, stop, scale):
        self.model[start:stop].lr_scale, places = scale, set(range(start, stop))
        self.frozen = self.frozen - places if scale else self.frozen | places

    def trainable(self, place, trainable):
        self.model[place].trainable = trainable
        self.frozen = self.frozen - {place} if trainable else self.frozen | {place}

    def trainable_parameter(self, place, trainable):
        if place not in (0, 3):
            self.model[place].state()[0].trainable = trainable
            (self.frozen_parameters.discard if trainable else self.frozen_parameters.add)(place)

    def assign(self, index, value):
        owner, name, _ = SETTINGS[index]
        before = repr(owner(self.model))
        try:
            setattr(owner(self.model), name, md.Parameter(np.linspace(0, 1, 6)) if name == "bias" else value)
        except ValueError:
            assert repr(owner(self.model)) == before

    def save(self):
        self.model.save(self.path)
        loaded = md.load(self.path)
        np.testing.assert_array_equal(loaded.predict(X), self.model.predict(X))
        assert snapshot(loaded) == snapshot(self.model) and repr(loaded) == repr(self.model)
        assert list(loaded.scales().values()) == list(self.model.scales().values())

    def reload(self):
        self.save()
        self.model = md.load(self.path)

    def copy(self):
        self.model = self.model.copy()


@examples(60)
@given(st.lists(CALLS, min_size=6, max_size=14))
def test_any_sequence_of_calls(tmp_path_factory, calls):
    outputs = []
    for backend in ["numpy", "numba"][: 2 if importlib.util.find_spec("minidl.fast") else 1]:
        with mock.patch.dict(os.environ, MINIDL_BACKEND=backend):
            session = Session(tmp_path_factory.getbasetemp() / "sequence.safetensors")
            for call in [*calls, ("train_step", 9), ("save",)]:
                session.call(*call)
            outputs.append(session.model.predict(X))
    assert outputs[-1] == pytest.approx(outputs[0], abs=1e-3)
