"""The examples with published weights run in an environment that has the `examples` extra and nothing else."""

import os
import subprocess
import venv
from pathlib import Path

import pytest

from minidl.data import load_mnist_sample

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs that environment's Python, and returns what it printed."""
    folder, builder = tmp_path_factory.mktemp("fresh"), venv.EnvBuilder(with_pip=True)
    builder.create(folder)
    executable = builder.ensure_directories(folder).env_exec_cmd
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MINIDL_BACKEND")}

    def run(*arguments):
        done = subprocess.run([executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "DeprecationWarning" not in done.stderr, done.stderr
        return done.stdout

    run("-m", "pip", "install", f"{ROOT}[examples]")
    return run


def test_gpt2_goes_on_counting(downloaded, python):
    downloaded("distilbert/distilgpt2", "config.json", "tokenizer.json", "model.safetensors")
    output = python(ROOT / "examples/gpt2.py", "1, 2, 3, 4, 5,", "--temperature", "0", "--length", "6")
    assert output == "1, 2, 3, 4, 5, 6, 7, 8,\n"


def test_resnet_tells_noughts_from_ones(downloaded, python, tmp_path):
    downloaded("timm/resnet18.a1_in1k", "model.safetensors")
    Image = pytest.importorskip("PIL.Image")
    for part, (x, y) in zip(("train", "val"), load_mnist_sample(), strict=True):
        for digit in (0, 1):
            (tmp_path / part / str(digit)).mkdir(parents=True)
            for number, image in enumerate(x[y == digit][:10]):
                Image.fromarray(image[..., 0]).save(tmp_path / part / str(digit) / f"{number}.tif")
    output = python(ROOT / "examples/finetune_resnet.py", tmp_path, "--save", tmp_path / "mine.safetensors")
    assert "val: 20 / 20" in output and (tmp_path / "mine.onnx").exists()
