"""The last assignment to `trainable` wins at any depth, through slices, copies and files."""

import pytest
from fixtures.models import table, weights
from fixtures.sampling import examples
from hypothesis import example, given
from hypothesis import strategies as st

import minidl as md

X = table(8)[0]
#: How to reach each part, and which of the four Dense layers it holds.
PARTS = {
    "model": (lambda model: model, {0, 1, 2, 3}),
    "first": (lambda model: model[0], {0}),
    "body": (lambda model: model[1], {1, 2}),
    "inner": (lambda model: model[1][0], {1}),
    "block": (lambda model: model[1][1], {2}),
    "deepest": (lambda model: dense_layers(model)[2], {2}),
    "front": (lambda model: model[:2], {0, 1, 2}),
    "back": (lambda model: model[1:], {1, 2, 3}),
    "inner slice": (lambda model: model[1][1:], {2}),
}
ASSIGNMENTS = st.tuples(st.sampled_from([*PARTS]), st.booleans())


def dense_layers(model):
    return [layer for layer in model.walk() if isinstance(layer, md.Dense)]


@examples(200)
@example(actions=[("model", False), ("front", True), "save"])
@given(actions=st.lists(ASSIGNMENTS | st.sampled_from(["save", "copy"]), max_size=6))
def test_the_last_assignment_wins(actions, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    layers = [md.Dense(4), md.Sequential([md.Dense(4), md.Residual([md.Dense(4)])]), md.Dense(4)]
    model = md.Sequential(layers, input_shape=4, seed=0, loss=md.MeanSquaredError(), optimizer=md.SGD(0.01))
    learning, path = {0, 1, 2, 3}, tmp_path_factory.getbasetemp() / "thawed.safetensors"
    for action in actions:
        if action == "save":
            model.save(path)
            model = md.load(path)
        elif action == "copy":
            model = model.copy()
        else:
            (reach, held), is_on = PARTS[action[0]], action[1]
            reach(model).trainable = is_on
            learning = learning | held if is_on else learning - held
        for name, (reach, held) in PARTS.items():
            assert reach(model).trainable == bool(held & learning), name
        before = [*map(weights, dense_layers(model))]
        if learning:
            model.train_step(X, X)
        else:
            with pytest.raises(ValueError, match="Nothing in this model can learn"):
                model.fit(X, X, verbose=False)
        assert {i for i, layer in enumerate(dense_layers(model)) if weights(layer) != before[i]} == learning
