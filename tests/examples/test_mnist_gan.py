"""The two models of the GAN. `test_examples.py` runs its command line."""

import numpy as np
import pytest
from fixtures.models import weights
from fixtures.promises import check_back_ends_agree, check_is_compiled

import minidl as md


@pytest.fixture
def rivals(imported):
    """The generator and the judge, each with a batch of what it trains on."""
    example = imported("mnist_gan")
    codes, images = np.random.default_rng(0).standard_normal((8, example.CODE)), md.data.load_mnist_sample()[0][0][:8]
    return list(zip(example.build_rivals(steps=10, seed=0), (codes, images), strict=True))


def test_a_step_changes_one_model_and_leaves_the_other(rivals, backend):
    for (model, batch), (other, _) in (rivals, rivals[::-1]):
        before = weights(model), weights(other)
        model.train_step(batch)
        assert weights(model) != before[0] and weights(other) == before[1]


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_both_are_compiled_and_agree_with_numpy(rivals, backend, capsys, monkeypatch):
    for model, batch in rivals:  # first, as a step leaves the input of one ReLU within rounding of 0
        check_back_ends_agree(model, (batch,), monkeypatch)
    for model, batch in rivals:
        check_is_compiled(model, (batch,), capsys)


def test_both_resume_from_their_files(rivals, backend, tmp_path):
    for model, batch in rivals:
        model.train_step(batch)
    for place, (model, _) in enumerate(rivals):
        model.save(tmp_path / f"{place}")
    generator, judge = resumed = md.load(tmp_path / "0"), md.load(tmp_path / "1")
    generator.loss.judge, judge.loss.generator = judge, generator  # each file has a copy of the other model
    for _ in range(2):
        for (model, batch), loaded in zip(rivals, resumed, strict=True):
            assert loaded.train_step(batch) == model.train_step(batch)
    assert [weights(model) for model in resumed] == [weights(model) for model, _ in rivals]
