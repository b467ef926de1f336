"""Every example in a docstring runs, and prints what it says."""

import doctest
import importlib
from pathlib import Path

import pytest

import minidl

PACKAGE = Path(minidl.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)
OPTIONAL = {
    "minidl.data.pictures": ["PIL"],
    "minidl.fast": ["numba"],
    "minidl.onnx": ["onnx"],
    "minidl.plot": ["matplotlib"],
    "minidl.sklearn": ["sklearn"],
}


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, own_registry, tmp_path, monkeypatch):
    for edge, packages in OPTIONAL.items():
        for package in packages if name.startswith(edge) else []:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    as_a_script = {"__name__": "__main__"}  # or the classes that an example defines would count as minidl's own
    results = doctest.testmod(importlib.import_module(name), extraglobs=as_a_script, optionflags=flags, verbose=False)
    assert results.failed == 0


@pytest.mark.parametrize("name", [name for name in minidl.__all__ if callable(getattr(minidl, name))])
def test_public_name_has_an_example(name):
    assert ">>>" in getattr(minidl, name).__doc__
