"""The code in the README and the manual runs on the back end and the libraries that are installed."""

import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from fixtures.models import classifier, table

import minidl

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK = re.compile(r"^```python\b[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
DRAWS = re.compile(r"\b(plot|plt)\.")
#: The other optional packages, each with what shows that a page's code needs it.
OPTIONAL = {
    "onnx": r"minidl\.onnx|import onnxruntime",
    "pandas": r"import pandas",
    "PIL": r"from PIL|read_digit",
    "scipy": r"import scipy",
    "sklearn": r"\bsklearn\b",
    "torch": r"import torch",
}
#: Each recipe's model, with rows to try it on: of another length or size than it trained on, where it takes those.
RECIPES = {
    "forecaster": "x[-9:, 5:]",
    "reader": "encode(['not bad', 'so very good', ''])",
    "sales": "x[-9:]",
    "unet": "noisy[-9:, 4:, 8:]",
    "siamese": "pairs(test_images[:9], test_digits[:9])[0]",
    "topics": "counts[-9:].toarray()",
    "streamed": "test_images[:9]",
}


def blocks(page):
    """A page's Python blocks, on the lines where they stand. It skips excerpts, fenced `{ .python }`."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in PYTHON_BLOCK.finditer(text)]


def run(code, page, variables):
    """Runs one block, or skips the rest of the test if it needs a package that is missing."""
    if DRAWS.search(code) and not find_spec("matplotlib"):
        return  # only other plots depend on a plot
    for package, sign in OPTIONAL.items():
        if re.search(sign, code):
            pytest.importorskip(package)
    exec(compile(code, page, "exec"), variables)


class ReferenceSession:
    """Stands in for ONNX Runtime's session, on a Python that it has no build for."""

    def __init__(self, path):
        self.path = path

    def run(self, outputs, inputs):
        assert (outputs, list(inputs)) == (["y"], ["x"])
        return [import_module("edges.onnx_runner").run_in_reference(self.path, inputs["x"])]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs(page, own_registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path))
    monkeypatch.setattr("minidl.data.datasets.download", lambda *_: pytest.fail("Use load_mnist_sample."))
    if find_spec("matplotlib"):
        monkeypatch.setattr("matplotlib.pyplot.show", lambda: import_module("matplotlib.pyplot").close("all"))
    if not find_spec("onnxruntime"):
        monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(InferenceSession=ReferenceSession))
    variables = {"__name__": "page"}
    for code in blocks(page):
        run(code, page, variables)


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_compiled_and_saves_and_exports(name, backend, tmp_path, capsys):
    page, variables = ROOT / "docs/recipes.md", {}
    shared, *recipes = blocks(page)
    (recipe,) = [code for code in recipes if f"\n{name} = md.Sequential" in code]
    run(shared + recipe, page, variables)
    model, x = variables[name], eval(RECIPES[name], variables)
    model.summary()
    assert capsys.readouterr().out.endswith("\ncompiled\n")
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(minidl.load(tmp_path / "model.safetensors").predict(x), model.predict(x))
    pytest.importorskip("minidl.onnx", exc_type=ImportError).export(model, tmp_path / "model.onnx")
    runner = pytest.importorskip("edges.onnx_runner")
    exported = runner.run(tmp_path / "model.onnx", x if x.dtype == np.int64 else x.astype(np.float32))
    np.testing.assert_allclose(exported, model.predict(x), atol=1e-4)


def test_the_manual_names_only_files_that_exist_and_every_room():
    package = Path(minidl.__file__).parent
    pages = [(ROOT / f"docs/{name}.md").read_text(encoding="utf-8") for name in ("architecture", "contributing", "fit")]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", "".join(pages)))
    assert [name for name in named if not (package / name).exists() and not (ROOT / name).exists()] == []
    loose = {path.name for path in package.glob("[!_]*.py")}
    assert loose | {f"{path.parent.name}/" for path in package.glob("*/__init__.py")} <= named


def test_the_gallery_has_a_command_for_every_example():
    programs = {file.name for file in ROOT.glob("examples/*.py") if "__main__" in file.read_text(encoding="utf-8")}
    gallery = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    assert set(re.findall(r"python .*examples/(\w+\.py)", gallery)) == programs


def test_an_excerpt_is_headed_by_the_file_that_it_is_from():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    excerpts = re.findall(r'(.*)\n--8<-- "(.*):', text)
    assert excerpts
    assert [file for heading, file in excerpts if f'title="{file}"' not in heading] == []


def test_fit_is_the_plain_loop_of_the_manual():
    page = {}
    exec(PYTHON_BLOCK.search((ROOT / "docs/fit.md").read_text(encoding="utf-8"))[1], page)
    x, y = table(50)
    looped, fitted = (classifier(minidl.BatchNorm(), minidl.Dropout(0.2), input_shape=4, dtype="float64") for _ in "ab")
    losses = page["fit"](looped, x, y, minidl.CrossEntropy(), minidl.SGD(0.1, momentum=0.9), epochs=3, batch_size=16)
    history = fitted.fit(x, y, optimizer=minidl.SGD(0.1, momentum=0.9), epochs=3, batch_size=16, verbose=False)
    assert history["loss"] == pytest.approx(losses, rel=1e-12)
    for ours, plain in zip(fitted.get_weights(), looped.get_weights(), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-12)
