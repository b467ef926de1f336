import re
from argparse import Namespace

import numpy as np
import pytest

from minidl import Dense, Embedding, Sequential, Softmax

VERSE = "Fjörd-wälz, bucks!\n"  # each character decides the next, so a few steps learn it


@pytest.mark.parametrize(
    "flags", [pytest.param("--recipe gpt --steps 20 --lr 0.003", marks=pytest.mark.slow), "--steps 15"]
)
def test_learns_a_text_and_continues_it(run, tmp_path, flags):
    (tmp_path / "verse.txt").write_text(VERSE * 40, encoding="utf-8")
    output = run("char_model", "--text", "verse.txt", "--temperature", "0", "--length", "38", *flags.split())
    assert float(re.search(r"last tenth of verse.txt: (\S+)", output)[1]) < 0.5
    assert output.endswith(VERSE * 3 + "\n")


def test_the_gpt_recipe_trains_and_writes(run, tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE * 40, encoding="utf-8")
    output = run("char_model", "--text", "verse.txt", "--recipe", "gpt", "--steps", "2", "--length", "3")
    assert float(re.search(r"last tenth of verse.txt: (\S+)", output)[1]) < np.log(len(set(VERSE)))


def test_without_a_network_it_learns_the_manual_and_says_so(run):
    output = run("char_model", "--steps", "1", "--length", "5")
    assert "Could not download" in output and "last tenth of minidl's manual" in output
    assert "of Tiny Shakespeare" not in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_marks_and_line_ends_are_not_learned(imported, tmp_path, encoding, newline):
    (tmp_path / "verse.txt").write_text(VERSE, encoding=encoding, newline=newline)
    assert imported("char_model").read_text(tmp_path / "verse.txt")[0] == VERSE


@pytest.mark.parametrize(
    ("content", "flags", "advice"),
    [
        (b"", [], "verse.txt has 0"),
        (b"ab" * 320, [], "over 640 characters"),
        (b"ab" * 330, ["--validate"], "the training part of verse.txt has 594"),
        (b"a" * 700, [], "repeats one character"),
        (VERSE.encode("cp1252") * 40, [], "byte 2 is not. Save it as UTF-8"),
        (b"ab" * 400, ["--prompt", "abc"], "Leave out 'c'"),
        (b"", ["--text", "missing.txt"], "missing.txt"),
    ],
    ids=["empty", "short", "short to validate", "one character", "cp1252", "prompt", "missing"],
)
def test_refusals_name_the_fix(run, tmp_path, content, flags, advice):
    (tmp_path / "verse.txt").write_bytes(content)
    assert advice in run("char_model", "--text", "verse.txt", *flags, succeeds=False)


@pytest.mark.parametrize("text", ["Plain letters.\n", VERSE, "Съешь ещё\n"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_encodings_are_refused_with_or_without_a_mark(imported, tmp_path, text, encoding):
    (tmp_path / "verse.txt").write_text(text, encoding=encoding)
    with pytest.raises(ValueError, match=r"it is UTF-16.*Save it as UTF-8"):
        imported("char_model").read_text(tmp_path / "verse.txt")


def test_the_shortest_text_is_enough(run, tmp_path):
    (tmp_path / "verse.txt").write_text("ab" * 320 + "a")
    output = run("char_model", "--text", "verse.txt", "--steps", "1", "--length", "3")
    assert re.search(r"verse.txt: \d\.\d+\n\n[ab]{67}\n$", output)


def test_the_schedule_is_the_published_one(imported):
    schedule = imported("char_model").WarmCosine(1e-3, steps=2000)
    assert [schedule(step) for step in (0, 99, 1050, 2000)] == pytest.approx([1e-5, 1e-3, 5.5e-4, 1e-4])


@pytest.mark.parametrize(("temperature", "share"), [(0, 1), (0.5, 0.9), (1, 0.75)])
def test_tokens_are_drawn_at_the_temperature(imported, monkeypatch, temperature, share):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model = Sequential([Embedding(2, 1), Dense(2), Softmax()], input_shape=(1,))
    model.set_weights([np.zeros((2, 1)), np.zeros((1, 2)), np.log([1, 3])])
    flags = Namespace(length=1000, temperature=temperature, seed=0)
    assert np.mean(list(imported("writing").Writer(model, 1, flags).continuation([0]))) == pytest.approx(
        share, abs=0.03
    )
