import gc
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import fixtures.sampling  # noqa: F401 (it sets the profiles of Hypothesis)
import pytest
import xdist

import minidl
from minidl.support.configurable import Configurable

if find_spec("numba"):
    import minidl.fast  # so that kernels which do not load fail the run, where their tests would only skip
else:
    sys.modules["minidl.fast"] = None


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Compiles the kernels while the workers collect their tests, so that they all find them in the cache."""
    if xdist.is_xdist_controller(session):
        minidl.Sequential([minidl.Dense(1)]).predict([[0]])


def pytest_collection_finish():
    gc.freeze()  # or the collector would search all the tests and their imports again and again


@pytest.fixture(params=["numpy", "numba"])
def backend(request, monkeypatch):
    """Runs the test once on each back end."""
    if request.param == "numba":
        pytest.importorskip("minidl.fast", exc_type=ImportError)
    monkeypatch.setenv("MINIDL_BACKEND", request.param)
    return request.param


@pytest.fixture
def own_registry(monkeypatch):
    """Forgets the layers, losses and optimizers that the test defines."""
    monkeypatch.setattr(Configurable, "registry", dict(Configurable.registry))


@pytest.fixture(scope="session")
def full_mnist():
    """The folder that holds all of MNIST. Skips the test without it."""
    folder = Path(os.environ.get("MINIDL_DATA", "no-such-folder")) / "mnist"
    if not folder.is_dir():
        pytest.skip("needs MNIST under $MINIDL_DATA")
    return folder


@pytest.fixture(scope="session")
def built_manual(tmp_path_factory, pytestconfig):
    """The folder that holds the manual, as MkDocs builds it."""
    folder = tmp_path_factory.mktemp("manual")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(build, cwd=pytestconfig.rootpath, check=True)
    return folder
