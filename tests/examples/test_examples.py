"""The MNIST examples and the table, run from their command lines in another folder."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.data import load_mnist, load_mnist_sample

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE = Path(minidl.data.__file__).with_name("mnist-sample")
DRAWING_EXAMPLES = ["mnist_gan", "mnist_vae"]
MNIST_EXAMPLES = sorted({path.stem for path in EXAMPLES.glob("mnist_*.py")} - {*DRAWING_EXAMPLES, "mnist_diffusion"})


def last_score(output):
    """The last count of right answers that was printed, and how many rows it was out of."""
    return [int(n.replace(",", "")) for n in re.findall(r"([\d,]+) / ([\d,]+) \(", output)[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", MNIST_EXAMPLES)
def test_learns_and_saves_the_model_that_it_scored(run, tmp_path, name):
    output = run(name, "--data", SAMPLE, "--save", "digits.safetensors")
    x, y = load_mnist_sample()[1]
    right, total = last_score(output)
    assert total == len(y) and right > 0.85 * total
    assert "Could not download" not in output
    predicted = minidl.load(tmp_path / "digits.safetensors").predict(x).argmax(axis=1)
    assert abs((predicted == y).sum() - right) <= 1  # the back ends may round a close call differently


@pytest.mark.parametrize("name", MNIST_EXAMPLES)
def test_a_short_run_beats_chance_and_saves_the_model_that_it_scored(run, few_digits, tmp_path, name):
    flags = ["--epochs", "2", "--batch-size", "20", "--hidden", "32", "--save", "digits.safetensors"]
    right, total = last_score(run(name, "--data", few_digits, *flags))
    x, y = load_mnist(few_digits)[1]
    assert total == len(y) and right > 0.5 * total
    assert (minidl.load(tmp_path / "digits.safetensors").predict(x).argmax(axis=1) == y).sum() == right


def test_falls_back_to_the_sample_and_says_so(run):
    output = run("mnist_softmax", "--epochs", "1", "--hidden", "16")
    assert "Could not download" in output and "bundled sample test set" in output
    assert "MNIST test set" not in output
    assert last_score(output)[1] == len(load_mnist_sample()[1][1])


@pytest.mark.parametrize("name", MNIST_EXAMPLES)
@pytest.mark.parametrize("exists", [False, True])
def test_wrong_data_folder_is_an_error(run, tmp_path, name, exists):
    if exists:
        (tmp_path / "elsewhere").mkdir()
    error = run(name, "--data", "elsewhere", succeeds=False)
    assert "elsewhere" in error and "Could not download" not in error


def test_network_1_ends_with_both_recipes_side_by_side(run, few_digits):
    output = run("mnist_mlp", "--data", few_digits, "--epochs", "2")
    assert [line.split()[0] for line in output.splitlines()[-3:]] == ["recipe", "published", "tuned"]


def test_network_2_takes_the_overrides(run, tmp_path):
    flags = "--recipe corrected --hidden 12 7 --lr 0.2 --batch-size 50 --epochs 2 --seed 5 --dtype float64"
    assert "before update    1" in run("mnist_softmax", "--data", SAMPLE, "--save", "model", *flags.split())
    model = minidl.load(tmp_path / "model")
    assert [weights.shape for weights in model.get_weights()[::2]] == [(784, 12), (12, 7), (7, 10)]
    assert (model.optimizer.lr, model.seed, model.dtype) == (0.2, 5, "float64")
    assert model.optimizer.steps == 2 * len(load_mnist_sample()[0][1]) / 50


@pytest.mark.parametrize("name", DRAWING_EXAMPLES)
def test_a_short_run_draws_a_sheet_of_digits(run, few_digits, tmp_path, name):
    imread = pytest.importorskip("matplotlib.image").imread
    run(name, "--data", few_digits, "--epochs", "1", "--picture", "out/digits.png")
    drawn = imread(tmp_path / "out/digits.png")[..., 0]
    assert drawn.shape == (560, 560) and np.ptp(drawn) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWING_EXAMPLES)
def test_draws_ink_where_digits_have_it(run, tmp_path, name):
    imread = pytest.importorskip("matplotlib.image").imread
    run(name, "--data", SAMPLE, "--epochs", "1", "--picture", "out/digits.png")
    drawn = 1 - imread(tmp_path / "out/digits.png")[::2, ::2, 0].reshape(10, 28, 10, 28)
    real = load_mnist_sample()[0][0].mean(axis=0)
    assert np.corrcoef(drawn.mean(axis=(0, 2)).ravel(), real.ravel())[0, 1] > 0.7
    assert drawn.std(axis=(0, 2)).max() > 0.1  # and they are not all the same


def test_table_regression_as_a_process(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    command = [sys.executable, "-W", "error", EXAMPLES / "table_regression.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    trained, loaded = map(float, re.findall(r"R2 .*: (\S+)", output))
    assert trained == loaded > 0.95
    assert int(re.search(r"Stopped after (\d+)", output)[1]) < 300
