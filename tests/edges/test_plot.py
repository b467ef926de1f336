import io
import runpy
import subprocess
import sys

import numpy as np
import pytest

matplotlib = pytest.importorskip("matplotlib")

from minidl import SGD, Conv2D, Dense, Dropout, Flatten, MaxPool2D, MeanSquaredError, ReLU, Reshape, Sequential, plot  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a layout that collapses
IMAGES = np.random.default_rng(0).random((4, 8, 8, 1))
AWKWARD = ["$\\nonsense{$", "_hidden"]


def drawn(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure


def picture(axes):
    return axes.images[0].get_array()


def test_curves_pair_training_with_validation():
    history = {"loss": [3, 2], "accuracy": [0.1, 0.2], "val_loss": [5, 4], "val_f1": [0.7, 0.8]}
    found = {
        axes.get_title(): {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
        for axes in drawn(plot.curves(history)).axes
    }
    assert found == {
        "loss": {"training": [[1, 3], [2, 2]], "validation": [[1, 5], [2, 4]]},
        "accuracy": {"training": [[1, 0.1], [2, 0.2]]},
        "f1": {"validation": [[1, 0.7], [2, 0.8]]},
    }


@pytest.mark.parametrize("values", [[0.5], [np.nan] * 70 + [0.5, np.inf]])
def test_a_lone_epoch_shows_as_a_dot_on_whole_epochs(values):
    axes = drawn(plot.curves({"loss": values, "never": [np.nan] * len(values)})).axes[0]
    assert axes.lines[0].get_markersize() > 0
    assert axes.get_ylim()[0] < 0.5 < axes.get_ylim()[1] < 1
    assert not (axes.get_xticks() % 1).any()


def test_the_confusion_matrix_has_true_classes_as_rows_and_keeps_unseen_ones():
    [axes] = drawn(plot.confusion_matrix([0, 0, 0, 1], np.eye(2)[[1, 1, 0, 1]], ["a", "b", "c"])).axes
    assert picture(axes).tolist() == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "1", (1, 0): "2", (1, 1): "1"}
    assert (axes.get_ylabel(), axes.get_title()) == ("true", "2 of 4 right (50.00%)")


def test_a_hundred_classes_get_a_colour_bar_and_labels_that_do_not_overlap():
    axes, _ = drawn(plot.confusion_matrix(np.arange(100), np.arange(100))).axes
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert not axes.texts


@pytest.mark.parametrize(
    ("predicted", "titles"),
    [
        ([[0.4, 0.6], [0.3, 0.7], [0.9, 0.1], [1, 0]], {2: "said 0 (90%)\nis 1", 0: "said 1 (60%)\nis 0"}),
        ([[0.6], [0.7], [0.1], [0]], {2: "said 0 (90%)\nis 1", 0: "said 1 (60%)\nis 0"}),
        ([[-4, 6], [3, 7], [9, 1], [1, 0]], {2: "said 0\nis 1", 0: "said 1\nis 0"}),
        ([1, 1, 0, 0], {0: "said 1\nis 0", 2: "said 0\nis 1"}),
    ],
)
def test_mistakes_come_surest_first(predicted, titles):
    figure = drawn(plot.worst_mistakes(IMAGES, [0, 1, 1, 0], predicted))
    for axes, (row, title) in zip(figure.axes, titles.items(), strict=True):
        assert (axes.get_title(), axes.get_xlabel()) == (title, f"row {row}")
        assert np.corrcoef(picture(axes).ravel(), IMAGES[row].ravel())[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("shape", [(64,), (8, 8), (8, 8, 3)])
def test_mistakes_take_any_kind_of_image(shape):
    figure = drawn(plot.worst_mistakes(np.full((3, *shape), 255, np.uint8), np.eye(3), [1, 2, 0], count=2))
    assert [picture(axes).shape[:2] for axes in figure.axes] == [(8, 8)] * 2
    assert figure.get_suptitle() == "3 of 3 wrong: the first 2"


def test_no_mistakes_says_so():
    figure = drawn(plot.worst_mistakes(IMAGES, [0, 1, 1, 0], [0, 1, 1, 0]))
    assert (figure.axes, figure.get_suptitle()) == ([], "No mistakes")


@pytest.mark.parametrize(
    ("layers", "shape", "tile"),
    [
        ([Flatten(), Dropout(0.1), Dense(3)], (4, 6, 1), (4, 6)),
        ([MaxPool2D(2), Sequential([Flatten(), Dense(3)])], (4, 6, 3), (2, 3, 3)),
        ([Dense(3)], (784,), (28, 28)),
        ([Reshape((5, 5, 1)), Conv2D(3, (2, 4))], (25,), (2, 4)),
        ([Conv2D(3, 3)], (5, 5, 3), (3, 3, 3)),
    ],
)
def test_each_unit_is_a_tile_of_its_own_weights(layers, shape, tile):
    model = Sequential(layers, input_shape=shape, seed=0)
    panels = drawn(plot.first_layer_weights(model)).axes
    for axes, weights in zip(panels, np.moveaxis(model.get_weights()[0], -1, 0), strict=True):
        expected = weights.reshape(tile) / np.abs(weights).max()
        np.testing.assert_allclose(2 * picture(axes) - 1, expected, atol=1e-6)


def test_other_channel_counts_go_side_by_side_and_count_limits_the_tiles():
    figure = drawn(plot.first_layer_weights(Sequential([Conv2D(99, 3)], input_shape=(5, 5, 2)), count=4))
    assert [picture(axes).shape for axes in figure.axes] == [(3, 6)] * 4
    assert "4 of the 99 filters" in figure.get_suptitle()


def weights_of_a_table():
    table = pytest.importorskip("pandas").DataFrame(np.eye(2), columns=AWKWARD)
    model = Sequential([Dense(1)], loss=MeanSquaredError(), optimizer=SGD(0.1))
    model.fit(table, [0, 1], verbose=False)
    return plot.first_layer_weights(model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: plot.curves({name: [1, 2] for name in AWKWARD}),
        lambda: plot.confusion_matrix([0, 1], [1, 1], AWKWARD),
        lambda: plot.worst_mistakes(IMAGES[:2], [0, 1], [1, 1], AWKWARD),
        weights_of_a_table,
    ],
)
def test_users_text_stays_text(make):
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        make().savefig(file, format="svg")
    assert all(f"{name}</text>" in file.getvalue() for name in AWKWARD)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plot.curves({}), "no epochs yet"),
        (lambda: plot.curves(Sequential([])), "such as model.history"),
        (lambda: plot.confusion_matrix([0, 2], [0, 1], ["a", "b"]), "3 classes but only 2 names"),
        (lambda: plot.confusion_matrix([0, 1], [0, 1], {0: "a", 1: "b"}), "must be a list"),
        (lambda: plot.worst_mistakes(np.ones((2, 5)), [0, 1], [0, 1]), "must hold images"),
        (lambda: plot.worst_mistakes(IMAGES, [0, 1], [0, 1]), "y_true"),
        (lambda: plot.first_layer_weights(Sequential([Dense(2)])), "no weights yet"),
        (lambda: plot.first_layer_weights(Sequential([ReLU()], input_shape=2)), "no Dense or Conv2D"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_notebook_can_show_a_figure_without_pyplot_or_changed_settings():
    code = """
import sys, matplotlib
before = matplotlib.rcParams.copy()
from minidl import plot
assert plot.curves({"loss": [1]})._repr_png_()
changed = [key for key in before if key != "backend" and before[key] != matplotlib.rcParams[key]]
assert not changed and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib$"):
        runpy.run_path(plot.__file__)
