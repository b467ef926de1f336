import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import CrossEntropy, Dense, Flatten, QuadraticCost, Sequential, Sigmoid
from minidl.data import load_mnist_sample, read_digit

Image = pytest.importorskip("PIL.Image")
photos = pytest.importorskip("photos")

SAMPLE = Path(minidl.data.__file__).with_name("mnist-sample")


def pixels(path):
    with Image.open(path) as picture:
        return np.asarray(picture.convert("L"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Photos of ten test digits, each named after its digit, and a model."""
    folder, rng = tmp_path_factory.mktemp("digits"), np.random.default_rng(0)
    x, y = load_mnist_sample()[1]
    for digit in range(10):
        (folder / f"{digit}.jpg").write_bytes(photos.photograph(x[y == digit][0], photos.WAYS["combined"], rng))
    Sequential([Flatten(), Dense(10), Sigmoid()], input_shape=(28, 28, 1)).save(folder / "untrained")
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path, dirs_exist_ok=True)


def test_from_training_with_save_and_plot_to_reading_photos(run, folder):
    pytest.importorskip("matplotlib")
    flags = [
        "--data",
        SAMPLE,
        "--recipe",
        "tuned",
        "--epochs",
        "4",
        "--save",
        "new/model.safetensors",
        "--plot",
        "plots",
    ]
    run("mnist_mlp", *flags)
    plots = {path.stem for path in (folder / "plots").iterdir() if np.ptp(pixels(path))}
    assert plots == {"curves", "confusion_matrix", "worst_mistakes", "first_layer_weights"}

    output = run("predict_digit", "new/model.safetensors", *(f"{digit}.jpg" for digit in range(10)))
    answers = re.findall(r"(\d)\.jpg: (\d) \([\d.]+% sure\)", output)
    assert len(answers) == 10
    assert sum(true == said for true, said in answers) >= 8


def test_bad_pictures_are_named_and_lose_no_others(run, folder, capsys):
    (folder / "page.jpg").write_text("<html>")
    Image.new("L", (200, 200), "white").save(folder / "blank.png")
    pictures = ["page.jpg", "3.jpg", "blank.png", "gone.png", ".", "7.jpg"]
    errors = run("predict_digit", "untrained", *pictures, succeeds=False)
    assert [line[:5] for line in capsys.readouterr().out.splitlines()] == ["3.jpg", "7.jpg"]
    assert all(text in errors for text in ("page.jpg is not a picture", "blank.png looks", "gone.png"))


def test_the_preview_shows_what_the_network_saw_and_replaces_only_a_preview(run, folder):
    for name in ("3.jpg", "7.jpg"):
        run("predict_digit", "untrained", name, "--preview", "out/seen.png")
        shown = pixels(folder / "out/seen.png")[6:174:6, 6:174:6]
        np.testing.assert_allclose(shown / 255, read_digit(folder / name)[..., 0], atol=1 / 255)

    Image.fromarray(pixels(folder / "3.jpg")).save(folder / "mine.png")
    before = (folder / "mine.png").read_bytes()
    assert "would overwrite" in run("predict_digit", "untrained", "--preview", "mine.png", "7.jpg", succeeds=False)
    assert (folder / "mine.png").read_bytes() == before


@pytest.mark.parametrize(
    ("ending", "loss", "bias", "answer"),
    [
        ([], CrossEntropy(from_logits=True), [0] * 9 + [np.log(27)], "9 (75.0% sure)"),
        ([Sigmoid()], QuadraticCost(), [-50] * 9 + [-np.log(9)], "9 (10.0% sure)"),
        ([Sigmoid()], QuadraticCost(), [-50] * 8 + [0, 50], "9 (66.7% sure)"),
    ],
)
def test_confidence_suits_the_models_outputs(run, folder, ending, loss, bias, answer):
    model = Sequential([Dense(10), *ending], input_shape=784, loss=loss)
    model.set_weights([np.zeros((784, 10)), bias])
    model.save(folder / "fixed")
    assert run("predict_digit", "fixed", "3.jpg") == f"3.jpg: {answer}\n"


@pytest.mark.parametrize("name", ["table-model", "3.jpg", "gone"])
def test_a_wrong_model_is_one_line_that_names_it(run, folder, name):
    Sequential([Dense(1)], input_shape=4).save(folder / "table-model")
    error = run("predict_digit", name, "7.jpg", succeeds=False)
    assert name in error and "\n" not in error
