import csv
import importlib
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

from minidl.data import load_mnist_sample, write_idx
from minidl.support.threads import thread_count

joblib = pytest.importorskip("joblib")
pytest.importorskip("matplotlib")

EXAMPLES = Path(__file__).parents[2] / "examples"
GRID = "--depths 1 2 --widths 20 --rates 0.01 3 1e300 --seeds 2 --epochs 3 --batch-size 20"


def write_data(folder, wrong_test_labels=False):
    for name, (x, y) in zip(("train", "t10k"), load_mnist_sample(), strict=True):
        labels = (y + 1) % 10 if wrong_test_labels and name == "t10k" else y
        write_idx(folder / f"{name}-images-idx3-ubyte", (x[:3000, ..., 0] * 255).round().astype(np.uint8))
        write_idx(folder / f"{name}-labels-idx1-ubyte", labels[:3000].astype(np.uint8))


def run(folder, flags):
    """The finished process, and the rows of its CSV file."""
    command = [sys.executable, EXAMPLES / "compare_networks.py", "--data", ".", "--output", "out"]
    result = subprocess.run([*command, *flags.split()], cwd=folder, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in result.stderr, result.stderr
    return result, list(csv.DictReader((folder / "out/comparison.csv").read_text().splitlines()))


def without_times(rows):
    return [row | {"seconds": None} for row in rows]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    write_data(folder)
    return folder, *run(folder, f"{GRID} --jobs 2")


def test_table_csv_and_plot_rank_every_candidate(local):
    folder, result, rows = local
    assert result.returncode == 0
    assert [float(row["lr"]) for row in rows] == [3, 3, 0.01, 0.01, 1e300, 1e300]
    best = rows[0]
    assert float(best["val_accuracy"]) > 0.6 and float(best["spread"]) > 0 and float(best["seconds"]) > 0
    assert f"{float(best['val_accuracy']):.2%}" in result.stdout
    assert f"Winner: depth {best['depth']}, width 20, learning rate 3\n" in result.stdout
    assert result.stdout.count("test set") == 1
    assert (folder / "out/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_a_diverging_candidate_is_a_row(local):
    _, result, rows = local
    assert [(row["diverged"], row["val_accuracy"]) for row in rows[-2:]] == [("2", "")] * 2
    assert result.stdout.count("diverged with 2 of 2 seeds") == 2


def test_there_is_no_winner_if_all_diverge(tmp_path):
    write_data(tmp_path)
    result, rows = run(tmp_path, "--depths 1 --widths 5 --rates 1e300 --seeds 1 --jobs 1")
    assert (result.returncode, len(rows)) == (1, 1)
    assert "no winner" in result.stderr and "test set" not in result.stdout


def test_the_test_set_has_no_say_in_the_ranking(local, tmp_path):
    write_data(tmp_path, wrong_test_labels=True)
    result, rows = run(tmp_path, f"{GRID} --jobs 1")
    assert without_times(rows) == without_times(local[2])
    assert result.stdout.splitlines()[-2] != local[1].stdout.splitlines()[-2]


def test_each_local_worker_has_one_thread_whatever_the_environment_asks(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "8")
    with importlib.import_module("compare_networks").workers(Namespace(scheduler=None, jobs=2), []):
        assert joblib.Parallel()(joblib.delayed(thread_count)() for _ in range(4)) == [1] * 4


def test_a_dask_cluster_without_the_examples_or_the_data_gives_the_same_results(local, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    write_data(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if Path(path) != EXAMPLES])
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},  # also serves plain HTTP
        local_directory=tmp_path / "workers",
    )
    with cluster, distributed.Client(cluster) as client:
        assert not any(client.run(importlib.util.find_spec, "common").values())
        result, rows = run(tmp_path, f"{GRID} --scheduler {cluster.scheduler_address}")
        tasks_done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert list(client.run(thread_count).values()) == [1, 1]
    assert result.returncode == 0
    assert without_times(rows) == without_times(local[2])
    assert len(tasks_done) == 2 and min(tasks_done.values()) > 0
