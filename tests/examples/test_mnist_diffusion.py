"""The diffusion model, at a small width."""

from types import SimpleNamespace

import numpy as np
import pytest
from fixtures.promises import check_back_ends_agree, check_is_compiled, check_resumes

import minidl as md


@pytest.fixture
def example(imported):
    return imported("mnist_diffusion")


def test_a_short_run_writes_a_sheet(run, few_digits, tmp_path):
    imread = pytest.importorskip("matplotlib.image").imread
    run("mnist_diffusion", "--data", few_digits, "--epochs", 1, "--width", 2, "--steps", 2, "--picture", "out/a.png")
    drawn = imread(tmp_path / "out/a.png")[..., 0]
    assert drawn.shape == (560, 560) and np.ptp(drawn) > 0


def test_drawing_with_the_best_guesses_gives_back_the_data(example):
    """The data are a white and a black picture, equally likely. Their best guess has a formula."""
    seen = []

    def predict(x):
        noisy, t = x
        seen.append(t[0].item())
        return np.tanh((1 - t) / t**2 * noisy.sum(axis=(1, 2), keepdims=True)) * np.ones_like(noisy)

    drawn = example.draw(SimpleNamespace(predict=predict), 60, 20, np.random.default_rng(0)).mean(axis=(1, 2, 3))
    assert set(drawn.round(6)) == {0, 1} and 0.3 < drawn.mean() < 0.7
    assert len(seen) == 20 and seen[0] == 1 and seen == sorted(seen, reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_draws_ink_where_digits_have_it(example, backend):
    images = md.data.load_mnist_sample()[0][0]
    drawn = example.draw(example.train(images, width=8, epochs=6, seed=0), 100, 10, np.random.default_rng(0))
    assert np.corrcoef(drawn.mean(axis=0).ravel(), images.mean(axis=0).ravel())[0, 1] > 0.8
    assert drawn.std(axis=0).max() > 0.1  # and they are not all the same


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_is_compiled_and_resumes_and_agrees_with_numpy(example, backend, tmp_path, capsys, monkeypatch):
    model = md.Sequential([example.UNet(width=4)], loss=example.Denoising(), optimizer=md.Adam(0.01), seed=0)
    data = (2 * md.data.load_mnist_sample()[0][0][:8] - 1,)
    check_is_compiled(model, data, capsys)
    check_resumes(model, data, tmp_path / "model")
    check_back_ends_agree(model, data, monkeypatch)
