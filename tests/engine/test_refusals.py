"""Mistakes are refused with their cause, before anything has changed."""

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot, table

import minidl as md
from minidl.support.validation import finite_range

X, Y = table()


def changed(array, position, value):
    array = array.astype(float)
    array[position] = value
    return array


MISTAKES = [
    ({"y": Y + 1}, "from 0 to 2"),
    ({"y": changed(Y, 5, -1)}, r"y\[5\] is -1"),
    ({"y": changed(Y, 6, 1.5)}, r"y\[6\] is 1.5"),
    ({"y": ["cat"] * 48}, "cat.*np.unique"),
    ({"y": Y[:-1]}, "48 rows but y has 47"),
    ({"x": X[:0], "y": Y[:0]}, "no rows"),
    ({"x": [[1, 2], [3]]}, "rows of one length"),
    ({"x": X + 1j}, "real numbers"),
    ({"x": changed(X, (7, 2), np.nan)}, r"x\[7, 2\] is nan"),
    ({"x": changed(X, (3, 1), 1e300)}, r"x\[3, 1\].*float32"),
    ({"x": np.ma.masked_greater(X, 2)}, "is nan"),
    ({"y": changed(Y, 9, np.inf)}, r"y\[9\] is inf"),
    ({"sample_weight": changed(np.ones(48), 4, np.nan)}, r"sample_weight\[4\] is nan"),
    ({"sample_weight": changed(np.ones(48), 4, -1)}, "negative"),
    ({"sample_weight": np.zeros(48)}, "weight of zero"),
    ({"loss": md.CrossEntropy}, r"write CrossEntropy\(\)"),
    ({"loss": md.CrossEntropy(from_logits=True)}, "not logits"),
    ({"loss": md.MeanSquaredError()}, r"\(48, 3\).*\(48,\).*one_hot"),
    ({"optimizer": "adam"}, "minidl.Optimizer"),
    ({"epochs": 0}, "epochs"),
    ({"batch_size": 2.5}, "batch_size"),
    ({"batch_size": 1}, "BatchNorm cannot learn from one row"),
    ({"metrics": ["lift"]}, "lift"),
    ({"validation_split": 1.0}, "validation_split"),
    ({"validation_split": 0.001}, "no rows"),
    ({"validation_split": 0.2, "validation_data": (X, Y)}, "not both"),
    ({"validation_data": X}, r"must be \(x, y\)"),
    ({"validation_data": (X[:, :3], Y)}, "In validation_data"),
    ({"callbacks": [md.EarlyStopping()]}, "val_loss.*validation_split"),
    ({"callbacks": [md.EarlyStopping]}, r"write EarlyStopping\(\)"),
    ({"callbacks": [md.Checkpoint(".")]}, "cannot write"),
]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_refused_fit_changes_nothing(mistake, message, trained, backend):
    model = classifier(md.Standardize(), md.BatchNorm())
    if trained:
        fit(model)
    before, optimizer = snapshot(model), md.SGD(0.1)
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": X, "y": Y, "optimizer": optimizer, "metrics": ["f1"]} | mistake)
    assert snapshot(model) == before
    assert (optimizer.steps, optimizer.steps_per_epoch) == (0, None)


@pytest.mark.parametrize("method", ["fit", "train_step", "evaluate", "gradients"])
def test_a_refusal_does_not_fix_the_input_shape(method, backend):
    model, fresh = classifier(), classifier()
    with pytest.raises(ValueError, match="label"):
        getattr(model, method)(X[:, :2], Y + 1)
    fit(model), fit(fresh)
    assert snapshot(model) == snapshot(fresh)


def test_a_refused_predict_does_not_fix_the_input_shape(backend):
    model = md.Sequential([md.Embedding(3, 2), md.Flatten(), md.Dense(1)])
    with pytest.raises(ValueError, match="from 0 to 2"):
        model.predict([[0, 3]])
    assert model.predict([[0, 1, 2]]).shape == (1, 1)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda: [md.Dense(3)], "from_logits=True"),
        (lambda: [md.Dense(3), md.Sigmoid()], "sum to 1"),
        (lambda: [md.Dense(3), md.ReLU()], "takes probabilities"),
        (lambda: [md.Dense(1), md.Softmax()], "always 1"),
    ],
)
def test_cross_entropy_needs_probabilities(ending, message, backend):
    model = md.Sequential([md.Standardize(), *ending()], seed=0)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        fit(model, loss=md.CrossEntropy(), optimizer=md.Adam())
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: fit(classifier(), (np.zeros((2, 5, 5, 1)), [0, 1])), r"Flatten\(\)"),
        (lambda: classifier().predict(X[0]), r"x\[None\]"),
        (lambda: classifier(input_shape=4).predict(X[0]), r"x\[None\]"),
        (lambda: classifier(input_shape=4).predict(X.reshape(-1, 2, 2)), r"x.reshape\(-1, 4\)"),
        (lambda: md.Dense(784, 30), r"Dense\(30\)"),
        (lambda: md.Sequential([md.ReLU]), r"write ReLU\(\)"),
        (lambda: md.Sequential(md.ReLU()), "as a list"),
        (lambda: classifier(input_shape=(None, 4)), "no batch axis"),
        (lambda: classifier(dtype="float16"), "float32"),
        (lambda: fit(classifier(loss=None)), "loss=CrossEntropy"),
        (lambda: fit(classifier(optimizer=None)), "optimizer=Adam"),
        (lambda: classifier().get_weights(), "input_shape="),
        (lambda: classifier(md.Standardize()).train_step(X, Y), r"adapt\(x\)"),
    ],
)
def test_the_message_says_what_to_type(slip, message):
    with pytest.raises(ValueError, match=message):
        slip()


def test_a_schedule_that_has_run_down_is_refused_until_replaced(backend):
    model = classifier(optimizer=md.SGD(md.CosineDecay(0.1, epochs=1)))
    fit(model)
    before = snapshot(model)
    with pytest.raises(ValueError, match="run its course"):
        fit(model, batch_size=7)
    assert snapshot(model) == before
    model.optimizer.lr = 0.1
    fit(model)
    assert snapshot(model)["state"] != before["state"]


@pytest.mark.parametrize(("last", "message"), [(np.zeros(4), "shapes"), (np.full(3, np.nan), "nan")])
def test_wrong_weights_change_nothing(last, message):
    model = classifier(input_shape=4)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        model.set_weights([*(array + 1 for array in model.get_weights()[:-1]), last])
    assert snapshot(model) == before


def test_the_first_bad_value_of_a_large_array_is_found():
    x = np.zeros((100_000, 4), np.float32, order="F")
    x[90_000, 0] = x[70_000, 3] = -np.inf
    with pytest.raises(ValueError, match=r"x\[70000, 3\] is -inf"):
        classifier().predict(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("last", [0.5, 7, -3, -0.0, np.nan, -np.nan, np.inf, -np.inf])
def test_the_range_of_a_large_array_that_starts_at_zero_is_exact(dtype, last):
    x = np.zeros((3000, 1000), dtype)
    x[::7, 3] = 1
    x[-1, -1] = last if dtype != np.uint8 else 9
    for view in (x, x[:, 1::2], x.T, x[-600:]):
        if np.isfinite(x[-1, -1]):
            assert finite_range("x", view) == (view.min(), view.max())
        else:
            with pytest.raises(ValueError, match=rf"x\[{view.shape[0] - 1}, {view.shape[1] - 1}\] is"):
                finite_range("x", view)
