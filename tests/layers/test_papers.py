"""Layers and losses from papers pass `check_gradients`, match PyTorch, are saved, and train alike on both back ends."""

import numpy as np
import papers
import pytest
from strategies import assert_close, both_passes, randomize

import minidl as md

CLASSES = [each for each in vars(papers).values() if hasattr(each, "in_torch")]
each_paper = pytest.mark.parametrize("cls", CLASSES)


def data_for(cls, rows):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, *getattr(cls, "row", (6,)))), np.eye(6)[np.arange(rows) % 6]


def trained(cls):
    x, y = data_for(cls, 40)
    shape = x.shape[1:]
    middle, loss = ([], cls()) if issubclass(cls, md.Loss) else ([cls()], md.MeanSquaredError())
    layers = [md.Flatten(), md.Dense(x[0].size), md.Reshape(shape), *middle, md.Flatten(), md.Dense(6)]
    model = md.Sequential(layers, seed=0, loss=loss, optimizer=md.SGD(0.02, momentum=0.5))
    model.fit(x, y, epochs=4, batch_size=16, verbose=False)
    return model, x


@each_paper
def test_passes_check_gradients(cls):
    x, y = data_for(cls, 3)
    md.check_gradients(cls(), x, y if issubclass(cls, md.Loss) else None)


@each_paper
def test_matches_pytorch(cls):
    torch = pytest.importorskip("torch")
    (x, y), subject = data_for(cls, 7), cls()
    if isinstance(subject, md.Loss):
        value, grad = subject(x, y)
        upstream, grads, leaves = np.array(1.0), [grad], [torch.tensor(x, requires_grad=True)]
        theirs = subject.in_torch(torch, *leaves, torch.tensor(y))
    else:
        model = md.Sequential([subject], input_shape=x.shape[1:], dtype="float64", seed=0)
        randomize(model, np.random.default_rng(0))
        value, upstream, grads = both_passes(model, x)
        leaves = [torch.tensor(each, requires_grad=True) for each in (x, *model.get_weights())]
        theirs = subject.in_torch(torch, *leaves)
    theirs.backward(torch.tensor(upstream))
    assert_close([value, *grads], [theirs.detach().numpy(), *(each.grad.numpy() for each in leaves)], 1e-10)


@each_paper
def test_learns_and_is_saved(cls, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model, x = trained(cls)
    assert model.history["loss"][-1] < model.history["loss"][0]
    model.save(tmp_path / "model")
    loaded = md.load(tmp_path / "model")
    assert type(loaded.loss) is type(model.loss)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))


@each_paper
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_trains_alike_on_both_back_ends(cls, backend, monkeypatch):
    compiled, _ = trained(cls)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    assert_close(compiled.get_weights(), trained(cls)[0].get_weights(), 1e-4)
