"""The manual's rules for bringing weights across give the other framework's outputs."""

import numpy as np
import pytest

import minidl as md

RNG = np.random.default_rng(0)


def test_weights_from_keras(monkeypatch, tmp_path):
    pytest.importorskip("torch")
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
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
