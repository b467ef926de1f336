"""Which weights a model has, when a bias is left out or a table is used twice, and reaching them by name."""

import numpy as np
import pytest
import safetensors.numpy
from strategies import assert_close

import minidl as md

TOKENS = np.array([[3, 1, 4, 0], [0, 0, 2, 5]])


def tied_model(padding=None, seed=0):
    table = md.Embedding(6, 4, padding=padding)
    block = md.Residual([md.RMSNorm(), md.SelfAttention(2, kv_heads=1, rotary=100, bias=False)])
    layers = [table, block, md.Dense(4, bias=False), md.Unembed(table), md.Softmax()]
    return md.Sequential(layers, input_shape=(4,), seed=seed, loss=md.CrossEntropy(ignore=0), optimizer=md.Adam(0.05))


@pytest.mark.parametrize("padding", [None, 0])
def test_a_table_stays_one_parameter_through_training_and_a_file(backend, padding, tmp_path):
    model = tied_model(padding)
    md.check_gradients(model, TOKENS)
    history = model.fit(TOKENS, TOKENS, epochs=3, verbose=False)
    assert history["loss"][-1] < history["loss"][0]
    model.save(tmp_path / "model")
    loaded = md.load(tmp_path / "model")
    assert loaded[3].embedding is loaded[0]
    for each in model, loaded:
        each.fit(TOKENS, TOKENS, verbose=False)
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_unembed_neither_pads_nor_ends_padding():
    table = md.Embedding(6, 4, padding=0)
    assert md.Sequential([md.Unembed(table), md.Flatten()]).predict(np.ones((1, 2, 4))).shape == (1, 12)
    with pytest.raises(ValueError, match="Flatten would let the steps"):
        md.Sequential([table, md.Unembed(table), md.Flatten()], input_shape=(3,))


def test_names_are_those_of_the_file(tmp_path):
    model = tied_model()
    model.save(tmp_path / "model")
    named, saved = model.get_weights(named=True), safetensors.numpy.load_file(tmp_path / "model")
    assert {name: array.shape for name, array in named.items()} == {
        "layers.0.weights": (6, 4),
        "layers.1.layers.0.scale": (4,),
        "layers.1.layers.1.weights": (4, 8),
        "layers.1.layers.1.output_weights": (4, 4),
        "layers.2.weights": (4, 4),
    }
    assert_close([*named.values()], model.get_weights(), 0)
    assert_close([*named.values()], [saved[name] for name in named], 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_some_weights_are_set_by_name(dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    model = tied_model()
    expected = model.get_weights()
    expected[0] = np.arange(24).reshape(6, 4) / 8
    model.set_weights({"layers.3.embedding.weights": expected[0].astype(dtype)})
    assert_close(model.get_weights(), expected, 0)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"layers.2.weight": np.ones((4, 4))}, r"no weight named 'layers.2.weight'.*\['layers.2.weights'"),
        ({"layers.2.bias": np.ones(4)}, "no weight named"),
        ({"layers.2.weights": np.ones(4)}, r"layers.2.weights has shape \(4, 4\)"),
        ({"layers.2.weights": np.full((4, 4), np.nan)}, "layers.2.weights.*NaN"),
        ({"layers.3.embedding.weights": np.zeros((6, 4))}, "shared weight"),
    ],
)
def test_a_wrong_mapping_changes_nothing(wrong, message):
    model = tied_model()
    with pytest.raises(ValueError, match=message):
        model.set_weights({"layers.0.weights": np.ones((6, 4))} | wrong)
    assert_close(model.get_weights(), tied_model().get_weights(), 0)


def test_bias_is_a_setting_and_a_parameter():
    plain, bare = md.Sequential([md.Dense(2), md.Dense(2, bias=False)], input_shape=(3,))
    assert (repr(plain), repr(bare), bare.bias) == ("Dense(units=2)", "Dense(units=2, bias=False)", None)
    plain.bias = md.Parameter(np.ones(2))
    for layer, value in (bare, True), (bare, plain.bias), (md.Dense(2), False):
        with pytest.raises(ValueError, match="has a bias cannot change"):
            layer.bias = value
