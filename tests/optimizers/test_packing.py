"""Copying, checking and flushing a pack reach every value, however it is cut into pieces."""

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot

import minidl as md


@pytest.fixture(params=[7, 1 << 18], autouse=True)
def piece(request, monkeypatch):
    monkeypatch.setattr("minidl.optimizers.packing.SWEPT", request.param)


@pytest.mark.parametrize("spoiled", ["weights", "state"])
def test_one_infinite_value_at_the_end_undoes_the_step(spoiled):
    class Spoiling(md.Adam):
        def update(self, weights, grad, state, lr, step):
            super().update(weights, grad, state, lr, step)
            if step == 5 and self.steps:
                (weights if spoiled == "weights" else state[-1])[-1] = np.inf

    def new():
        model = classifier()
        model.optimizer = Spoiling()
        return model

    model, stopped = new(), new()
    batch = np.ones((2, 4)), [0, 1]
    for _ in range(4):
        model.train_step(*batch), stopped.train_step(*batch)
    with pytest.raises(md.DivergenceError):
        model.train_step(*batch)
    assert snapshot(model) == snapshot(stopped)


def test_memories_that_have_faded_are_flushed_and_no_others():
    fit(model := classifier(), optimizer=md.Adam())
    (pack,) = model.optimizer._minidl.packs
    pack.flat[2:, ::2], pack.flat[2:, 1::2] = -1e-33, 1e-20
    pack.flush()
    assert not pack.flat[2:, ::2].any() and pack.flat[2:, 1::2].all()
