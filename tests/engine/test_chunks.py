"""How a batch is cut, and that equal chunks share one recording."""

import numpy as np
import pytest

from minidl import GRU, SGD, Dense, Dropout, Layer, MeanSquaredError, Sequential
from minidl.engine.chunks import Cutter
from minidl.engine.plan import Plan, Task


def sizes(layers, row_shape, count):
    plan = Plan(Sequential(layers, input_shape=row_shape), Task(row_shape))
    return [chunk.stop - chunk.start for chunk in Cutter(plan, is_compiled=True).chunks(count, is_replayed=True)]


def test_large_rows_are_shared_out_evenly():
    for cut in (sizes([Dense(512), Dense(2048), Dense(512)], (512, 8), 12), sizes([Dense(512)], (8192, 8), 4)):
        assert len(cut) > 1 and len(set(cut)) == 1


def test_a_longer_sequence_makes_no_thinner_chunks():
    assert sizes([GRU(32)], (1000, 9), 32) == sizes([GRU(32)], (100, 9), 32)


class Watched(Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        if getattr(x, "inner", None) is not None:  # a symbol stands behind it only while it is recorded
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
    assert len(recorded) == len(set(recorded)) and 0 < sum(recorded) < len(x) / 2
    np.testing.assert_allclose(*weights, atol=1e-5)
