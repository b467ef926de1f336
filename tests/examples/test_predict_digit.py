import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minidl import CrossEntropy, Dense, Flatten, QuadraticCost, Sequential, Sigmoid
from minidl.data import load_mnist_sample, read_digit, write_idx

Image = pytest.importorskip("PIL.Image")
photos = pytest.importorskip("photos")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *arguments, script="predict_digit.py"):
    command = [sys.executable, EXAMPLES / script, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert "Traceback" not in result.stderr, result.stderr
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The bundled sample as IDX files, and photos of ten test digits, each named after its digit."""
    folder, rng = tmp_path_factory.mktemp("digits"), np.random.default_rng(0)
    for name, (x, y) in zip(("train", "t10k"), load_mnist_sample(), strict=True):
        write_idx(folder / f"{name}-images-idx3-ubyte", (x[..., 0] * 255).round().astype(np.uint8))
        write_idx(folder / f"{name}-labels-idx1-ubyte", y.astype(np.uint8))
    for digit in range(10):
        (folder / f"{digit}.jpg").write_bytes(photos.photograph(x[y == digit][0], photos.WAYS["combined"], rng))
    Sequential([Flatten(), Dense(10), Sigmoid()], input_shape=(28, 28, 1)).save(folder / "untrained")
    return folder


def test_from_training_with_save_and_plot_to_reading_photos(folder):
    pytest.importorskip("matplotlib")
    flags = ["--data", ".", "--recipe", "tuned", "--save", "new/model.safetensors", "--plot", "plots"]
    assert run(folder, *flags, script="mnist_mlp.py").returncode == 0
    plots = {path.stem for path in (folder / "plots").iterdir() if np.ptp(Image.open(path).convert("L"))}
    assert plots == {"curves", "confusion_matrix", "worst_mistakes", "first_layer_weights"}

    result = run(folder, "new/model.safetensors", *(f"{digit}.jpg" for digit in range(10)))
    answers = re.findall(r"(\d)\.jpg: (\d) \([\d.]+% sure\)", result.stdout)
    assert (result.returncode, len(answers)) == (0, 10)
    assert sum(true == said for true, said in answers) >= 8


def test_bad_pictures_are_named_and_lose_no_others(folder):
    (folder / "page.jpg").write_text("<html>")
    Image.new("L", (200, 200), "white").save(folder / "blank.png")
    result = run(folder, "untrained", "page.jpg", "3.jpg", "blank.png", "gone.png", ".", "7.jpg")
    assert result.returncode == 1
    assert [line[:5] for line in result.stdout.splitlines()] == ["3.jpg", "7.jpg"]
    assert all(text in result.stderr for text in ("page.jpg is not a picture", "blank.png looks", "gone.png"))


def test_the_preview_shows_what_the_network_saw_and_replaces_only_a_preview(folder):
    for name in ("3.jpg", "7.jpg"):
        assert run(folder, "untrained", name, "--preview", "out/seen.png").returncode == 0
        shown = np.asarray(Image.open(folder / "out/seen.png"))[6:174:6, 6:174:6]
        np.testing.assert_allclose(shown / 255, read_digit(folder / name)[..., 0], atol=1 / 255)

    Image.open(folder / "3.jpg").save(folder / "mine.png")
    before = (folder / "mine.png").read_bytes()
    assert "would overwrite" in run(folder, "untrained", "--preview", "mine.png", "7.jpg").stderr
    assert (folder / "mine.png").read_bytes() == before


@pytest.mark.parametrize(
    ("ending", "loss", "bias", "answer"),
    [
        ([], CrossEntropy(from_logits=True), [0] * 9 + [np.log(27)], "9 (75.0% sure)"),
        ([Sigmoid()], QuadraticCost(), [-50] * 9 + [-np.log(9)], "9 (10.0% sure)"),
        ([Sigmoid()], QuadraticCost(), [-50] * 8 + [0, 50], "9 (66.7% sure)"),
    ],
)
def test_confidence_suits_the_models_outputs(folder, ending, loss, bias, answer):
    model = Sequential([Dense(10), *ending], input_shape=784, loss=loss)
    model.set_weights([np.zeros((784, 10)), bias])
    model.save(folder / "fixed")
    assert run(folder, "fixed", "3.jpg").stdout == f"3.jpg: {answer}\n"


@pytest.mark.parametrize("name", ["table-model", "3.jpg", "gone"])
def test_a_wrong_model_is_one_line_that_names_it(folder, name):
    Sequential([Dense(1)], input_shape=4).save(folder / "table-model")
    result = run(folder, name, "7.jpg")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert name in result.stderr
