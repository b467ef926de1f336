"""Real MPI ranks on this machine train the model that `fit` trains alone."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import minidl as md

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


@pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")
@pytest.mark.parametrize("batch_size", [2500, 1111], ids=["even shards", "uneven shards, and an empty one"])
def test_two_ranks_match_one_process(batch_size, tmp_path):
    flags = ["--epochs", "1", "--batch-size", str(batch_size), "--save", tmp_path / "model.safetensors"]
    env = os.environ | {"MINIDL_BACKEND": "numpy", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [MPIEXEC, "-n", "2", sys.executable, "-m", "mpi4py", EXAMPLE, *flags], env=env, check=True, timeout=120
    )

    (x, y), _ = md.data.load_mnist_sample()
    order = np.random.default_rng(0).permutation(len(x))
    alone = md.Sequential([md.Flatten(), md.Dense(128), md.GELU(), md.Dense(10), md.Softmax()], seed=0)
    alone.fit(
        x[order], y[order], loss=md.CrossEntropy(), optimizer=md.Adam(0.003), batch_size=batch_size, shuffle=False
    )
    for shared, single in zip(md.load(flags[-1]).get_weights(), alone.get_weights(), strict=True):
        np.testing.assert_allclose(shared, single, rtol=0, atol=1e-5)
