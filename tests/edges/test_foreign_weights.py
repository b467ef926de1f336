"""The manual's rules for bringing weights across give the other framework's outputs."""

from importlib.util import find_spec

import numpy as np
import pytest

import minidl as md

RNG = np.random.default_rng(0)


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch" if find_spec("torch") else "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    return pytest.importorskip("keras", exc_type=ImportError)


def scramble(model):
    model.set_weights([RNG.normal(0, 0.5, each.shape) for each in model.get_weights()])


def test_branches_from_keras_go_by_name_and_not_in_its_order(keras):
    names = ["left_1", "left_2", "right_1", "right_2", "inner", "shortcut"]
    left_1, left_2, right_1, right_2, inner, shortcut = (keras.layers.Dense(4, name=name) for name in names)
    start, x = keras.Input((4,)), RNG.standard_normal((5, 4), np.float32)
    joined = keras.layers.Concatenate()([left_2(left_1(start)), right_2(right_1(start))])
    theirs = keras.Model(start, inner(joined) + shortcut(joined))
    scramble(theirs)
    branches = md.Parallel([[md.Dense(4), md.Dense(4)], [md.Dense(4), md.Dense(4)]])
    ours = md.Sequential([branches, md.Residual([md.Dense(4)], shortcut=[md.Dense(4)])], input_shape=(4,))

    ours.set_weights(theirs.get_weights())
    assert np.abs(ours.predict(x) - theirs.predict(x, verbose=0)).max() > 0.1
    ours.set_weights([array for name in names for array in theirs.get_layer(name).get_weights()])
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x, verbose=0), atol=1e-5)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_masked_recurrence_is_keras_at_real_steps_and_zero_at_padded_ones(keras, kind):
    x = np.array([[3, 4, 0, 0], [0, 0, 2, 1]])
    recurrence = getattr(keras.layers, {"RNN": "SimpleRNN"}.get(kind, kind))(3, return_sequences=True)
    theirs = keras.Sequential([keras.Input((4,)), keras.layers.Embedding(5, 2, mask_zero=True), recurrence])
    scramble(theirs)
    ours = md.Sequential([md.Embedding(5, 2, padding=0), getattr(md, kind)(3, return_sequences=True)], input_shape=4)
    ours.set_weights(theirs.get_weights())
    found, expected = ours.predict(x), theirs.predict(x, verbose=0)
    np.testing.assert_allclose(found[x > 0], expected[x > 0], atol=1e-5)
    assert not found[x == 0].any()
    np.testing.assert_array_equal(expected[0, 3], expected[0, 1])


def test_weights_from_keras(keras):
    x, kinds = RNG.normal(5, 3, (20, 6, 6, 2)).astype("float32"), keras.layers
    normalization = kinds.Normalization()
    normalization.adapt(x)
    body = [kinds.Conv2D(3, 3), kinds.BatchNormalization(), kinds.LeakyReLU(), kinds.Flatten(), kinds.Dense(4)]
    theirs = keras.Sequential([keras.Input(x.shape[1:]), normalization, *body, kinds.LayerNormalization()])
    theirs(x, training=True)  # moves the running statistics
    body = [md.Conv2D(3, 3), md.BatchNorm(eps=1e-3), md.LeakyReLU(0.3), md.Flatten(), md.Dense(4)]
    ours = md.Sequential([md.Standardize(), *body, md.LayerNorm(eps=1e-3)], input_shape=x.shape[1:])

    mean, variance, _, *others = theirs.get_weights()
    ours.set_weights([mean, np.maximum(np.sqrt(variance), 1e-7), *others])
    np.testing.assert_allclose(ours.predict(x), theirs.predict(x, verbose=0), atol=1e-4)


def test_weights_from_pytorch():
    torch = pytest.importorskip("torch")
    nn, x, (c, h, w) = torch.nn, RNG.normal(5, 3, (20, 2, 6, 7)).astype("float32"), (3, 4, 5)
    theirs = nn.Sequential(nn.Conv2d(2, c, 3), nn.BatchNorm2d(c), nn.Flatten(), nn.Linear(60, 4), nn.LayerNorm(4))
    theirs(torch.from_numpy(x))  # moves the running statistics
    ours = md.Sequential(
        [md.Conv2D(c, 3), md.BatchNorm(), md.Flatten(), md.Dense(4), md.LayerNorm()], input_shape=(6, 7, 2)
    )

    arrays = {name: each.numpy() for name, each in theirs.state_dict().items() if "num_batches_tracked" not in name}
    arrays["0.weight"] = arrays["0.weight"].transpose(2, 3, 1, 0)
    arrays["3.weight"] = arrays["3.weight"].reshape(-1, c, h, w).transpose(2, 3, 1, 0).reshape(c * h * w, -1)
    ours.set_weights(arrays.values())
    expected = theirs.eval()(torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(ours.predict(x.transpose(0, 2, 3, 1)), expected, atol=1e-4)


def test_sequence_and_upsampling_weights_from_keras(keras):
    kinds, every = keras.layers, {"return_sequences": True}
    pairs = [
        (kinds.SimpleRNN(3), md.RNN(3)),
        (kinds.GRU(3, **every), md.GRU(3, **every)),
        (
            kinds.Bidirectional(kinds.LSTM(3, **every)),
            md.Parallel([md.LSTM(3, **every, reverse=r) for r in (False, True)]),
        ),
        (kinds.Conv1D(3, 2, padding="causal"), md.Conv1D(3, 2, padding="causal")),
        (kinds.Conv1D(3, 4, strides=2, padding="same"), md.Conv1D(3, 4, stride=2, padding="same")),
        (kinds.Conv2DTranspose(3, (3, 1), strides=2), md.ConvTranspose2D(3, (3, 1), stride=2)),
        (
            kinds.Conv2DTranspose(3, (3, 4), strides=2, padding="same"),
            md.ConvTranspose2D(3, (3, 4), stride=2, padding="same"),
        ),
        (kinds.MultiHeadAttention(2, 2), md.SelfAttention(2)),
    ]
    for theirs, layer in pairs:
        shape = (3, 5, 4) if isinstance(layer, md.ConvTranspose2D) else (5, 4)
        x, is_attention = RNG.standard_normal((2, *shape), np.float32), isinstance(layer, md.SelfAttention)
        theirs(*[x] * (1 + is_attention))
        theirs.set_weights(arrays := [RNG.normal(0, 0.5, each.shape) for each in theirs.get_weights()])
        if is_attention:
            kernels, biases = [a.reshape(4, 4) for a in arrays[::2]], [a.reshape(4) for a in arrays[1::2]]
            arrays = [np.hstack(kernels[:3]), np.hstack(biases[:3]), kernels[3], biases[3]]
        ours = md.Sequential([layer], input_shape=shape)
        ours.set_weights(arrays)
        expected = keras.ops.convert_to_numpy(theirs(*[x] * (1 + is_attention)))
        np.testing.assert_allclose(ours.predict(x), expected, atol=1e-4, err_msg=repr(layer))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_weights_from_pytorch(kind):
    torch = pytest.importorskip("torch")
    theirs, x = getattr(torch.nn, kind)(4, 3, batch_first=True), RNG.standard_normal((2, 5, 4), np.float32)
    weight_ih, weight_hh, bias_ih, bias_hh = (each.numpy() for each in theirs.state_dict().values())
    arrays = [weight_ih.T, weight_hh.T, bias_ih + bias_hh]
    if kind == "GRU":
        arrays = [a[:, np.r_[3:6, :3, 6:9]] for a in (weight_ih.T, weight_hh.T, np.stack([bias_ih, bias_hh]))]
    ours = md.Sequential([getattr(md, kind)(3, return_sequences=True)], input_shape=(5, 4))
    ours.set_weights(arrays)
    np.testing.assert_allclose(ours.predict(x), theirs(torch.from_numpy(x))[0].detach().numpy(), atol=1e-5)
