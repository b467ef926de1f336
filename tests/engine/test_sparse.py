"""Sparse rows before a `Dense` are never made dense, and give what dense rows give."""

import numpy as np
import pytest

import minidl as md
from minidl.engine import chunks
from minidl.support.sparse import SparseRows

sparse = pytest.importorskip("scipy.sparse")


def rows_and_labels():
    """Most rows have a few entries, but one is full and one is empty."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 500)) * (rng.random((300, 500)) < 0.01)
    x[7], x[8] = rng.normal(size=500) / 10, 0
    return x, rng.integers(0, 3, 300)


class Plain(md.SGD):
    def update(self, weights, grad, state, lr, step):
        weights -= lr * grad


class Halve(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        return x / 2


FIRST_LAYERS = {
    "dense": lambda: [md.Dense(8), md.ReLU()],
    "no bias, then statistics": lambda: [md.Dense(8, bias=False), md.BatchNorm(), md.Dropout(0.2)],
    "frozen": lambda: [md.Sequential([md.Dense(8)], lr_scale=0)],
    "one's own after it": lambda: [md.Dense(1), Halve()],
}


def everything_from(first, optimizer, x, y):
    model = md.Sequential(
        [*first(), md.Dense(3), md.Softmax()], seed=0, loss=md.CrossEntropy(), optimizer=optimizer(0.1)
    )
    history = model.fit(x, y, epochs=2, batch_size=100, validation_split=0.1, sample_weight=1 + y, verbose=False)
    figures = [*history["loss"], *history["val_loss"], model.train_step(x[8:12], y[8:12]), model.evaluate(x, y)["loss"]]
    outputs = [model.predict(x[start : start + 75]) for start in (0, 75, 0)]
    return [np.array(figures), *outputs, model.predict(x), *model.gradients(x, y), *model.get_weights()]


@pytest.mark.parametrize(("optimizer", "chunk_values"), [(md.SGD, 10**6), (md.SGD, 2_000), (Plain, 2_000)])
@pytest.mark.parametrize("first", FIRST_LAYERS)
def test_they_give_what_dense_rows_do(first, optimizer, chunk_values, backend, monkeypatch):
    x, y = rows_and_labels()
    wanted = everything_from(FIRST_LAYERS[first], optimizer, x, y)
    monkeypatch.delattr(SparseRows, "dense")
    monkeypatch.setattr(chunks, "MOST_CHUNK_VALUES", chunk_values)
    monkeypatch.setattr(chunks, "CHUNK_VALUES", chunk_values)
    monkeypatch.setattr(chunks, "REPLAYED_CHUNK_VALUES", chunk_values)
    found = everything_from(FIRST_LAYERS[first], optimizer, sparse.csr_array(x), y)
    for got, each in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, each, atol=2e-5, strict=True)


def test_the_layers_themselves_still_get_dense_rows(backend):
    x, _ = rows_and_labels()
    model = md.Sequential([md.Dense(2)], seed=0)
    np.testing.assert_allclose(model.activations(sparse.csr_array(x))[0], model.predict(x), atol=1e-6)


def test_one_long_row_costs_only_its_entries():
    x, _ = rows_and_labels()
    assert SparseRows(sparse.csr_array(x)).entries(slice(None), np.float32).shape == (300, 8, 3)
