"""Cross-entropy with a label at each position of a sequence or an image."""

import numpy as np
import pytest

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
SETTINGS = [{}, {"ignore": 0}, {"ignore": -100, "label_smoothing": 0.1}, {"ignore": 9, "class_weight": {1: 3, 2: 0.5}}]


def example(positions, ignore):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(6, *positions, 4)), rng.integers(4, size=(6, *positions))
    if ignore is not None:
        labels[rng.random(labels.shape) < 0.3] = labels[1] = ignore
    return logits, labels


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("positions", [(), (1,), (5,), (3, 2)], ids=str)
def test_it_is_the_loss_of_the_positions_that_count_taken_as_rows(positions, settings):
    logits, labels = example(positions, settings.get("ignore"))
    counts, loss = labels != settings.get("ignore"), md.CrossEntropy(**settings)
    flat = md.CrossEntropy(**settings | {"ignore": None, "from_logits": True})
    value, grad = flat(logits[counts], labels[counts])
    got = md.CrossEntropy(**settings, from_logits=True)(logits, labels)
    assert got[0] == pytest.approx(value) and not got[1][~counts].any()
    np.testing.assert_allclose(got[1][counts], grad, atol=1e-12)

    model = md.Sequential([md.LayerNorm(), md.Softmax()], loss=loss, optimizer=md.SGD(1))
    rows = md.Sequential([md.LayerNorm(), md.Softmax()], loss=flat.but(from_logits=False), optimizer=md.SGD(1))
    expected = rows.evaluate(logits[counts], labels[counts], metrics=["f1", "auc"])
    assert model.evaluate(logits, labels, metrics=["f1", "auc"], batch_size=4) == pytest.approx(expected)
    history = model.fit(logits, labels, batch_size=None, verbose=False)
    assert history["accuracy"] == [expected["accuracy"]]
    rows.train_step(logits[counts], labels[counts])
    np.testing.assert_allclose(model.get_weights(), rows.get_weights(), atol=1e-6)


def test_it_is_pytorchs():
    torch = pytest.importorskip("torch")
    logits, labels = example((5,), -100)
    theirs = torch.nn.functional.cross_entropy(
        torch.tensor(logits).transpose(1, 2), torch.tensor(labels), torch.tensor([1, 3, 1, 1.0], dtype=torch.float64)
    )
    assert md.CrossEntropy(class_weight={1: 3}, from_logits=True, ignore=-100)(logits, labels)[0] == pytest.approx(
        theirs.item()
    )


def test_a_probability_of_zero_has_a_finite_loss_where_subnormals_are_flushed():
    torch = pytest.importorskip("torch")
    torch.set_flush_denormal(True)
    try:
        value, _ = md.CrossEntropy()(np.float32([[1, 0]]), [1])
    finally:
        torch.set_flush_denormal(False)
    assert value == pytest.approx(103.279, abs=1e-3)


def test_class_weights_may_be_changed_in_place():
    model, data = md.Sequential([md.Softmax()], loss=md.CrossEntropy(class_weight={1: 1})), example((5,), None)
    model.evaluate(*data)
    model.loss.class_weight[1] = 9.0
    assert model.evaluate(*data) == model.evaluate(*data, loss=md.CrossEntropy(class_weight={1: 9}))


def test_one_hot_positions_are_labels():
    logits, labels = example((5,), None)
    model = md.Sequential([md.Softmax()], loss=md.CrossEntropy(class_weight={1: 3}))
    assert model.evaluate(logits, np.eye(4)[labels]) == pytest.approx(model.evaluate(logits, labels))


@pytest.mark.parametrize(
    ("labels", "loss", "message"),
    [
        (np.zeros(6), md.CrossEntropy(), r"Flatten\(\).*GlobalAvgPool1D"),
        (np.zeros(6), md.MeanSquaredError(), r"Flatten\(\)"),
        (np.eye(4)[[0] * 6], md.CrossEntropy(), r"Flatten\(\)"),
        (np.zeros((6, 3)), md.CrossEntropy(), r"\(6, 5, 4\).*\(6, 3\)"),
        (np.full((6, 5), -1), md.CrossEntropy(), r"y\[0, 0\] is -1.*ignore="),
        (np.zeros((6, 5)), md.CrossEntropy(ignore=0), "is ignored"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, loss, message):
    with pytest.raises(ValueError, match=message):
        md.Sequential([md.Softmax()]).evaluate(example((5,), None)[0], labels, loss=loss)
