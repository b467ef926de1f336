"""Metrics against scikit-learn, in each form that they take classes in."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import SEEDS

import minidl as md
from minidl import metrics
from minidl.metrics import accuracy, confusion_matrix, f1, precision, r2, recall


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("sklearn.metrics")


def assert_same_scores(reference, ours, theirs, average):
    assert accuracy(*ours) == pytest.approx(reference.accuracy_score(*theirs))
    expected = reference.precision_recall_fscore_support(*theirs, average=average, zero_division=0)[:3]
    assert (precision(*ours), recall(*ours), f1(*ours)) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@examples(60)
@given(seed=SEEDS, rows=st.integers(1, 30), classes=st.integers(2, 6), one_hot=st.booleans())
def test_scores_for_each_class(reference, seed, rows, classes, one_hot):
    rng = np.random.default_rng(seed)
    labels, scores = rng.integers(classes, size=rows), rng.standard_normal((rows, classes))
    ours, theirs = (np.eye(classes)[labels] if one_hot else labels, scores), (labels, scores.argmax(axis=1))
    assert_same_scores(reference, ours, theirs, "binary" if classes == 2 else "macro")
    np.testing.assert_array_equal(confusion_matrix(*ours), reference.confusion_matrix(*theirs, labels=range(classes)))


@pytest.mark.parametrize("dtype", [int, np.uint8, np.float32])
def test_class_numbers(reference, dtype):
    pair = np.random.default_rng(0).integers(30, size=(2, 500))  # 30 * 30 cells overflow a byte
    assert_same_scores(reference, pair.astype(dtype), pair, "macro")
    np.testing.assert_array_equal(confusion_matrix(*pair.astype(dtype)), reference.confusion_matrix(*pair))


def test_probability_of_class_1(reference):
    rng = np.random.default_rng(0)
    labels, chances = rng.random(50) < 0.3, rng.random((50, 1))
    assert_same_scores(reference, (labels, chances), (labels, chances[:, 0] > 0.5), "binary")


def test_several_labels_a_row(reference):
    true, chances = np.random.default_rng(0).random((2, 80, 3))
    for predicted in (chances, chances > 0.5):
        assert_same_scores(reference, (true > 0.6, predicted), (true > 0.6, chances > 0.5), "macro")


@examples(30)
@given(seed=SEEDS, rows=st.integers(2, 30), outputs=st.integers(1, 3), mean=st.sampled_from([0, 1e6]))
def test_r2(reference, seed, rows, outputs, mean):
    true, error = np.random.default_rng(seed).standard_normal((2, rows, outputs))
    true += mean
    assert r2(true, true + error) == pytest.approx(reference.r2_score(true, true + error))


def test_r2_neither_broadcasts_nor_wraps_around():
    assert r2([1, 2, 3], [[1], [2], [3]]) == 1
    assert r2(np.uint8([0, 200]), np.uint8([200, 0])) == -3


@pytest.mark.parametrize("constant", [2, 0.1])
def test_r2_of_a_constant_target(constant):
    assert r2([constant] * 3, [constant] * 3) == 1
    assert r2([constant] * 3, [constant, constant, 1]) == 0


@pytest.mark.parametrize(
    ("metric", "true", "predicted", "message"),
    [
        (accuracy, [0, 1], [0, 1, 1], r"\(2,\) but y_pred has shape \(3,\)"),
        (accuracy, np.eye(2), np.ones((2, 3)), r"\(2, 2\) but y_pred has shape \(2, 3\)"),
        (accuracy, [], [], "no rows"),
        (f1, ["cat"], [0], "real numbers"),
        (r2, [1, 2], [1, np.nan], r"y_pred\[1\] is nan"),
        (r2, [1, 2], np.eye(2), "shape"),
        (confusion_matrix, [-1, 0], [0, 0], "numbered from 0"),
        (confusion_matrix, [10**6], [0], "at most 9,999"),
        (confusion_matrix, [[1, 1]], [[0.9, 0.8]], "one class a row"),
    ],
)
def test_bad_input_is_refused(metric, true, predicted, message):
    with pytest.raises(ValueError, match=message):
        metric(true, predicted)


def test_each_metric_gets_a_name_of_its_own():
    def loss(true, predicted):
        return 0

    found = metrics.named(["f1", f1, loss, lambda t, p: 1, lambda t, p: 2])
    assert len(found) == 4 and found["f1"] is f1 and "loss" not in found
    with pytest.raises(ValueError, match="one of accuracy"):
        metrics.named("acc")


@pytest.mark.parametrize("classes", [2, 5])
def test_auc_equals_scikit_learns_with_ties_in_every_form(classes):
    reference, rng = pytest.importorskip("sklearn.metrics").roc_auc_score, np.random.default_rng(0)
    y = rng.integers(0, classes, 300)
    counts = rng.integers(1, 4, (300, classes)) + np.eye(classes)[y]
    shares = counts / counts.sum(axis=1, keepdims=True)
    expected = reference(y, shares[:, 1] if classes == 2 else shares, multi_class="ovr")
    for true in (y, y[:, None], np.eye(classes)[y]):
        for scores in [shares, *([shares[:, 1], 9 * shares[:, 1:] - 5] if classes == 2 else [])]:
            assert metrics.auc(true, scores) == pytest.approx(expected)
    several = rng.random((300, classes)) < shares
    assert metrics.auc(several, counts) == pytest.approx(reference(several, counts))


def test_auc_of_logits_is_that_of_their_probabilities():
    rng = np.random.default_rng(0)
    y, logits = rng.integers(0, 3, (20, 7)), rng.normal(0, 3, (20, 7, 3))
    shares = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    assert metrics.auc(y, logits) == pytest.approx(metrics.auc(y.ravel(), shares.reshape(-1, 3)))


def test_auc_needs_both_classes_and_a_score_for_each():
    assert np.isnan(metrics.auc([1, 1], [0.2, 0.9]))
    assert metrics.auc([0, 2], [[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]) == 1
    for true in ([0, 1, 2], [0, 0.5, 1], np.eye(3)):
        with pytest.raises(ValueError, match="auc needs"):
            metrics.auc(true, [0.1, 0.2, 0.3])


@pytest.mark.parametrize("from_logits", [False, True])
def test_fit_and_evaluate_give_auc_the_scores(from_logits):
    model = md.Sequential([md.Dense(1), *([] if from_logits else [md.Sigmoid()])], input_shape=1)
    model.set_weights([[[1]], [0]])  # every row is called class 1, but they are ranked well
    x, y, loss = [[1], [3], [2], [4]], [0, 0, 1, 1], md.BinaryCrossEntropy(from_logits=from_logits)
    assert model.evaluate(x, y, loss=loss, metrics=["auc"])["auc"] == 0.75
    history = model.fit(x, y, loss=loss, optimizer=md.SGD(1e-3), metrics=["auc"], validation_data=(x, y), verbose=False)
    assert history["auc"] == history["val_auc"] == [0.75]


@pytest.mark.parametrize("metric", [accuracy, precision, recall, f1, confusion_matrix])
@pytest.mark.parametrize("shape", [(20, 5), (20, 5, 4)])
def test_class_numbers_in_rows_count_by_position(metric, shape):
    true, predicted = np.random.default_rng(0).integers(3, size=(2, *shape))
    np.testing.assert_array_equal(metric(true, predicted), metric(true.ravel(), predicted.ravel()))


def test_scores_are_matched_to_negative_labels():
    assert accuracy([-1, -1, 1, 1], [-1.7, -0.2, 0.1, -0.1]) == 0.75
    assert accuracy([-1, 0, 1], [-1.7, -0.2, 0.9]) == 1
