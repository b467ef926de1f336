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


def prepared(framework, workload):
    """A worker after its first call, and the outputs that the others must match."""
    module = import_module("worker")
    worker = module.Worker()
    worker.start(framework)
    return worker, worker.prepare(module.Case(workload, workload.method))


def small_job(name):
    changing = import_module("changing")
    return {
        "lengths-lstm": changing.texts(changing.lstm(50, 6, 5), 2, steps=3, batch=4, shortest=2, longest=9),
        "lengths-encoder": changing.texts(changing.encoder(50, 8, 2, 1, 9), 2, steps=3, batch=4, shortest=2, longest=9),
        "gan": changing.gan(3, (8, 6), 2, steps=10, batch=4),
        "sparse": changing.sparse(600, 6, 5, 2, steps=1, batch=8),
        "mobile": changing.mobile(8, 4, [(6, 2)], 3, steps=1, batch=4),
        "write": changing.Llama(30, 16, 24, 2, heads=4, kv_heads=2, prompt=3, calls=4),
    }[name]


@pytest.mark.parametrize("peer", ["torch", "jax"])
@pytest.mark.parametrize("name", ["lengths-lstm", "lengths-encoder", "sparse", "mobile"])
def test_a_peer_learns_the_same_from_a_changing_job(name, peer, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    workload = replace(small_job(name), optimizer="SGD", lr=0.1)
    x, y = import_module("arrays").training_data(workload)
    arguments = [import_module("arrays").batches(workload, x, y)] if workload.lengths else []
    frameworks = import_module("frameworks").FRAMEWORKS
    ours, theirs = (frameworks[each].trainer_for(workload.method)(workload, x, y) for each in ("minidl-numpy", peer))

    def predict():  # JAX's BatchNorm knows only the batch's statistics
        return ours.model.forward(x, ours.model.context(training=True)) if name == "mobile" else ours.predict(x)

    before = predict()
    for trainer in (ours, theirs):
        getattr(trainer, workload.method)(*arguments)
    if peer == "torch":
        theirs.model.train()
    change = np.abs(predict() - before).max()
    np.testing.assert_allclose(theirs.predict(x), predict(), rtol=0, atol=change / 100)


@pytest.mark.parametrize(("name", "peer"), [("gan", "torch"), ("gan", "jax"), ("write", "transformers")])
def test_a_peer_gives_the_same_outputs_in_a_changing_job(name, peer, monkeypatch):
    pytest.importorskip(peer)
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    ours, theirs = (prepared(each, small_job(name))[1] for each in ("minidl-numpy", peer))
    import_module("timing").check_agrees(theirs, ours)


def test_each_first_epoch_is_a_new_models(monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    worker, _ = prepared("minidl-numpy", small_job("lengths-lstm"))
    first = worker.trainer.model
    worker.measure(budget=0)
    assert worker.trainer.model is not first
    assert worker.trainer.model.optimizer.steps == first.optimizer.steps == 3


def test_the_products_of_recurrence_and_attention_are_counted():
    pytest.importorskip("torch")
    layers = ("Embedding", 50, 6), ("LSTM", 8, True), ("SelfAttention", 2), ("GlobalAvgPool1D",), ("Dense", 2)
    workload = replace(small_job("lengths-lstm"), layers=(*layers, ("Softmax",)))
    trainer = import_module("frameworks.with_torch").Trainer(workload, *import_module("arrays").training_data(workload))
    forward = 2 * (9 * (6 + 8) * 32 + 9 * 8 * 32 + 2 * 9 * 9 * 8 + 8 * 2)
    assert trainer.flops_per_row() == 3 * forward - 2 * 8 * 32  # the first state needs no gradient


def test_a_ratio_is_to_the_best_peer_and_has_its_range_over_rounds():
    def row(**times):
        names = {"fast": "minidl-numba"}
        return {names.get(name, name): Entry([{"seconds": each} for each in times[name]]) for name in times}

    Entry = import_module("timing").Entry
    rows = {"a": row(fast=[1, 2, 1], torch=[2, 2, 4], jax=[9]), "b": row(fast=[1, 1, 1], torch=[9] * 3, jax=[8, 4, 9])}
    lines = import_module("report").time_table(rows, [("minidl-numba", None)], with_mean=True).splitlines()
    assert "**1.00 s ±50%**" in lines[2]
    ratios = [line.split("|")[-2].strip() for line in lines[2:]]
    assert ratios == ["2.00× (1.00 to 4.00)", "8.00× (4.00 to 9.00)", "4.00× (2.00 to 6.00)"]


def test_the_layers_of_a_user_keep_their_promises():
    own = import_module("frameworks.minidl_layers")
    parts = own.SiLU, own.Mish, own.GLU, own.Sample, own.Quantile, own.Fooling, own.Judging
    assert all(part.traceable and part.rowwise for part in parts)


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
