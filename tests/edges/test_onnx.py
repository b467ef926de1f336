import json
import os
import runpy
import sys

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given, reject
from hypothesis import strategies as st
from strategies import SEEDS, fitted, indices_for, sequence_stacks

import minidl
from minidl import (
    AvgPool2D,
    BatchNorm,
    Conv2D,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAvgPool2D,
    Layer,
    LayerNorm,
    MaxPool2D,
    Parallel,
    ReLU,
    Residual,
    Select,
    Sequential,
    Softmax,
    Standardize,
    Tanh,
)

onnx = pytest.importorskip("onnx")
runner = pytest.importorskip("edges.onnx_runner")
export = pytest.importorskip("minidl.onnx").export

LAYERS = [
    kind
    for kind in vars(minidl).values()
    if isinstance(kind, type) and issubclass(kind, Layer) and kind not in (Layer, minidl.CrossAttention)  # it takes two
]
# A layer that is not listed here is made with no arguments.
MAKERS = {
    "Conv2D": lambda kind: kind(3, (3, 2)),
    "Conv1D": lambda kind: kind(3, 2, padding="causal"),
    "ConvTranspose2D": lambda kind: kind(2, (3, 2), stride=2),
    "RNN": lambda kind: kind(3, reverse=True),
    "GRU": lambda kind: kind(3, return_sequences=True),
    "LSTM": lambda kind: kind(3),
    "SelfAttention": lambda kind: kind(3, dropout=0.5),
    "PositionEmbedding": lambda kind: kind(6),
    "Parallel": lambda kind: kind([Dense(2), [], [Dense(3), Tanh()]]),
    "Select": lambda kind: kind([2, 0, -1]),
    "Upsample2D": lambda kind: kind((3, 7)),
    "Dense": lambda kind: kind(5),
    "Dropout": lambda kind: kind(0.5),
    "Embedding": lambda kind: kind(9, 4),
    "Unembed": lambda kind: kind(Embedding(9, 3)),
    "LeakyReLU": lambda kind: kind(0.3),
    "BatchNorm": lambda kind: kind(eps=0.1),
    "LayerNorm": lambda kind: kind(eps=0.1),
    "RandomShift": lambda kind: kind(2),
    "Reshape": lambda kind: kind((2, -1)),
    "Residual": lambda kind: kind([LayerNorm(), Tanh()]),
    "Sequential": lambda kind: kind([Flatten(), Dense(3)]),
}


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    """Most models here predict once, which is over sooner than recording them."""
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")


def scrambled(layers, shape, dtype="float32"):
    """A model in which no weight or statistic has its starting value."""
    model, rng = Sequential(layers, input_shape=shape, seed=0, dtype=dtype), np.random.default_rng(0)
    for parameter in model.state():
        low, high = (-0.7, 0.7) if parameter.trainable else (0.5, 2)
        parameter.value[...] = rng.uniform(low, high, parameter.value.shape)
    return model


def exported(model, folder):
    export(model, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return folder / "model.onnx"


def assert_matches(model, folder, *batches):
    """On these batches, or else on random ones: of the shape that it was built for, and with longer free axes."""
    path, rng = exported(model, folder), np.random.default_rng(1)
    dtype, declared = runner.declared_input(path)
    longer = [size + isinstance(name, str) for size, name in zip(model.input_shape, declared[1:], strict=True)]
    for x in batches or [
        rng.integers(0, 9, shape) if model.takes_indices else rng.normal(0, 2, shape)
        for shape in [(1, *model.input_shape), (7, *(longer if takes(model, longer) else model.input_shape))]
    ]:
        x = np.asarray(x, dtype)
        found, expected = runner.run(path, x), model.predict(x)
        assert (found.shape, found.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max() / 4))
    return dtype, declared


def takes(model, shape):
    try:
        model.output_shape(tuple(shape))
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", LAYERS)
def test_every_layer_matches_predict_on_every_rank_that_it_takes(kind, dtype, tmp_path):
    tried = 0
    for shape in [(), (6,), (4, 3), (7, 6, 3), (2, 3, 2, 4)]:
        layer = MAKERS.get(kind.__name__, lambda kind: kind())(kind)
        try:
            model = scrambled([layer], shape, dtype)
        except ValueError:
            continue
        assert_matches(model, tmp_path)
        tried += 1
    assert tried


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@pytest.mark.parametrize("kind", [Conv2D, minidl.ConvTranspose2D, MaxPool2D, AvgPool2D])
@examples(50)
@given(
    image=pairs(1, 9), size=pairs(1, 5), stride=pairs(1, 4), padding=st.sampled_from(["valid", "same"]) | pairs(0, 2)
)
def test_windows_match_at_any_size_stride_and_padding(tmp_path, kind, image, size, stride, padding):
    try:
        layer = kind(*([] if "Pool" in kind.__name__ else [2]), size, stride=stride, padding=padding)
        model = scrambled([layer], (*image, 3))
    except ValueError:
        reject()
    assert_matches(model, tmp_path)


@examples(75)
@given(layers=sequence_stacks() | sequence_stacks(summarised=True), padding=st.sampled_from([0, None]), seed=SEEDS)
def test_sequence_models_match_at_any_length_and_with_any_padding(tmp_path, layers, padding, seed):
    rng = np.random.default_rng(seed)
    model = fitted([Embedding(9, 4, padding=padding), *layers], (8,), rng) or reject()
    batches = [indices_for(model, (6, steps), rng) for steps in (8, 9, 13, 1) if takes(model, [steps])]
    declared = assert_matches(model, tmp_path, *batches, np.zeros((1, 8)))
    assert declared == (np.int64, ["batch", "axis_1"])


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [Conv2D(6, (2, 3), stride=(2, 1), padding="same", dilation=(3, 2), groups=2, bias=False)], (7, 6, 4)),
        (lambda: [Conv2D(8, 3, dilation=2, groups=4), minidl.ConvTranspose2D(2, 2, bias=False)], (7, 6, 4)),
        (lambda: [minidl.Conv1D(6, 3, padding="causal", dilation=2, groups=2, bias=False)], (5, 4)),
        (lambda: [Dense(3, bias=False), minidl.GELU(exact=True)], (5, 4)),
        (lambda: [minidl.SelfAttention(4, kv_heads=1, rotary=50)], (5, 8)),
    ],
)
def test_settings_match(layers, shape, tmp_path):
    assert assert_matches(scrambled(layers(), shape), tmp_path)[1][1] == "axis_1"


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("index", [-1, slice(1, None), slice(None, None, -2), slice(-2, 0, -1), slice(99)], ids=str)
def test_select_matches_at_any_size(index, axis, tmp_path):
    assert_matches(scrambled([Select(index, axis=axis)], (4, 5)), tmp_path)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer_is_one_operator(kind, tmp_path):
    assert_matches(scrambled([getattr(minidl, kind)(4, return_sequences=True, reverse=True)], (50, 3)), tmp_path)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert kind in operators
    assert len(operators) < 10


def test_the_input_is_int64_only_if_it_is_all_indices_and_fixed_only_where_the_weights_fix_it(tmp_path):
    text = Sequential([Embedding(9, 4, padding=0), minidl.GRU(3)])
    pair = scrambled([Parallel([[Select(i, axis=1), text] for i in (0, 1)], merge="multiply")], (2, 5))
    assert assert_matches(pair, tmp_path, [[[1, 2, 0], [0, 0, 8]]])[0] == np.int64
    table = scrambled([Parallel([[Select(0), Embedding(9, 2)], Select(slice(1, None))]), Dense(1)], (3,))
    declared = assert_matches(table, tmp_path, [[8, 0.5, -1.5]])
    assert declared == (np.float32, ["batch", 3])
    assert assert_matches(scrambled(convolutional(), (11, 9, 2)), tmp_path)[1] == ["batch", "axis_1", "axis_2", 2]
    assert assert_matches(scrambled([MaxPool2D(), Flatten(), Dense(1)], (6, 6, 1)), tmp_path)[1] == ["batch", 6, 6, 1]


def test_unix_times_keep_their_digits_inside_a_branch(tmp_path):
    x = np.array([[3, 1.7e9], [5, 1.7e9 + 60], [0, 1.7e9 + 7]])
    branches = [[Select(0), Embedding(9, 2)], [Select([1]), Standardize().adapt(x[:, 1:]), Tanh()]]
    model = Sequential([Parallel(branches), Dense(1)], input_shape=2, dtype="float64")
    np.testing.assert_allclose(runner.run(exported(model, tmp_path), x), model.predict(x), atol=1e-6)


@pytest.mark.parametrize("row", [[1, 0, 2], [1, 2, 3, 4]], ids=["padding in the middle", "longer than the positions"])
def test_a_sequence_that_predict_refuses_is_an_error(row, tmp_path):
    path = exported(scrambled([Embedding(9, 2, padding=0), minidl.PositionEmbedding(3)], (3,)), tmp_path)
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        runner.run(path, np.array([row]))


def convolutional():
    block = Residual([Conv2D(8, 3, padding="same"), BatchNorm(), Tanh()])
    stem = Sequential([Standardize(), Conv2D(8, 4, stride=2, padding="same"), BatchNorm(), ReLU()])
    pools = [MaxPool2D(2, padding="same"), AvgPool2D(2, padding="same"), GlobalAvgPool2D()]
    return [stem, block, block, *pools, Dropout(0.2), Dense(4), Softmax()]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (convolutional, (11, 9, 2)),
        (lambda: [Dense(6), BatchNorm(), ReLU(), Dense(3), minidl.LeakyReLU(0), minidl.GELU()], (4,)),
        (lambda: [Sequential([Embedding(9, 4)]), LayerNorm(), Flatten(), Dense(2)], (3,)),
        (lambda: [Flatten(), Embedding(9, 4)], (3, 2)),
        (lambda: [Residual([Embedding(9, 1), Flatten()])], (3,)),
        (lambda: [Residual([]), Sequential([])], (3,)),
        (lambda: [], (3,)),
    ],
)
def test_whole_models_match(layers, shape, tmp_path, backend):
    assert_matches(scrambled(layers(), shape), tmp_path)


def test_the_file_is_pinned_and_stores_a_shared_dense_once_as_gemm(tmp_path):
    shared = Dense(4)
    assert_matches(scrambled([shared, Tanh(), Residual([shared])], (4,)), tmp_path)
    file = onnx.load(tmp_path / "model.onnx")
    assert (file.ir_version, [opset.version for opset in file.opset_import]) == (8, [17])
    assert [node.op_type for node in file.graph.node].count("Gemm") == len(file.graph.initializer) == 2


def test_column_names_are_kept(tmp_path):
    table = pytest.importorskip("pandas").DataFrame({"größe": [1.0, 2.0], "age": [3.0, 5.0]})
    model = Sequential([Standardize(), Dense(1)], loss=minidl.MeanSquaredError(), optimizer=minidl.SGD(0.1))
    model.fit(table, [0, 1], verbose=False)
    metadata = runner.metadata(exported(model, tmp_path))
    assert json.loads(metadata["columns"]) == ["größe", "age"]


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_outside_the_table_is_an_error_as_in_predict(index, tmp_path):
    path = exported(scrambled([Embedding(9, 2)], (1,)), tmp_path)
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        runner.run(path, np.array([[index]]))


class Cube(Layer):
    def forward(self, x, ctx):
        return x**3


class Doubled(Dense):
    def forward(self, x, ctx):
        return 2 * super().forward(x, ctx)


class Negated(Sequential):
    def forward(self, x, ctx):
        return -super().forward(x, ctx)


class Unscaled(LayerNorm):
    def normalize(self, centred, variance, ctx):
        return centred


class Block(Sequential):
    def __init__(self, units):
        super().__init__([Dense(units), ReLU()])


def test_every_layer_that_is_not_traceable_is_named_with_its_place(tmp_path):
    model = Sequential([Doubled(3), Residual([ReLU(), Cube()]), Negated([]), Unscaled()], input_shape=3)
    with pytest.raises(ValueError, match="Cannot export") as refusal:
        export(model, tmp_path / "model.onnx")
    for name in ("Doubled (model.layers.0)", "Cube (model.layers.1.layers.1)", "Negated", "Unscaled", "traceable"):
        assert name in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_subclass_that_only_arranges_layers_is_exported(tmp_path):
    assert_matches(scrambled([Block(5), Block(2)], (3,)), tmp_path)


def test_models_that_do_not_fit_a_file_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no weights yet"):
        export(Sequential([Dense(2)]), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="must be a minidl"):
        export(Dense(2), tmp_path / "model.onnx")
    model = Sequential([Dense(1)], input_shape=1, dtype="float64")
    model.set_weights([[[1e60]], [0]])
    with pytest.raises(ValueError, match=r"finite in float32, but one is 1e\+60"):
        export(model, tmp_path / "model.onnx")
    monkeypatch.setattr("minidl.onnx.MAX_BYTES", 7)
    with pytest.raises(ValueError, match="the model has 8"):
        export(model, tmp_path / "model.onnx")


TIMES = 1_700_000_050 + np.arange(300.0)[:, None]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("before", "dtype"), [([], "float32"), ([], "float64"), ([Flatten()], "float64")])
def test_unix_times_go_in_as_float64_and_keep_their_digits(tmp_path, before, dtype):
    layers = [*before, Sequential([Standardize().adapt(TIMES)], dtype=dtype), Dense(3), minidl.LeakyReLU()]
    model = Sequential(layers, input_shape=1, dtype=dtype, seed=0)
    found = runner.run(exported(model, tmp_path), TIMES)
    assert found.dtype == np.float32 and len(np.unique(found[:, 0])) == len(TIMES)
    np.testing.assert_allclose(found, model.predict(TIMES), atol=1e-5)


def test_a_classifier_exports_with_its_scaling_and_labels(tmp_path):
    pytest.importorskip("pandas")
    wine = pytest.importorskip("sklearn.datasets").load_wine(as_frame=True)
    classifier = pytest.importorskip("minidl.sklearn").Classifier(epochs=20, random_state=0)
    with pytest.raises(ValueError, match="Call fit first"):
        export(classifier, tmp_path / "model.onnx")
    classifier.fit(wine.data, wine.target_names[wine.target])
    for model in (classifier.model_, classifier):
        path = exported(model, tmp_path)
        found = runner.run(path, wine.data.to_numpy(np.float32))
        np.testing.assert_allclose(found, classifier.predict_proba(wine.data), atol=1e-5)
    names = {key: json.loads(value) for key, value in runner.metadata(path).items()}
    assert names == {"columns": wine.feature_names, "classes": list(wine.target_names)}


@pytest.mark.parametrize("x", [TIMES, np.float32(TIMES - TIMES[0])], ids=["from times", "from float32"])
@pytest.mark.parametrize("y", [TIMES, 3 * (TIMES - TIMES[0])], ids=["to times", "to small numbers"])
def test_a_regressor_exports_in_the_units_of_its_targets(tmp_path, x, y):
    regressor = pytest.importorskip("minidl.sklearn").Regressor(epochs=30, random_state=0).fit(x, y)
    found = runner.run(exported(regressor, tmp_path), x)
    np.testing.assert_allclose(found, regressor.predict(x), rtol=0, atol=1e-2)
    assert abs(found - y).mean() < y.std() / 10


def test_a_failed_write_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        export(scrambled([Dense(2)], (3,)), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install onnx$"):
        runpy.run_path(minidl.onnx.graph.__file__)
