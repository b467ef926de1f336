"""`advance` with users' layers, and what it refuses."""

import numpy as np
import pytest
from strategies import assert_close

import minidl as md

X = np.random.default_rng(0).standard_normal((3, 7, 2))


class RunningSum(md.Layer):
    rowwise = traceable = True

    def __init__(self):
        self.inner = md.GRU(2, return_sequences=True)

    def forward(self, x, ctx):
        before = ctx.state.get("sum", 0)
        y = np.cumsum(self.inner(x, ctx), axis=1) + before
        ctx.state["sum"] = y[:, -1:]
        return y


def test_a_users_layer_carries_its_own_state_and_rows_can_be_chosen(backend, capsys):
    model = md.Sequential([md.LSTM(2, return_sequences=True), RunningSum(), md.SelfAttention(1, causal=True)], seed=0)
    expected, state, pieces = model.predict(X), None, []
    for start, stop in [(0, 4), (4, 5), (5, 6)]:
        outputs, state = model.advance(X[:, start:stop], state)
        pieces.append(outputs)
    assert_close([np.concatenate(pieces, axis=1)], [expected[:, :6]], 1e-5)
    assert_close([model.advance(X[[2, 2], 6:], state[[2, 2]])[0]], [expected[[2, 2], 6:]], 1e-5)
    assert state.steps == 6 and "NumPy" not in capsys.readouterr().err


class Centred(md.Layer):
    def forward(self, x, ctx):
        return x - x.mean(axis=1, keepdims=True)


@pytest.mark.parametrize("layer", [Centred, md.Flatten, lambda: md.Select(0, axis=1), lambda: md.SelfAttention(1)])
def test_a_layer_that_cannot_take_pieces_is_named(backend, layer):
    with pytest.raises(ValueError, match=f"cannot give {type(layer()).__name__} a sequence in pieces"):
        md.Sequential([md.Dense(2), layer()]).advance(X)


def test_a_wrong_state_is_refused():
    model = md.Sequential([md.RNN(2, return_sequences=True)])
    _, state = model.advance(X)
    for call, message in [
        (lambda: model.copy().advance(X, state), "another model"),
        (lambda: model.advance(X[:2], state), "3 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
