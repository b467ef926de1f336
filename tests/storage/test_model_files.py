"""Damaged files give the right model or a clear refusal, and a failed save loses nothing."""

import contextlib
import copy
import json
import os
import pickle
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from fixtures.memory import traced
from fixtures.models import classifier, snapshot
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st

import minidl as md
from minidl.storage import file, limits

GOOD = Path(__file__).parents[1] / "fixtures" / "every_layer_v1.safetensors"
CONTENT, (TEXT, TENSORS) = GOOD.read_bytes(), file.read(GOOD)
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, limits and links")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Loads these bytes, and fails the test if that takes much memory."""
    path = tmp_path_factory.mktemp("files") / "model.safetensors"

    def load(content):
        path.write_bytes(content)
        try:
            with traced() as memory:
                return md.load(path)
        finally:
            assert memory.peak < 20e6

    return load


def rewritten(**entries):
    """The good file with other entries in its description, and a digest to match."""
    return file.to_bytes(json.dumps(json.loads(TEXT) | entries), TENSORS)


@given(st.integers(0, len(CONTENT) - 1))
def test_a_file_cut_short_is_refused(opened, length):
    with pytest.raises(ValueError, match=r"Cannot load .*model\.safetensors"):
        opened(CONTENT[:length])


@examples(400)
@given(st.randoms(use_true_random=True))
def test_a_flipped_bit_is_refused(opened, random):
    content = bytearray(CONTENT)
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    with pytest.raises(ValueError, match="Cannot load"):
        opened(content)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


ODD = [None, True, 0, -1, 1, 7, 10**9, 10**400, 0.5, 1e308, "", "same", "Adam", [], [[]], {}, {"same": 0}]


@examples(400)
@given(st.randoms(use_true_random=True))
def test_a_changed_description_is_refused_or_works(opened, monkeypatch, random):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    described = json.loads(TEXT)
    section = {"only": described[name := random.choice([*described, *["model", "optimizer"] * 4])]}
    (owner, key), (donor, donated) = random.choice([*places(section)]), random.choice([*places(described)])
    owner[key] = copy.deepcopy(random.choice([*ODD, *[donor[donated]] * 5]))
    if owner is not section and random.random() < 0.1:
        del owner[key]
    try:
        model = opened(rewritten(**{name: section["only"]}))
    except ValueError as error:
        assert str(error).startswith("Cannot load")
        return
    assert "<table>" in model._repr_html_() and "<table>" in model.history._repr_html_()
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):  # it may be another model now
        model.fit(np.zeros((4, 36)), [0, 1, 2, 0], validation_split=0.5, verbose=False)


def layer(name, number=0, **settings):
    return {"class": name, "id": number, "settings": settings}


def nested(levels, twice=False):
    inner = layer("ReLU")
    for level in range(levels):
        inner = layer("Sequential", level + 1, layers=[inner, *[{"same": level}] * twice])
    return inner


HUGE = layer("Dense", 1, units=10**9)
CHAINED = [layer("ReLU"), *(layer("Sequential", i + 1, layers=[{"same": i}]) for i in range(100))]
DECLARATIONS = {
    "units": {"model": layer("Sequential", layers=[HUGE])},
    "input": {"input_shape": [10**6, 10**6]},
    "axes": {"input_shape": [10**9] * 100_000},
    "output": {"model": layer("Sequential", layers=[layer("Embedding", count=1, size=99)]), "input_shape": [10**7]},
    "in the loss": {"loss": {"value": layer("Sequential", layers=[HUGE], input_shape=9), "attributes": {}}},
    "in the history": {"history": {"loss": layer("Sequential", layers=[HUGE], input_shape=9)}},
    "count": {"model": layer("Sequential", layers=[layer("ReLU")] * 6000)},
    "depth": {"model": nested(25)},
    "more depth": {"model": nested(200)},
    "doubling": {"model": nested(19, twice=True)},
    "depth by reference": {"model": layer("Sequential", 999, layers=CHAINED)},
    "ties": {
        "model": layer("Sequential", layers=[layer("Dense", units=200_000)]),
        "tied": {str(i): "layers.4.weights" for i in range(1000)},
    },
}


@pytest.mark.parametrize("entries", DECLARATIONS.values(), ids=DECLARATIONS)
def test_huge_or_deep_declarations_are_refused(opened, entries):
    with pytest.raises(ValueError, match=r"too large|too deeply"):
        opened(rewritten(**entries))


@pytest.mark.parametrize(
    "greedy",
    [layer("Reshape", shape=[1] * 1000 + [-1]), layer("MaxPool2D", size=10**6, padding="same")],
    ids=["axes", "window"],
)
def test_settings_far_beyond_the_input_are_refused(opened, greedy):
    plain = {"lr_scale": 1, "attributes": {}}
    described = json.loads(TEXT) | {"input_shape": [8, 8, 1], "optimizer": None, "history": {}}
    described |= {"model": layer("Sequential", layers=[greedy]), "layers": {"": plain, "layers.0": plain}}
    with pytest.raises(ValueError, match="Cannot load"):
        opened(file.to_bytes(json.dumps(described), {}))


def test_ties_cannot_multiply_a_file(opened):
    described = json.loads(TEXT) | {"tied": {str(i): "large" for i in range(1000)}}
    with pytest.raises(ValueError, match="ties are too large"):
        opened(file.to_bytes(json.dumps(described), TENSORS | {"large": np.zeros(100_000, np.float32)}))


def test_what_would_not_load_is_not_saved(tmp_path):
    deepest = md.ReLU()
    for _ in range(limits.MAX_NESTING):
        deepest = md.Sequential([deepest], input_shape=1)
    deepest.save(tmp_path / "model")
    for model in (
        md.Sequential([deepest], input_shape=1),
        md.Sequential([md.ReLU()] * (limits.MAX_LAYERS + 1), input_shape=1),
        md.Sequential([md.ReLU()], input_shape=limits.MAX_VALUES + 1),
    ):
        with pytest.raises(ValueError, match=r"too large|too deeply"):
            model.save(tmp_path / "model")
    assert repr(md.load(tmp_path / "model")) == repr(deepest)


FOREIGN = {
    "pickle": pickle.dumps([1, 2, 3]),
    "not a model file": b"<!DOCTYPE html><html></html>",
    "header is over": (1 << 40).to_bytes(8, "little") + b"{}",
    "not one that minidl wrote": safetensors.numpy.save({"a": np.zeros(1)}),
    "Upgrade": CONTENT.replace(b'"version":"1"', b'"version":"9"'),
    "not defined here": rewritten(model=layer("os:getcwd")),
    "has no arguments": rewritten(model=layer("Sequential", layers=[], colour=1)),
    "different shapes": rewritten(tied={"layers.4.bias": "layers.4.weights"}),
    "damaged": file.to_bytes("[" * 100_000, {}),
    r"layers\.4\.bias should be.*\(9,\)": file.to_bytes(TEXT, TENSORS | {"layers.4.bias": np.zeros(9)}),
    "no place for.*spare": file.to_bytes(TEXT, TENSORS | {"spare": np.zeros(1)}),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_the_refusal_names_the_cause(opened, message):
    with pytest.raises(ValueError, match=message):
        opened(FOREIGN[message])


def test_a_missing_file_is_reported_as_such(tmp_path):
    with pytest.raises(FileNotFoundError):
        md.load(tmp_path / "absent")


SAVE_PAST_A_LIMIT = """
import resource, signal, sys, minidl, safetensors.numpy
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
minidl.Sequential([minidl.Dense(300)], input_shape=300).save(sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize("killed", [True, False], ids=["killed", "no room"])
def test_a_save_that_stops_half_way_leaves_the_earlier_file(killed, tmp_path):
    model, path = classifier(input_shape=4), tmp_path / "model"
    model.save(path)
    command = [sys.executable, "-B", "-c", SAVE_PAST_A_LIMIT, path, "SIG_DFL" if killed else "SIG_IGN"]
    done = subprocess.run(command, capture_output=True, text=True)
    if killed:
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "OSError" in done.stderr and list(tmp_path.iterdir()) == [path]
    assert snapshot(md.load(path)) == snapshot(model)


@posix_only
def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600), link.symlink_to(real)
    classifier(input_shape=4).save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and len(md.load(real)) == 4
