"""The transformer that translates dates."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fixtures.promises import check_back_ends_agree, check_is_compiled, check_resumes

import minidl as md

EXAMPLE = Path(__file__).parents[2] / "examples/translate.py"
PAIRS = [
    ("1987-03-03", "3 marzo 1987"),
    ("wednesday, 27 september 2000", "27 settembre 2000"),
    ("05/1/1914", "1 maggio 1914"),
    ("june 30, 2044", "30 giugno 2044"),
]


@pytest.fixture
def example(imported):
    return imported("translate")


@pytest.fixture
def model(example):
    layers = [example.Transformer(width=16, heads=2), md.Softmax()]
    return md.Sequential(layers, loss=md.CrossEntropy(), optimizer=md.Adam(0.01), seed=0)


def test_no_day_comes_twice_and_every_one_fits(example):
    sources, targets = zip(*example.make_dates(np.random.default_rng(0)), strict=True)
    assert len(set(targets)) == len(targets) == 73_049
    assert max(map(len, sources)) == example.LONGEST_SOURCE
    assert max(map(len, targets)) + 1 == example.LONGEST_TARGET
    assert set("".join(sources + targets)) <= set(example.ALPHABET[3:])


def test_greedy_decoding_writes_what_was_learned(example, model, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model.fit(*example.examples(PAIRS), epochs=150, verbose=False)
    assert example.translate(model, [source for source, _ in PAIRS]) == [target for _, target in PAIRS]


def test_padding_changes_neither_the_loss_nor_the_gradients(example, model, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    (sources, written), labels = padded = example.examples(PAIRS[:1])
    bare = (sources[:, :10], written[:, :13]), labels[:, :13]
    assert model.evaluate(*padded) == pytest.approx(model.evaluate(*bare), rel=1e-5)
    for ours, theirs in zip(model.gradients(*padded), model.gradients(*bare), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_is_compiled_and_resumes_and_agrees_with_numpy(example, model, backend, tmp_path, capsys, monkeypatch):
    data = example.examples(2 * PAIRS)
    check_is_compiled(model, data, capsys)
    check_resumes(model, data, tmp_path / "model")
    check_back_ends_agree(model, data, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_translates_days_that_it_has_never_seen(backend):
    output = subprocess.check_output([sys.executable, "-W", "error", EXAMPLE], text=True)
    assert float(re.search(r"Test dates exactly right: .* / 2,000 \((.*)%\)", output)[1]) >= 99


def test_the_picture_has_the_answer_down_its_side_and_the_source_along_it(example, model, tmp_path, monkeypatch):
    plt = pytest.importorskip("matplotlib.pyplot")
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model.fit(*example.examples(PAIRS[:1]), epochs=60, verbose=False)
    example.save_attention(model, PAIRS[0][0], tmp_path / "new/attention.png")
    axes = plt.gcf().axes[0]
    assert (
        tuple("".join(text.get_text() for text in axis.get_ticklabels()) for axis in (axes.xaxis, axes.yaxis))
        == PAIRS[0]
    )
    assert (tmp_path / "new/attention.png").is_file()
