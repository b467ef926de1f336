"""Attention on long sequences, which is done in blocks, gives what it would if it took all the pairs at once."""

import tracemalloc

import numpy as np
import pytest
from strategies import assert_close

import minidl as md
from minidl.autodiff import grad
from minidl.layers import blocks

SETTINGS = [{}, {"causal": True}, {"causal": True, "kv_heads": 1, "rotary": 100}, {"kv_heads": 2}]


@pytest.fixture
def small_blocks(monkeypatch):
    """Calling it makes 23 steps into several runs of keys and many blocks of queries, with a rest of each."""

    def shrink():
        for name, value in {"FEW": 4, "BLOCK_PAIRS": 1, "FEWEST_QUERIES": 3, "RUN": 2, "MOST_RUNS": 3}.items():
            monkeypatch.setattr(blocks, name, value)

    return shrink


def outputs_and_gradients(model, x, **options):
    outputs = model.predict(x)
    return [outputs, *model.gradients(x, np.ones_like(outputs), loss=md.MeanSquaredError(), **options)]


def reader(padding=None, **settings):
    table = md.Embedding(6, 8, padding=padding, weight_init="glorot_uniform")
    return md.Sequential([table, md.SelfAttention(4, **settings)], input_shape=(1,), seed=0)


def tokens(steps):
    x = np.random.default_rng(0).integers(1, 6, size=(3, steps))
    x[0, :7] = x[1, -5:] = 0
    return x


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_self_attention(backend, small_blocks, settings, padding, capsys):
    expected = outputs_and_gradients(reader(padding, **settings), tokens(23))
    small_blocks()
    assert_close(outputs_and_gradients(reader(padding, **settings), tokens(23)), expected, 1e-5)
    assert "NumPy" not in capsys.readouterr().err


def test_cross_attention_with_a_memory_of_nothing_but_padding(backend, small_blocks):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 23, 4)), rng.normal(size=(3, 9, 5)), np.arange(9) < np.array([[9], [4], [0]])
    expected = outputs_and_gradients(md.Sequential([md.CrossAttention(2)], seed=0), x)
    small_blocks()
    assert_close(outputs_and_gradients(md.Sequential([md.CrossAttention(2)], seed=0), x), expected, 1e-5)
    assert not expected[0][2].any()


def test_long_pieces_equal_the_whole(backend, small_blocks):
    x, model = tokens(23), reader(0, causal=True, kv_heads=2, rotary=100)
    expected = model.copy().predict(x)
    small_blocks()
    first, state = model.advance(x[:, :12])
    assert_close([first, model.advance(x[:, 12:], state)[0]], np.split(expected, [12], axis=1), 1e-5)


def test_first_and_second_derivatives(small_blocks):
    x = np.random.default_rng(0).normal(size=(2, 11, 4))
    layer = md.Sequential([md.SelfAttention(2, causal=True, kv_heads=1)], input_shape=(11, 4), dtype="float64")[0]
    slope = grad(lambda x: (layer(x, md.Context()) ** 2).sum())
    curve = grad(lambda x: (slope(x) ** 2).sum())
    expected = [slope(x), curve(x)]
    small_blocks()
    assert_close([slope(x), curve(x)], expected, 1e-12)


def test_dropout_drops_the_same_weights_in_both_passes_and_on_both_back_ends(backend, small_blocks, monkeypatch):
    small_blocks()
    md.check_gradients(md.SelfAttention(2, causal=True, dropout=0.3), np.random.default_rng(0).normal(size=(2, 11, 4)))
    found = outputs_and_gradients(reader(dropout=0.3), tokens(23), training=True)
    assert not np.allclose(found[1], outputs_and_gradients(reader(), tokens(23), training=True)[1])
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    assert_close(found, outputs_and_gradients(reader(dropout=0.3), tokens(23), training=True), 1e-5)


def test_a_step_with_dropout_is_the_same_if_its_length_is_rounded_up(backend, small_blocks, monkeypatch):
    def losses():
        model = reader(causal=True, kv_heads=2, dropout=0.3)
        model.loss, model.optimizer = md.MeanSquaredError(), md.SGD(0.1)
        return [model.train_step(tokens(23), np.ones((3, 23, 8))) for _ in range(2)]

    small_blocks()
    found = losses()
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    np.testing.assert_allclose(found, losses(), rtol=1e-5)


def test_dropout_on_long_sequences_is_as_even_as_independent_draws():
    layer = md.Sequential([md.SelfAttention(1, dropout=0.25)], input_shape=(1, 2))[0]
    sides = layer.sides(np.zeros((1, 1000, 2), np.float32), ctx := md.Context(training=True, rng=0))
    layer.draw(*sides, ctx)
    kept = layer.kept(*sides)[0, 0]
    assert abs(kept.mean() - 1) < 0.003
    for lines in kept, kept.T:
        assert lines.mean(axis=1).std() < 1.3 * (1 / 3 / 1000) ** 0.5
        assert np.corrcoef(lines)[np.triu_indices(1000, 1)].std() < 2 / 1000**0.5


def test_no_array_has_a_value_for_each_pair(backend):
    def peak(steps):
        x = np.zeros((1, steps, 4), np.float32)
        model = md.Sequential([md.SelfAttention(2, causal=True, dropout=0.1)], input_shape=(steps, 4))
        tracemalloc.start()
        model.gradients(x, x, loss=md.MeanSquaredError(), training=True)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(256)  # which loads and compiles
    assert peak(4096) < 2 * 4096**2 * 4 / 2  # half of one array of scores
