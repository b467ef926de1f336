import importlib
import json
import os
import runpy
import socket
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from minidl.data import load_mnist_sample, write_idx

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def imported(monkeypatch):
    """Imports an example by its name."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """No data set is at hand, and every download is sent to a port that refuses it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, so nothing else can take it, and never listening
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MINIDL_DATA", str(tmp_path / "no-data"))
        yield


@pytest.fixture
def run(offline, own_registry, tmp_path, monkeypatch, capsys):
    """Runs an example as `__main__` in `tmp_path`, where a warning is an error.

    Returns what it printed or, if it is meant to fail, its complaint.
    """
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")

    def run_example(name, *flags, succeeds=True):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        code = None
        with warnings.catch_warnings(action="error"):
            try:
                runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
            except SystemExit as stopped:
                code = stopped.code
        assert (not code) == succeeds, code
        if succeeds:
            return capsys.readouterr().out
        printed = capsys.readouterr()
        print(printed.out, end="")  # for a test that wants both
        return printed.err + (code if isinstance(code, str) else "")

    return run_example


@pytest.fixture
def byte_tokenizer(tmp_path):
    """Makes a tokenizer with a token for each byte and then these special ones, and writes it to the folder."""
    tokenizers = pytest.importorskip("tokenizers", minversion="1")  # transformers holds it below that

    def make(*special):
        letters = [*range(33, 127), *range(161, 173), *range(174, 324)]  # how GPT-2 spells the 256 bytes
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        added = [{"id": i, "content": text, "special": True} | plain for i, text in enumerate(special, 256)]
        model = {"type": "BPE", "vocab": {chr(letter): i for i, letter in enumerate(letters)}, "merges": []}
        parts = {"model": model, "added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level}
        (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", **parts}))
        return tokenizers.Tokenizer.from_file(tmp_path / "tokenizer.json").compile()

    return make


@pytest.fixture(scope="session")
def few_digits(tmp_path_factory):
    """A folder like MNIST's, with 300 digits to train on and 100 to score on."""
    folder, rng = tmp_path_factory.mktemp("few digits"), np.random.default_rng(0)
    for name, count, (x, y) in zip(("train", "t10k"), (300, 100), load_mnist_sample(), strict=True):
        rows = rng.permutation(len(x))[:count]
        write_idx(folder / f"{name}-images-idx3-ubyte", (x[rows, ..., 0] * 255).round().astype(np.uint8))
        write_idx(folder / f"{name}-labels-idx1-ubyte", y[rows].astype(np.uint8))
    return folder


@pytest.fixture(scope="session")
def downloaded():
    """Gives the folder with these files of a model on the Hub. Skips the test if they cannot be had."""
    hub = pytest.importorskip("huggingface_hub")

    def download(model, *files):
        try:
            paths = [hub.hf_hub_download(model, file) for file in files]
        except OSError as error:
            pytest.skip(f"needs {model}: {error}")
        return Path(paths[0]).parent

    return download
