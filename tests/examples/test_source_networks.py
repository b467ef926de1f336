"""The examples' recipes reproduce the arithmetic of the two programs that minidl grew out of."""

import importlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
TRACES = json.loads(Path(__file__).with_name("source_traces.json").read_text())


@pytest.fixture
def train(full_mnist, monkeypatch):
    """Calls a recipe function of an example on all of MNIST in float64, with these command-line flags."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    common = importlib.import_module("common")

    def run(example, function, *flags):
        monkeypatch.setattr("sys.argv", [example, "--data", str(full_mnist), "--dtype", "float64", *flags])
        parsed = common.parse_flags(None, ["published", "corrected"])
        return getattr(importlib.import_module(example), function)(common.load_digits(parsed), parsed)

    return run


def test_network_1_gets_the_same_digits_right_after_each_epoch(train, capsys):
    train("mnist_mlp", "published")
    counts = re.findall(r"epoch +\d+: ([\d,]+) / 10,000", capsys.readouterr().out)
    expected = TRACES["network_1_test_correct_by_epoch"]
    assert len(counts) == len(expected) == 30
    np.testing.assert_allclose([int(count.replace(",", "")) for count in counts], expected, rtol=0, atol=2)


@pytest.mark.parametrize("recipe", ["published", "corrected"])
def test_network_2_has_the_same_cost_before_each_update(train, recipe):
    model = train("mnist_softmax", "from_source", "--recipe", recipe, "--epochs", "10")
    np.testing.assert_allclose(model.history["loss"], TRACES[f"network_2_{recipe}_cost_by_iteration"], rtol=1e-8)
