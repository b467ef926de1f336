"""However a sequence is cut, `advance` gives what `predict` does for the whole."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAYERS, SEEDS, assert_close, cases_of, fitted, in_float32, indices_for, sequence_stacks

import minidl as md
from minidl.layers import attention


def in_pieces(model, pieces, state=None):
    """The outputs joined, and the state before each piece."""
    outputs, states = [], []
    for piece in pieces:
        states.append(state)
        output, state = model.advance(piece, state)
        outputs.append(output)
    return np.concatenate(outputs, axis=1), states


@pytest.mark.parametrize("padding", [None, 0])
@examples(15)
@given(layers=sequence_stacks(causal=True), lengths=st.lists(st.integers(1, 5), min_size=2, max_size=4), seed=SEEDS)
def test_pieces_equal_the_whole_and_a_state_serves_twice(backend, padding, layers, lengths, seed):
    rng, cuts = np.random.default_rng(seed), np.cumsum(lengths)
    model = in_float32(fitted([md.Embedding(6, 4, padding=padding), *layers], (1,), rng))
    x = indices_for(model, (3, cuts[-1]), rng)
    outputs, states = in_pieces(model, np.split(x, cuts[:-1], axis=1))
    assert_close([outputs], [model.predict(x)], 2e-5)

    fork, other = cuts[0], x.copy()
    other[:, fork:] = np.where(x[:, fork:], x[:, fork:] % 5 + 1, 0)
    assert_close([model.advance(other[:, fork:], states[1])[0]], [model.predict(other)[:, fork:]], 2e-5)


@pytest.mark.parametrize("cls", LAYERS)
@examples(5)
@given(data=st.data())
def test_a_layer_keeps_the_promise_or_is_refused(cls, data):
    case = data.draw(cases_of(cls, ties=False))
    if case.x.ndim != (2 if case.model.takes_indices else 3):
        return
    try:
        case.model.advance(case.x)
    except ValueError as error:
        assert str(error).startswith("advance cannot give")
    else:
        outputs, _ = in_pieces(case.model, np.split(case.x, case.x.shape[1], axis=1))
        assert_close([outputs], [case.model.predict(case.x)], 1e-12)


def decoder(padding=None):
    layers = [md.Embedding(6, 4, padding=padding), md.PositionEmbedding(150), md.LSTM(4, return_sequences=True)]
    return md.Sequential([*layers, md.SelfAttention(2, causal=True, kv_heads=1, rotary=10)], seed=0)


def test_the_cache_widens_and_no_token_needs_a_recording(backend, monkeypatch):
    model, x = decoder(), np.random.default_rng(0).integers(6, size=(2, 150))
    runs, cached = [], attention._cached

    def noting(keys, ctx):
        runs.append(ctx.room)
        return cached(keys, ctx)

    monkeypatch.setattr(attention, "_cached", noting)
    assert_close([in_pieces(model, np.split(x, 150, axis=1))[0]], [model.predict(x)], 2e-5)
    assert len(set(runs)) > 1
    if backend == "numba":  # one for the first piece, and one for each room
        assert len(runs) == 1 + len(set(runs))


def test_a_starting_state_and_a_memory_go_with_each_piece(backend):
    rng = np.random.default_rng(0)
    x, memory, h = rng.standard_normal((2, 5, 4)), rng.standard_normal((2, 3, 6)), rng.standard_normal((2, 4))
    for layer, others in (md.GRU(4, return_sequences=True), [h]), (md.CrossAttention(2), [memory, memory[..., 0] > 0]):
        model = md.Sequential([layer], seed=0)
        outputs, _ = in_pieces(model, [(piece, *others) for piece in np.split(x, [2, 3], axis=1)])
        assert_close([outputs], [model.predict((x, *others))], 2e-5)


def test_a_memory_in_pieces_is_refused_but_its_padding_and_its_rows_may_change(backend):
    x, memory = np.random.default_rng(0).standard_normal((2, 3, 6, 4))
    model, real = md.Sequential([md.CrossAttention(2)], seed=0), np.tile(np.arange(6) < 4, (3, 1))
    _, state = model.advance((x[:, :3], memory[:, :3], real[:, :3]))
    with pytest.raises(ValueError, match="whole memory with each piece"):
        model.advance((x[:, 3:], memory[:, 3:], real[:, 3:]), state)

    _, state = model.advance((x[:, :3], memory, real))
    outputs, _ = model.advance((x[1:, 3:], memory[1:, :4], real[1:, :4]), state[1:])
    assert_close([outputs], [model.predict((x, memory, real))[1:, 3:]], 2e-5)


def test_a_state_shares_its_cache_with_the_next_and_takes_no_harm_from_it(backend):
    x = np.random.default_rng(0).standard_normal((2, 4, 4)).astype(np.float32)
    model = md.Sequential([md.SelfAttention(2, causal=True)], seed=0)
    _, (*_, state) = in_pieces(model, np.split(x[:, :3], 3, axis=1))
    first, later = model.advance(x[:, 2:3], state)
    with np.errstate(all="ignore"):
        _, spoiled = model.advance(np.full((2, 1, 4), 3e38), later)
    assert all(np.shares_memory(later._kept[0][name], array) for name, array in spoiled._kept[0].items())
    np.testing.assert_array_equal(model.advance(x[:, 2:3], state)[0], first)
    for rows in (slice(None), [1, 1, 0]):
        assert_close([model.advance(x[rows, 3:], later[rows])[0]], [model.predict(x)[rows, 3:]], 2e-5)


@pytest.mark.parametrize(
    ("start", "wrong", "message"),
    [
        ([1] * 150, [1], "positions for 150 steps"),
        ([1, 0], [2], "pad them at the start"),
        ([1], [0, 2], "pad them at the start"),
    ],
    ids=["too long", "a gap before", "a gap after"],
)
def test_what_only_the_whole_shows_is_refused_and_spoils_no_state(backend, start, wrong, message):
    model = decoder(padding=0)
    _, state = model.advance([start])
    before = model.advance([[0]], state)[0]
    with pytest.raises(ValueError, match=message):
        model.advance([wrong], state)
    np.testing.assert_array_equal(model.advance([[0]], state)[0], before)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (md.SelfAttention(2), "SelfAttention.*causal=True"),
        (md.GRU(2), "GRU.*return_sequences=True"),
        (md.LSTM(2, return_sequences=True, return_state=True), "LSTM.*return_state"),
        (md.RNN(2, return_sequences=True, reverse=True), "RNN.*from the last step"),
    ],
    ids=str,
)
def test_a_layer_that_looks_ahead_is_named(layer, message):
    with pytest.raises(ValueError, match=message):
        md.Sequential([layer]).advance(np.ones((1, 3, 4)))
