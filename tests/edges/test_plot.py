import io
import pickle
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

matplotlib = pytest.importorskip("matplotlib")

from matplotlib import pyplot as plt  # noqa: E402

import minidl as md  # noqa: E402
from minidl import SGD, Conv2D, Dense, Dropout, Flatten, MaxPool2D, MeanSquaredError, ReLU, Reshape, Sequential, plot  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a layout that collapses
IMAGES = np.random.default_rng(0).random((4, 8, 8, 1))
CORNERS = [[-2, -2], [-2, 2], [2, -2], [2, 2]]
AWKWARD = ["$\\nonsense{$", "_hidden"]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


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


@pytest.mark.parametrize(
    ("layers", "shape", "drawing"),
    [
        ([md.Embedding(9, 64), Dense(2)], (5,), (64, 2)),
        ([Dense(2)], (8, 8, 3), (3, 2)),
        ([md.LSTM(64), Dense(2)], (5, 3), (64, 2)),
        ([md.Parallel([[], md.Tanh()]), Flatten(), Dense(2)], (8, 8, 1), (8, 16)),
        ([md.Parallel([[], Dense(3)]), Dense(2)], (4,), (4, 3)),
        ([Sequential([Flatten()]), Dense(2)], (9, 8, 1), (9, 8)),
    ],
    ids=["each step", "each pixel", "no pixels", "after branches", "in a branch", "nested"],
)
def test_the_first_dense_is_drawn_wherever_it_stands(layers, shape, drawing):
    assert picture(plot.first_layer_weights(Sequential(layers, input_shape=shape)).axes[0]).shape == drawing


def test_other_channel_counts_go_side_by_side_and_count_limits_the_tiles():
    figure = drawn(plot.first_layer_weights(Sequential([Conv2D(99, 3)], input_shape=(5, 5, 2)), count=4))
    assert [picture(axes).shape for axes in figure.axes] == [(3, 6)] * 4
    assert "4 of the 99 filters" in figure.get_suptitle()


def test_runs_are_compared_in_a_colour_each():
    runs = {"a": {"loss": [3, 2], "val_loss": [4, 3]}, 0.1: {"loss": [1, 1, 1], "f1": [0, 0, 1]}}
    loss, f1 = drawn(plot.curves(runs)).axes
    assert [(line.get_label(), line.get_color(), line.get_linestyle()) for line in (*loss.lines, *f1.lines)] == [
        ("a, training", "C0", "-"),
        ("a, validation", "C0", "--"),
        *[("0.1, training", "C1", "-")] * 2,
    ]
    [axes] = plot.curves(list(runs.values()), metrics=["f1"]).axes
    assert [(line.get_label(), line.get_ydata().tolist()) for line in axes.lines] == [("run 2, training", [0, 0, 1])]


def linear(weights, *after, **settings):
    model = Sequential([Dense(len(weights[0])), *after], input_shape=len(weights), **settings)
    model.set_weights([weights, np.zeros(len(weights[0]))])
    return model


def colour_at(figure, point):
    """The number of the class whose colour the map has there."""
    figure.axes[0].get_legend().set_visible(False)
    figure.canvas.draw()
    column, height = figure.axes[0].transData.transform(point).astype(int)
    pixel = np.asarray(figure.canvas.buffer_rgba())[-height, column, :3] / 255
    return np.abs(0.8 + 0.2 * np.array(matplotlib.colormaps["tab10"].colors) - pixel).sum(axis=1).argmin()


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (linear([[0, 1], [0, 0]], md.Softmax()), np.eye(2)[[0, 0, 1, 1]]),
        (linear([[1], [0]], md.Sigmoid()), [False, False, True, True]),
        (linear([[1], [0]], loss=md.BinaryCrossEntropy(from_logits=True)), [[0], [0], [1], [1]]),
        (linear([[1], [0]], md.Tanh()), [-1, -1, 1, 1]),
    ],
)
def test_the_boundary_of_two_classes_is_where_the_model_changes_its_mind(model, y):
    figure = plot.decision_boundary(model, CORNERS, y)
    assert [colour_at(figure, (x, 1)) for x in (-0.1, 0.1)] == [0, 1]
    dots = [each.get_offsets().tolist() for each in figure.axes[0].collections if each.get_zorder() == 3]
    assert dots == [CORNERS[:2], CORNERS[2:]]


@pytest.mark.parametrize("kind", ["model", "estimator", "pipeline"])
def test_the_map_of_a_dataframe_agrees_with_predict(kind):
    pandas, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    centres = [(0, 0), (9, 0), (0, 900)]
    table = pandas.DataFrame(np.repeat(centres, 20, axis=0) + rng.normal(0, [1, 100], (60, 2)), columns=["cm", "g"])
    y = np.repeat(["ant", "bee", "cat"], 20)
    pipeline, svm, scalers = (pytest.importorskip(f"sklearn.{name}") for name in ("pipeline", "svm", "preprocessing"))
    model = (
        pipeline.make_pipeline(scalers.StandardScaler(), svm.SVC())
        if kind == "pipeline"
        else md.sklearn.Classifier(8, epochs=30, random_state=0)
    )
    model.fit(table, y)
    if kind == "model":  # which matches columns by name
        model, table, y, centres = model.model_, table[["g", "cm"]], np.arange(60) // 20, np.fliplr(centres)
    [axes] = plot.decision_boundary(model, table, y).axes
    assert [axes.get_xlabel(), axes.get_ylabel()] == list(table)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [str(label) for label in y[::20]]
    assert [colour_at(plot.decision_boundary(model, table[::7]), point) for point in centres] == [0, 1, 2]


PLOTS = {
    "curves": lambda **where: plot.curves({"loss": [2, 1], "f1": [0, 1]}, **where),
    "confusion": lambda **where: plot.confusion_matrix(range(21), range(21), **where),
    "mistakes": lambda **where: plot.worst_mistakes(IMAGES, [0] * 4, [1] * 4, **where),
    "tiles": lambda **where: plot.first_layer_weights(Sequential([Dense(3)], input_shape=64), **where),
    "matrix": lambda **where: plot.first_layer_weights(linear(np.eye(2)), **where),
    "boundary": lambda **where: plot.decision_boundary(linear(np.eye(2)), CORNERS, **where),
}


@pytest.mark.parametrize("make", PLOTS.values(), ids=PLOTS)
def test_each_plot_draws_in_the_axes_given_and_nowhere_else(make):
    figure = plt.figure()
    left, right, below = *figure.subfigures(2)[0].subplots(1, 2), figure.add_subplot(212)
    assert make(ax=left) is figure and plt.get_fignums() == [figure.number]
    assert all(axes.has_data() for axes in left.child_axes or [left])
    assert make(ax=[right]) is figure and right.has_data() and not below.has_data()
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize("make", PLOTS.values(), ids=PLOTS)
def test_pyplot_has_each_plot_to_show(make):
    figure = make()
    assert [plt.figure(number) for number in plt.get_fignums()] == [figure]
    assert len(pickle.loads(pickle.dumps(figure)).axes) == len(figure.axes)


def test_a_loop_leaves_few_figures_open_and_the_users_own_alone():
    own = plt.figure()
    figures = [plot.curves({"loss": [1]}) for _ in range(25)]
    assert [plt.figure(number) for number in plt.get_fignums()].count(own) == 1 and len(plt.get_fignums()) == 17
    drawn(figures[0])


def test_another_thread_opens_no_window():
    with ThreadPoolExecutor() as pool:
        drawn(pool.submit(PLOTS["curves"]).result())
    assert not plt.get_fignums()


def test_a_notebook_shows_each_plot_once():
    pytest.importorskip("matplotlib_inline")
    code = """
import matplotlib
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
shell = InteractiveShell.instance()
shell.enable_gui = lambda gui: None
matplotlib.use("module://matplotlib_inline.backend_inline")
shell.run_cell("import minidl as md, matplotlib.pyplot as plt; h = {'loss': [1]}")
for cell in ["md.plot.curves(h)", "f = md.plot.curves(h)", "f", "md.plot.curves(h); plt.show()",
             "md.plot.curves(h, ax=plt.subplots()[1])", "display(md.plot.curves(h))"]:
    with capture_output() as shown:
        shell.displayhook.write_format_data = lambda data, metadata=None: shell.display_pub.publish(data)
        shell.run_cell(cell).raise_error()
    assert sum("image/png" in each.data for each in shown.outputs) == 1, cell
with capture_output() as shown:
    shell.run_cell("for _ in range(18): md.plot.curves(h)")
assert len(shown.outputs) == 18
"""
    subprocess.run([sys.executable, "-c", code], check=True)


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
        lambda: plot.curves({name: {"loss": [1]} for name in AWKWARD}),
        lambda: plot.decision_boundary(linear(np.eye(2)), CORNERS, names=AWKWARD),
        weights_of_a_table,
    ],
)
def test_users_text_stays_text(make):
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        make().savefig(file, format="svg")
    assert all(re.search(f"{re.escape(name)}(, training)?</text>", file.getvalue()) for name in AWKWARD)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: plot.curves({}), "no epochs yet"),
        (lambda: plot.curves(Sequential([])), "such as model.history"),
        (lambda: plot.curves([]), "no epochs yet"),
        (lambda: plot.curves({"a": Sequential([])}), "such as model.history"),
        (lambda: plot.curves({"loss": [1]}, metrics="f1"), r"some of \['loss'\]"),
        (lambda: plot.curves({"loss": [1]}, ax=plt.figure()), "ax must be"),
        (lambda: plot.decision_boundary(linear(np.eye(3)), np.eye(3)), "two features"),
        (lambda: plot.decision_boundary(linear(np.eye(2)), CORNERS, list("abab")), "but y has 'a'"),
        (lambda: plot.decision_boundary(linear([[1], [1]]), CORNERS, [0, 1, 2, 3]), "but y has 2"),
        (lambda: plot.decision_boundary(Dense(2), CORNERS), "fitted classifier"),
        (lambda: plot.confusion_matrix([0, 2], [0, 1], ["a", "b"]), "3 classes but only 2 names"),
        (lambda: plot.confusion_matrix([0, 1], [0, 1], {0: "a", 1: "b"}), "must be a list"),
        (lambda: plot.worst_mistakes(np.ones((2, 5)), [0, 1], [0, 1]), "must hold images"),
        (lambda: plot.worst_mistakes(IMAGES, [0, 1], [0, 1]), "y_true"),
        (lambda: plot.worst_mistakes(*np.ones((2, 3, 8, 8)), np.ones((3, 8, 8, 2))), "must have one class"),
        (lambda: plot.first_layer_weights(Sequential([Dense(2)])), "no weights yet"),
        (lambda: plot.first_layer_weights(Sequential([ReLU()], input_shape=2)), "no Dense or Conv2D"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("back_end", [pytest.param("agg", marks=pytest.mark.slow), "module://no_such_windows"])
def test_plots_load_on_first_use_need_no_screen_and_change_no_settings(back_end):
    code = f"""
import sys, minidl
assert not {{"matplotlib", "numpy.random", "minidl.data", "minidl.storage"}} & sys.modules.keys()
assert minidl.data.load_mnist and not hasattr(minidl, "plots")
import matplotlib
matplotlib.use({back_end!r})
before = matplotlib.rcParams.copy()
assert minidl.plot.curves(dict(loss=[1]))._repr_png_()
assert not [key for key in before if key != "backend" and before[key] != matplotlib.rcParams[key]]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib$"):
        runpy.run_path(plot.__file__)
