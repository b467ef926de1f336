"""The benchmarks give every framework the same work, and a partial run keeps the other tables."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)  # the benchmark turns it on for the whole thread


@pytest.mark.parametrize("peer", ["torch", "jax"])
@pytest.mark.parametrize("name", ["gpt-tiny", "lstm", "gru", "conv1d", "own"])
def test_a_peer_takes_the_same_steps(name, peer, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    workload = replace(import_module("architectures").ARCHITECTURES[name], rows=4, optimizer="SGD", lr=0.1)
    if workload.data == "shakespeare":
        x, y = np.random.default_rng(0).integers(65, size=(2, 4, *workload.shape))
    else:
        x, y = import_module("arrays").training_data(workload)
    ours, theirs = (import_module(f"frameworks.with_{each}").Trainer(workload, x, y) for each in ("minidl", peer))
    before = ours.predict(x)
    for trainer in (ours, theirs) * 2:
        trainer.epoch()
    change = np.abs(ours.predict(x) - before).max()
    np.testing.assert_allclose(theirs.predict(x), ours.predict(x), rtol=0, atol=change / 100)


def test_the_layers_of_a_user_keep_their_promises():
    own = import_module("frameworks.minidl_layers")
    assert all(part.traceable and part.rowwise for part in (own.SiLU, own.Mish, own.GLU, own.Sample, own.Quantile))


def test_publishing_a_section_leaves_the_others(tmp_path):
    report, page = import_module("report"), tmp_path / "results.md"
    first, last = (f"## {report.TITLES[name]}\n\n" for name in ("architectures", "startup"))
    for section in (last + "kept", first + "old", first + "new"):
        report.publish(page, section)
    assert page.read_text(encoding="utf-8") == f"{report.HEADING}\n\n{first}new\n\n{last}kept\n"


@pytest.mark.parametrize("peer", ["torch", "onnxruntime"])
@pytest.mark.parametrize("name", ["GPT2", "RESNET18"])
def test_a_peer_predicts_the_same_with_a_published_architecture(name, peer, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    small_gpt = import_module("architectures").gpt(1, 16, 2, 16, tokens=50, gelu="TanhGELU")
    smaller = {"GPT2": {"layers": small_gpt, "shape": (8,)}, "RESNET18": {"shape": (32, 32, 3), "rows": 2}}[name]
    workload = replace(getattr(import_module("pretrained"), name), **smaller)
    x, y = import_module("arrays").training_data(workload)
    ours, theirs = (import_module(f"frameworks.with_{each}").Trainer(workload, x, y) for each in ("minidl", peer))
    check_agrees = import_module("timing").check_agrees
    check_agrees(theirs.predict(x), ours.predict(x))
    with pytest.raises(AssertionError):
        check_agrees(theirs.predict(x[:, ::-1].copy()), ours.predict(x))
