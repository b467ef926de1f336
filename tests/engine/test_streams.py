"""Sparse rows and streams of batches give what arrays do, and are never held whole."""

import numpy as np
import pytest
from fixtures.memory import peak_bytes
from fixtures.models import classifier, fit, snapshot, stateful, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


class Restartable:
    """Has no length, and fills the same arrays for every batch."""

    def __init__(self, *arrays, size=16):
        self.arrays, self.size = arrays, size

    def __iter__(self):
        buffers = [array[: self.size].copy() for array in self.arrays]
        for start in range(0, len(self.arrays[0]), self.size):
            count = min(self.size, len(self.arrays[0]) - start)
            for buffer, array in zip(buffers, self.arrays, strict=True):
                buffer[:count] = array[start : start + count]
            yield tuple(buffer[:count] for buffer in buffers)


def listed(*arrays):
    return [tuple(array[start : start + 16] for array in arrays) for start in range(0, len(arrays[0]), 16)]


def loader(*arrays):
    torch = pytest.importorskip("torch")
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.as_tensor, arrays)), batch_size=16)


@pytest.mark.parametrize("stream", [Restartable, listed, loader])
@pytest.mark.parametrize("rows", [48, 49, 50])
def test_a_stream_trains_as_arrays_do(stream, rows, tmp_path):
    (x, y), settings = table(rows), {"epochs": 3, "metrics": ["f1", "auc"], "verbose": False}
    plain, streamed = (md.Sequential([md.Standardize(), stateful()], seed=0, loss=md.CrossEntropy()) for _ in "ab")
    plain.optimizer, streamed.optimizer = (md.SGD(md.CosineDecay(0.1, epochs=4)) for _ in "ab")
    expected = plain.fit(x, y, batch_size=16, shuffle=False, validation_data=(X, Y), **settings)
    callbacks = [md.Checkpoint(tmp_path / "best", best_only=True)]
    history = streamed.fit(stream(x, y), validation_data=stream(X, Y), callbacks=callbacks, **settings)
    assert list(history) == list(expected)
    if rows != 49:  # a stream's length counts the lone row's batch, so the schedule differs
        np.testing.assert_allclose(list(history.values()), list(expected.values()), atol=1e-5)
    assert streamed.optimizer.steps == plain.optimizer.steps
    assert streamed.evaluate(stream(x, y)) == pytest.approx(streamed.evaluate(x, y))
    for given in (stream(x, y), stream(x), (batch[0] for batch in stream(x))):
        np.testing.assert_allclose(streamed.predict(given), streamed.predict(x), atol=1e-6)
    best = (tmp_path / "best").read_bytes()
    classifier().fit(stream(x, (y + 1) % 3), validation_data=stream(X, Y), callbacks=callbacks, verbose=False)
    assert (tmp_path / "best").read_bytes() == best


def test_weights_count_across_a_streams_batches():
    x, y = np.zeros((400, 1)), np.arange(400) % 20 == 0
    model = md.Sequential([md.Dense(2), md.Softmax()], loss=md.CrossEntropy(class_weight={1: 19}))
    model.predict(x), model.set_weights([np.zeros((1, 2)), [1, 0]])
    model.fit(Restartable(x, y, size=2), optimizer=md.SGD(0.01), epochs=6, verbose=False)
    assert model.predict(x[:1])[0, 1] == pytest.approx(0.5, abs=0.03)
    some = np.arange(400) // 16  # the first batch has no weight at all
    assert model.evaluate(Restartable(x, y, some)) == pytest.approx(
        model.evaluate(x[16:], y[16:], sample_weight=some[16:])
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(iter(listed(X, Y)), epochs=2), "only once.*second epoch"),
        (lambda m: m.fit(X, Y, validation_data=iter(listed(X, Y)), epochs=2), "validation_data can be read only once"),
        (lambda m: m.fit(iter(listed(X, Y)), optimizer=md.SGD(md.CosineDecay(1, epochs=1))), "steps="),
        (lambda m: m.fit(iter([])), "no batches"),
        (lambda m: m.fit(listed(X, Y), validation_split=0.2), "give validation_data"),
        (lambda m: m.fit(listed(X, Y + 1)), "In batch 1 of x: With 3 outputs"),
        (lambda m: m.fit(iter([X])), r"must be \(x, y\)"),
        (lambda m: m.fit(X), "Give y"),
        (lambda m: m.evaluate([(X, Y), (X[:, :2], Y)]), "In batch 2 of x"),
    ],
)
def test_a_refused_stream_changes_nothing(call, message):
    model = classifier(input_shape=4)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert snapshot(model) == before


def test_a_generator_serves_one_epoch_and_is_read_no_further_than_needed():
    class Stop(md.Callback):
        def on_step_end(self, model, step, loss):
            model.stop_training = step == 2

    batches, model = iter(listed(X, Y)), classifier()
    assert model.fit(batches, callbacks=[Stop()], verbose=False).epochs == 1
    assert (model.optimizer.steps, len(list(batches))) == (2, 1)


def test_a_stream_of_tables_is_matched_by_name():
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    plain, named = (md.Sequential([md.Standardize(), classifier()], seed=0, loss=md.CrossEntropy()) for _ in "ab")
    plain.fit([(X[:20], Y[:20]), (X[20:], Y[20:])], optimizer=md.SGD(1), verbose=False)
    named.fit([(frame[:20], Y[:20]), (frame.iloc[20:, ::-1], Y[20:])], optimizer=md.SGD(1), verbose=False)
    np.testing.assert_array_equal(named.predict(iter([frame.iloc[:, ::-1].assign(label=Y)])), plain.predict(X))


def test_neither_a_stream_nor_a_language_models_outputs_are_held_whole():
    ids = np.random.default_rng(0).integers(500, size=(16, 32))
    model = md.Sequential([md.Embedding(500, 4), md.Flatten(), md.Dense(32), md.Reshape((32, 1))], seed=0)
    model = md.Sequential([model, Spread(), md.Softmax()], loss=md.CrossEntropy(), optimizer=md.SGD())
    model.fit([(ids, ids)], verbose=False)
    assert peak_bytes(lambda: model.fit(((ids, ids) for _ in range(100)), verbose=False)) < 20 * 16 * 32 * 500 * 4


class Spread(md.Layer):
    def forward(self, x, ctx):
        return x * np.linspace(0, 1, 500, dtype=x.dtype)

    def backward(self, grad, ctx):
        return grad @ np.linspace(0, 1, 500, dtype=grad.dtype)[:, None]


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_matrix"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_sparse_rows_give_the_same_bits_as_dense(kind, dtype):
    dense = (X * 9 * (X > 0)).astype(dtype)
    sparse = getattr(pytest.importorskip("scipy.sparse"), kind)(dense)
    models = [md.Sequential([md.Standardize(), stateful()], seed=0, loss=md.CrossEntropy()) for _ in "ab"]
    for model, x in zip(models, (dense, sparse), strict=True):
        fit(model, (x, Y), optimizer=md.Adam(), validation_split=0.25), model.train_step(x, Y)
    assert weights(models[0]) == weights(models[1])
    assert models[0].evaluate(sparse, Y) == models[0].evaluate(dense, Y)
    np.testing.assert_array_equal(models[0].predict(sparse), models[0].predict(dense))


def test_sparse_rows_are_checked_and_never_made_dense():
    sparse = pytest.importorskip("scipy.sparse")
    x, y = sparse.eye(2000, 50_000, format="csr"), np.arange(2000) % 3
    model = classifier()
    assert peak_bytes(lambda: (fit(model, (x, y), batch_size=64), model.predict(x))) < 2000 * 50_000 * 4 / 4
    x.data[7] = np.nan
    with pytest.raises(ValueError, match=r"x\[7, 7\] is nan"):
        model.predict(x)
    with pytest.raises(ValueError, match="Only x may be sparse"):
        fit(classifier(), (X, sparse.csr_array(md.data.one_hot(Y))))
