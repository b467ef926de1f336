import os
import sys
from pathlib import Path

import fixtures.sampling  # noqa: F401 (it sets the profiles of Hypothesis)
import pytest

from minidl.engine.backend import check_numba

try:
    check_numba()
except ImportError:
    sys.modules["minidl.fast"] = None  # so every test of the kernels skips, as it does without numba


@pytest.fixture(params=["numpy", "numba"])
def backend(request, monkeypatch):
    """Runs the test once on each back end."""
    if request.param == "numba":
        pytest.importorskip("minidl.fast", exc_type=ImportError)
    monkeypatch.setenv("MINIDL_BACKEND", request.param)
    return request.param


@pytest.fixture(scope="session")
def full_mnist():
    """The folder that holds all of MNIST. Skips the test without it."""
    folder = Path(os.environ.get("MINIDL_DATA", "no-such-folder")) / "mnist"
    if not folder.is_dir():
        pytest.skip("needs MNIST under $MINIDL_DATA")
    return folder
