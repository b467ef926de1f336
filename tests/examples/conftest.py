import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    """Runs an example with no data set at hand, and with every download sent to a port that refuses it."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, so nothing else can take it, and never listening
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"http_proxy": proxy, "https_proxy": proxy}
        env |= {"MINIDL_DATA": str(tmp_path / "no-data"), "MINIDL_BACKEND": "numpy"}

        def run_example(name, *flags, succeeds=True):
            command = [sys.executable, EXAMPLES / f"{name}.py", *flags]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
            assert (done.returncode == 0) == succeeds, done.stderr
            assert "Traceback" not in done.stderr and "Warning" not in done.stderr
            return done.stdout if succeeds else done.stderr

        yield run_example


@pytest.fixture
def imported(monkeypatch):
    """Imports an example by its name."""
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module
