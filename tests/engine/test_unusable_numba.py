"""Beside a numba that cannot compile the kernels, minidl trains on NumPy and says why."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

TRAINING = """
import minidl as md
for _ in range(2):
    model = md.Sequential([md.Conv2D(2, 1), md.Flatten(), md.Dense(1)], seed=0)
    model.fit([[[[1, 0]]], [[[0, 1]]]], [1, 2], loss=md.MeanSquaredError(), optimizer=md.SGD(0.1), verbose=False)
print(md.backend())
"""
#: The source of a stand-in for numba, and what the user must be told.
BROKEN = [
    ("__version__ = '0.59.1'\nclass config: DISABLE_JIT = 0", "this is 0.59.1"),
    ("__version__ = '0.9.0rc1'\nclass config: DISABLE_JIT = 0", "this is 0.9.0rc1"),
    ("raise ImportError('Numba needs NumPy 2.0 or less.\\nGot NumPy 2.4.')", "or less. Got NumPy 2.4"),
    ("raise OSError('no libllvmlite.so')", "no libllvmlite.so"),
    ("import a_part_that_is_missing", "a_part_that_is_missing"),
    ("", "does not load"),
]


def python(code, folder, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | {"MINIDL_BACKEND": ""} | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def assert_falls_back(reason, folder, **environment):
    """It trains on NumPy with one line that says why, and refuses to once numba is asked for by name."""
    done = python(TRAINING + "import os; os.environ['MINIDL_BACKEND'] = 'numba'" + TRAINING, folder, **environment)
    assert (done.stdout, done.returncode) == ("numpy\n", 1), done.stderr
    notice, *more = done.stderr.partition("Traceback")[0].splitlines()
    assert notice.startswith("minidl: running on NumPy") and reason in notice and not more
    assert reason in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("source", "reason"), BROKEN, ids=[reason for _, reason in BROKEN])
def test_a_broken_numba(source, reason, tmp_path):
    (tmp_path / "numba.py").write_text(source)
    assert_falls_back(reason, tmp_path)


def test_a_numba_with_its_compiler_turned_off(tmp_path):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    assert_falls_back("NUMBA_DISABLE_JIT", tmp_path, NUMBA_DISABLE_JIT="1")


def test_the_installed_numba_is_used(tmp_path):
    assert python(TRAINING, tmp_path).stdout == ("numba\n" if find_spec("numba") else "numpy\n")


def test_nothing_is_said_where_numba_is_absent_or_not_wanted(tmp_path):
    (tmp_path / "numba.py").write_text("raise SystemExit('numba was imported')")
    absent = python("import sys; sys.modules['numba'] = None" + TRAINING, tmp_path)
    for done in (absent, python(TRAINING, tmp_path, MINIDL_BACKEND="numpy")):
        assert (done.stdout, done.stderr) == ("numpy\n", "")
