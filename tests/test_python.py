"""What `import minidl` loads, and users' classes in the less usual ways that Python lets them be written."""

import subprocess
import sys
from typing import TYPE_CHECKING

import numpy as np
import pytest
from fixtures.models import classifier, fit, snapshot, table

import minidl as md

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

X, Y = table()


@pytest.fixture(scope="module")
def loaded_by_import():
    """The modules that `import minidl` adds to NumPy's, in a new process."""
    code = "import sys, numpy; before = set(sys.modules); import minidl; print(*set(sys.modules) - before)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_importing_loads_nothing_heavy(loaded_by_import):
    packages = {name.split(".")[0] for name in loaded_by_import if not name.startswith("_")}
    assert packages - sys.stdlib_module_names <= {"minidl", "numpy"}
    assert "minidl.fast" not in loaded_by_import


def test_importing_leaves_numpys_generators_for_later(loaded_by_import):
    assert "numpy.random" not in loaded_by_import


class Shift(md.Layer):
    def __init__(self, by: ArrayLike = 1):
        self.by = by

    def forward(self, x: ArrayLike, ctx: md.Context) -> ArrayLike:
        return x + self.by


class Scaled(md.CrossEntropy):
    def __init__(self, by: ArrayLike = 1):
        super().__init__()
        self.by = by

    def rows(self, outputs: ArrayLike, targets: ArrayLike) -> ArrayLike:
        return self.by * super().rows(outputs, targets)[0]


class Cautious(md.SGD):
    def __init__(self, by: ArrayLike = 1):
        super().__init__(0.1 / by)
        self.by = by


def assert_learns_and_loads(model, path):
    losses = fit(model, epochs=3)["loss"]
    assert losses[-1] < losses[0]
    model.save(path)
    loaded = md.load(path)
    assert list(map(type, loaded)) == list(map(type, model))
    assert snapshot(loaded) == snapshot(model)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


def test_annotations_are_never_evaluated(backend, tmp_path):
    parts = Shift(by=0.5), Scaled(by=2), Cautious(by=3)
    assert list(map(repr, parts)) == ["Shift(by=0.5)", "Scaled(by=2)", "Cautious(by=3)"]
    layer, loss, optimizer = parts
    assert_learns_and_loads(classifier(layer, loss=loss, optimizer=optimizer), tmp_path / "model")


CAPPED = """
import minidl, numpy

class Capped(minidl.ReLU):
    def forward(self, x, ctx):
        return numpy.minimum(super().forward(x, ctx), 0.5)

class Renamed(minidl.ReLU):
    pass
"""


@pytest.mark.parametrize(("name", "outputs"), [("Capped", [0, 0.5]), ("Renamed", [0, 2])])
def test_a_class_that_belongs_to_no_module_trains_saves_and_loads(name, outputs, backend, own_registry, tmp_path):
    exec(CAPPED, variables := {})
    assert md.Sequential([variables[name]()]).predict([[-1, 2]]).tolist() == [outputs]
    assert_learns_and_loads(classifier(variables[name]()), tmp_path / "model")
