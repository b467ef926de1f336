"""What sequence layers and branches promise beyond their gradients: refusals, the check of indices, and cost."""

import contextlib
import io

import numpy as np
import pytest
from fixtures.memory import peak_bytes
from fixtures.sampling import examples
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import LAYERS, cases_of, in_float32, sandwiched

import minidl as md
from minidl import GRU, LSTM, RNN, Conv1D, Dense, Embedding, Flatten, Parallel, Residual, Select, Sequential


def table_model(*numeric):
    """Takes a category from 0 to 3 in its first column, and numbers in the others."""
    branches = [[Select(0), Embedding(4, 2)], [Select(slice(1, None)), *numeric]]
    return Sequential([Parallel(branches), Dense(1)], seed=0, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))


def siamese():
    text = Sequential([Embedding(4, 3, padding=0), GRU(2)])
    return Sequential([Parallel([[Select(i, axis=1), text] for i in (0, 1)], merge="multiply"), Dense(1)], seed=0)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: LSTM(3), (5,), r"x\[\.\.\., None\].*Embedding"),
        (lambda: Sequential([GRU(3), GRU(3)]), (5, 2), "return_sequences=True"),
        (lambda: md.SelfAttention(4), (5, 6), r"divides 6, or put Dense\(8\)"),
        (lambda: md.SelfAttention(4, kv_heads=3), (5, 8), "kv_heads must divide heads"),
        (lambda: md.SelfAttention(2, rotary=True), (5, 8), "such as 10000"),
        (lambda: md.SelfAttention(2, rotary=100), (5, 6), "in pairs, but each of its heads has 3"),
        (lambda: md.Unembed(Embedding(5, 2)), (3,), r"Put Dense\(2\) before it"),
        (lambda: md.Unembed(Dense(2)), (2,), "must be a minidl.Embedding"),
        (lambda: md.PositionEmbedding(4), (5, 2), r"4 steps, but the sequences have 5.*x\[:, -4:\]"),
        (lambda: Conv1D(2, 6), (5, 2), 'padding="same"'),
        (lambda: Conv1D(2, 1, padding=10**9, stride=10**9), (5, 2), "does not fit"),
        (lambda: Conv1D(2, 3, padding="full"), (5, 2), '"causal" or a whole number'),
        (lambda: md.Conv2D(2, 3, padding="causal"), (5, 5, 2), '"same" or a whole number'),
        (lambda: md.Conv2D(2, 3, padding=-1), (5, 5, 2), "at least 0"),
        (lambda: md.MaxPool2D(2, padding=2), (5, 5, 2), "less than the size"),
        (lambda: md.ConvTranspose2D(2, 2, padding=3), (2, 2, 2), "Pad less"),
        (lambda: Embedding(5, 2, padding=5), (3,), "0 to 4"),
        (lambda: RNN(2, return_sequences="no"), (3, 2), "True or False"),
        (lambda: LSTM(3, 8), (3, 2), r"write LSTM\(8\)"),
        (lambda: md.SelfAttention(8, 2), (3, 8), "only its number of heads"),
        (lambda: Select(0, axis=0), (3,), "axis=1"),
        (lambda: Select(0, axis=-2), (3,), "axis=1"),
        (lambda: Select([0, 3]), (3,), "indices 0 to 2"),
        (lambda: Select(slice(3, None)), (3,), "picks nothing"),
        (lambda: Select([True, False]), (2,), "by position"),
        (lambda: Select("age"), (2,), "by position"),
        (lambda: Parallel([]), (3,), "as a list"),
        (lambda: Parallel(Dense(2)), (3,), "as a list"),
        (lambda: Parallel([md.ReLU, []]), (3,), r"write ReLU\(\)"),
        (lambda: Parallel([Dense(2), []], merge="sum"), (3,), '"add"'),
        (lambda: Parallel([Dense(1), []], merge="add"), (3,), r"\(1,\), \(3,\)"),
        (lambda: Parallel([Select(0), []]), (3,), r"Flatten\(\)"),
        (lambda: Parallel([Conv1D(2, 2), []]), (3, 2), 'padding="same"'),
        (lambda: Residual([Dense(2)]), (3,), "shortcut="),
    ],
)
def test_a_mistake_is_refused_with_its_fix(make, shape, message):
    with pytest.raises(ValueError, match=message):
        Sequential([make()], input_shape=shape)


@pytest.mark.parametrize("make", [lambda: GRU(2), lambda: Conv1D(2, 2), lambda: md.SelfAttention(1), lambda: Dense(2)])
def test_a_built_layer_takes_other_lengths_but_no_other_features(make):
    model = Sequential([make()], input_shape=(5, 3))
    assert model.predict(np.ones((2, 9, 3))).shape[1:] == model.output_shape((9, 3))
    with pytest.raises(ValueError, match="built for 3"):
        model.output_shape((5, 4))


@pytest.mark.parametrize("index", [4, -1, 0.5])
def test_a_wrong_index_behind_select_is_refused_before_training(backend, index):
    model, x = table_model(), np.array([[3, 7.5], [0, -2.5], [1, 9]])
    model.predict(x)
    before, x[2, 0] = model.get_weights(), index
    with pytest.raises(ValueError, match=f"0 to 3, but got {index}.*count"):
        model.fit(x, np.zeros(3), batch_size=1, shuffle=False, verbose=False)
    assert all(map(np.array_equal, model.get_weights(), before, strict=True))
    with pytest.raises(ValueError, match="0 to 3"):
        siamese().predict([[[1, 2], [1, index]]])


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [md.ReLU(), Embedding(4, 2)],
        lambda: [Parallel([Embedding(9, 2), [md.ReLU(), Embedding(4, 2)]])],
        lambda: [md.ReLU(), Embedding(9, 2, padding=4)],
    ],
)
def test_computed_indices_are_compiled_and_still_checked(layers, backend, capsys):
    model = Sequential([*layers(), md.GlobalAvgPool1D(), Dense(1)], loss=md.Huber(), optimizer=md.SGD(0.1))
    good, bad = np.tile([1, 2, 3], (40, 1)), np.tile([1, 2, 3], (40, 1))
    bad[33, 1] = 4
    model.fit(good, np.ones(40), batch_size=4, verbose=False)
    for call in (model.predict, lambda x: model.evaluate(x, x[:, 0]), lambda x: model.gradients(x, x[:, 0])):
        with pytest.raises(ValueError, match=r"0 to 3|between two"):
            call(bad)
    with pytest.raises(ValueError, match=r"0 to 3|between two"):
        model.fit(bad, np.ones(40), batch_size=4, shuffle=False, verbose=False)
    assert model.optimizer.steps <= 10 + 8 and np.isfinite(model.predict(good)).all()
    model.summary()
    assert backend == "numpy" or capsys.readouterr().out.endswith("\ncompiled\n")


def test_an_index_that_the_model_works_out_is_still_checked(backend):
    with pytest.raises(ValueError, match="but got 4"):
        Sequential([Parallel([[], []], merge="add"), Embedding(4, 2)]).predict([[1], [2]])


def test_standardize_in_a_branch_learns_from_its_own_columns(backend):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(4, size=50), rng.normal([100, -5], [10, 0.1], (50, 2))])
    model = table_model(scaler := md.Standardize())
    model.fit(x, np.zeros(50), verbose=False)
    np.testing.assert_allclose(scaler.mean.value, x[:, 1:].mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(scaler.spread.value, x[:, 1:].std(axis=0), rtol=1e-4)


def test_initial_weights_are_those_of_keras_and_embeddings_are_small():
    table, _, recurrent, bias = Sequential([Embedding(99, 50), LSTM(3)], input_shape=4, seed=0).get_weights()
    assert table.std() == pytest.approx(0.02, rel=0.05)
    np.testing.assert_allclose(recurrent @ recurrent.T, np.eye(3), atol=1e-6)
    assert bias.tolist() == [0] * 3 + [1] * 3 + [0] * 6


def test_summary_shows_each_branch(capsys):
    layers = [Parallel([Dense(2), []]), Residual([Dense(3)], shortcut=Dense(3)), Residual([md.Tanh()])]
    Sequential(layers, input_shape=4).summary()
    assert [line.split("(n")[0].rstrip() for line in capsys.readouterr().out.splitlines()[1:11]] == [
        *["Parallel (concat)", "  branch 1", "    Dense(units=2)", "  branch 2: the input"],
        *["Residual", "  Dense(units=3)", "  shortcut", "    Dense(units=3)", "Residual", "  Tanh()"],
    ]


def test_a_transposed_convolution_is_not_cropped_for_as_if_it_were_a_convolution():
    model = Sequential([md.ConvTranspose2D(2, 2), md.MaxPool2D(4), md.Conv2D(2, 1)], seed=0, dtype="float64")
    x = np.random.default_rng(0).standard_normal((2, 9, 9, 1))
    np.testing.assert_allclose(model.predict(x), model.forward(x, model.context()))


@pytest.mark.parametrize("cls", LAYERS)
@examples(5)
@given(data=st.data())
def test_a_layer_comes_back_from_a_file_with_any_settings(cls, tmp_path, data):
    case = data.draw(cases_of(cls))
    case.model.save(tmp_path / "model")
    loaded = md.load(tmp_path / "model")
    assert repr(loaded) == repr(case.model)
    np.testing.assert_array_equal(loaded.predict(case.x), case.model.predict(case.x))


def test_a_table_with_another_column_is_refused_although_the_weights_would_fit():
    with pytest.raises(ValueError, match="built for 3 columns but gets 4"):
        Sequential([Select([0, 2]), Dense(1)], input_shape=3).output_shape((4,))


@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_a_faded_gradient_ends_as_zero_and_not_among_the_slow_subnormal_numbers(kind):
    model, x = Sequential([kind(8)], seed=0), np.random.default_rng(0).normal(0, 2, (4, 600, 3))
    ctx = model.context()
    grad = model.backward(np.ones_like(model.forward(x, ctx)), ctx)
    assert grad[:, -1].all()
    assert not ((grad != 0) & (np.abs(grad) < np.finfo(np.float32).tiny)).any()


def test_flatten_fixes_the_shape_before_it_in_each_model_that_it_is_part_of():
    flatten, reshape = Flatten(), md.Reshape((-1, 1))
    for shape in [(4, 4, 1), (5, 2)]:
        assert Sequential([flatten], input_shape=shape).output_shape(shape) == (np.prod(shape),)
    assert Sequential([reshape], input_shape=(2, 3)).output_shape((4, 3)) == (12, 1)
    for layer, shape in [(flatten, (1, 4, 4)), (flatten, (5, 5, 1)), (reshape, (3, 2))]:
        with pytest.raises(ValueError, match="built for rows of shape"):
            layer.output_shape(shape)


def test_dense_takes_a_batch_with_no_rows():
    layer, ctx = Sequential([Dense(2)], input_shape=(4, 3))[0], md.Context()
    assert layer.backward(layer.forward(np.zeros((0, 4, 3), np.float32), ctx), ctx).shape == (0, 4, 3)


def assert_compiled(model, x):
    model.loss, model.optimizer = md.MeanSquaredError(), md.SGD(0.1)
    model.train_step(x, model.predict(x))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        model.summary()
    assert printed.getvalue().splitlines()[-1] == "compiled"


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("cls", sorted(set(LAYERS) - {md.Standardize}, key=str))
@examples(4)
@given(data=st.data())
def test_every_layer_is_compiled(cls, backend, data):
    case = sandwiched(data.draw(cases_of(cls)))
    assume(not any(isinstance(layer, md.Standardize) for layer in case.model.walk()))  # train_step cannot adapt it
    assert_compiled(in_float32(case.model), case.x)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_models_with_several_inputs_or_padding_are_compiled(backend):
    assert_compiled(table_model(), np.array([[3, 0.5], [0, 2]]))
    assert_compiled(siamese(), np.array([[[1, 0], [2, 3]]]))
    middle = [md.PositionEmbedding(4), md.SelfAttention(1, causal=True), Conv1D(2, 3, stride=2, padding="same")]
    last = Parallel([LSTM(2), md.GlobalAvgPool1D()])
    assert_compiled(Sequential([Embedding(4, 2, padding=0), *middle, md.MaxPool1D(2), last]), np.array([[0, 1, 2, 3]]))


@pytest.mark.parametrize("kind", [RNN, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (GRU, LSTM))])
def test_memory_grows_in_step_with_the_length(kind, backend):
    def train(steps):
        model = Sequential([kind(8)], seed=0, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
        model.train_step(np.ones((16, steps, 2)), np.zeros((16, 8)))

    train(2)  # whatever is loaded once
    assert peak_bytes(lambda: train(200)) < 12 * peak_bytes(lambda: train(20))
