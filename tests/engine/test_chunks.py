"""How a batch is cut, and that equal chunks share one recording."""

import numpy as np
import pytest

from minidl import GRU, SGD, Dense, Dropout, Layer, MeanSquaredError, Sequential
from minidl.engine.chunks import Cutter
from minidl.engine.plan import Plan, Task


def sizes(layers, row_shape, count):
    plan = Plan(Sequential(layers, input_shape=row_shape), Task(row_shape))
    return [chunk.stop - chunk.start for chunk in Cutter(plan).chunks(count, is_replayed=True)]


def test_large_rows_are_shared_out_evenly():
    assert sizes([Dense(512), Dense(2048), Dense(512)], (512, 8), 12) == [6, 6]
    assert sizes([Dense(512)], (8192, 8), 4) == [1] * 4


@pytest.mark.parametrize("steps", [100, 1000])
def test_a_longer_sequence_makes_no_thinner_chunks(steps):
    assert sizes([GRU(32)], (steps, 9), 32) == [16, 16]


class Watched(Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        if not isinstance(x, np.ndarray):
            recorded.append(len(x))
        return x * 2

    def backward(self, grad, ctx):
        return grad * 2


recorded = []


def test_equal_chunks_are_recorded_once_and_train_as_on_numpy(monkeypatch):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    x, weights = np.random.default_rng(0).standard_normal((250, 300, 4), np.float32), []
    for name in ("numpy", "numba"):
        monkeypatch.setenv("MINIDL_BACKEND", name)
        model = Sequential([Dense(16), Dropout(0.3), Watched(), Dense(4)], seed=0)
        model.fit(x, x, loss=MeanSquaredError(), optimizer=SGD(0.1), batch_size=250, epochs=2, verbose=False)
        weights.append(np.concatenate(model.get_weights(), axis=None))
    assert recorded == [8, 2]  # of 31 chunks of 8 rows, and the last
    np.testing.assert_allclose(*weights, atol=1e-5)
