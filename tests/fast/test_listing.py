"""A finished tape can be read."""

import numpy as np
import pytest

pytest.importorskip("minidl.fast", exc_type=ImportError)

from minidl.fast import Tape


def dense_layer():
    tape = Tape()
    x, weights = tape.argument((4, 3)), tape.existing(np.ones((3, 2), np.float32))
    tape.result(np.maximum(x @ weights, 0.5).sum(axis=1))
    tape.finish()
    return tape


def test_a_tape_lists_its_calls_with_their_arrays_and_numbers():
    heading, product, *formula = map(str.strip, str(dense_layer()).splitlines())
    assert heading == "stage 0, lane 0"
    assert product.startswith("product out=arena[0] a=array0[0] b=fixed0 ")
    assert "rows=4 depth=3 width=2" in product
    assert formula == ["formula 4 x 2", "t2 = at_least(arena[0], 0.5)", "array1[0] = row_sum(t2)"]


def test_lanes_and_included_tapes_are_listed():
    triple = Tape()
    triple.result(triple.argument((2, 5)) * 3)
    triple.finish()

    tape = Tape()
    x, y = tape.argument((2, 2, 5)), tape.argument((2, 2, 5))
    for tape.lane in range(2):
        tape.include(triple, [x[tape.lane], y[tape.lane]])
    tape.finish()
    for lane in str(tape).split("stage 0, lane 1"):
        assert "enter" in lane and "multiply(array0[0], 3)" in lane


def test_each_tape_is_printed_on_request(monkeypatch, capsys):
    dense_layer()
    assert "stage" not in capsys.readouterr().err
    monkeypatch.setenv("MINIDL_SHOW_TAPES", "1")
    assert str(dense_layer()) in capsys.readouterr().err
