"""Attributes that built-in objects are given after they are made."""

import json

import numpy as np
import pytest
from fixtures.models import classifier, fit, stateful

import minidl as md
from minidl.storage import file

NAMES = np.array(["cat", "", "crème brûlée"])
VALUES = [["cat", "dog"], list(NAMES), {"version": (1, 2.5)}, None, np.eye(2), NAMES, NAMES.astype(object)]
VALUES += [np.array([NAMES, NAMES]).T, NAMES[:0], np.array("one")]


class Subclass(md.Sequential):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("value", VALUES, ids=repr)
@pytest.mark.parametrize("kind", [md.Sequential, Subclass])
def test_they_come_back_from_a_file_and_are_saved_again(kind, value, path):
    def owners(model):
        return model, model[0], model[0][0], model.loss, model.optimizer

    model = kind([classifier()], input_shape=4, loss=md.CrossEntropy(), optimizer=md.SGD())
    for owner in owners(model):
        owner.note = value
    model.save(path)
    md.load(path).save(path)
    for owner in owners(md.load(path)):
        assert type(owner.note) is type(value) and getattr(owner.note, "dtype", 0) == getattr(value, "dtype", 0)
        assert np.array_equal(owner.note, value)


def test_standardize_still_matches_columns_by_name(path):
    table = pytest.importorskip("pandas").DataFrame({"grams": [10, 30], "years": [5, 1]})
    md.Sequential([md.Standardize().adapt(table)], input_shape=2).save(path)
    assert md.load(path).predict(table[["years", "grams"]]).tolist() == [[-1, 1], [1, -1]]


def test_one_that_no_file_can_hold_is_named_and_costs_no_weights(path):
    model = classifier(input_shape=4)
    model.tokenize = str.split
    with pytest.warns(UserWarning, match=r"Sequential\.tokenize is not saved"):
        model.save(path)
    assert np.array_equal(md.load(path).get_weights()[0], model.get_weights()[0])


@pytest.mark.filterwarnings("error")
def test_use_adds_none(backend, path):
    model = stateful()
    fit(model, validation_split=0.25, callbacks=[md.EarlyStopping()])
    model.train_step(np.eye(4), [0, 1, 2, 0])
    model.backward(model.forward(np.eye(4), ctx := model.context(training=True)), ctx)
    model.optimizer.step(model.parameters())
    model.predict(np.eye(4))
    model.save(path)
    assert "additions" not in json.loads(file.read(path)[0])


@pytest.mark.parametrize("name", ["units", "weights", "forward", "rowwise", "_arguments"])
def test_a_file_cannot_replace_what_a_layer_has(name, path):
    classifier(input_shape=4).save(path)
    text, tensors = file.read(path)
    path.write_bytes(file.to_bytes(json.dumps(json.loads(text) | {"additions": {"layers.0": {name: 1}}}), tensors))
    with pytest.raises(ValueError, match=f"would replace the {name} of Dense"):
        md.load(path)
