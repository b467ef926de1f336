import csv
import importlib
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from minidl.data import read_idx, write_idx
from minidl.support.threads import thread_count

joblib = pytest.importorskip("joblib")
pytest.importorskip("matplotlib")

EXAMPLES = Path(__file__).parents[2] / "examples"
GRID = "--depths 1 2 --widths 20 --rates 0.01 3 1e300 --seeds 2 --epochs 25 --batch-size 10"


@pytest.fixture
def compare(run, few_digits, tmp_path):
    """Gives what the example printed, and the rows of its CSV file."""

    def run_example(flags, data=few_digits, succeeds=True):
        output = run("compare_networks", "--data", data, "--output", "out", *flags.split(), succeeds=succeeds)
        return output, list(csv.DictReader((tmp_path / "out/comparison.csv").read_text().splitlines()))

    return run_example


def without_times(rows):
    return [row | {"seconds": None} for row in rows]


def test_table_csv_and_plot_rank_every_candidate_and_those_that_diverge_last(compare, tmp_path):
    output, rows = compare(f"{GRID} --jobs 1")
    assert [float(row["lr"]) for row in rows] == [3, 3, 0.01, 0.01, 1e300, 1e300]
    best = rows[0]
    assert float(best["val_accuracy"]) > 0.5 and float(best["spread"]) > 0 and float(best["seconds"]) > 0
    assert f"{float(best['val_accuracy']):.2%}" in output
    assert f"Winner: depth {best['depth']}, width 20, learning rate 3\n" in output
    assert output.count("test set") == 1
    assert (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert [(row["diverged"], row["val_accuracy"]) for row in rows[-2:]] == [("2", "")] * 2
    assert output.count("diverged with 2 of 2 seeds") == 2


def test_there_is_no_winner_if_all_diverge(compare, capsys):
    error, rows = compare("--depths 1 --widths 5 --rates 1e300 --seeds 1 --jobs 1", succeeds=False)
    assert len(rows) == 1 and "no winner" in error and "test set" not in capsys.readouterr().out


def test_the_test_set_has_no_say_in_the_ranking(compare, few_digits, tmp_path):
    labels = shutil.copytree(few_digits, tmp_path / "wrong") / "t10k-labels-idx1-ubyte"
    write_idx(labels, (read_idx(labels) + 1) % 10)
    flags = "--depths 1 --widths 10 20 --rates 3 --seeds 1 --batch-size 10 --jobs 1"
    (output, rows), (other_output, other_rows) = compare(flags), compare(flags, labels.parent)
    assert without_times(rows) == without_times(other_rows)
    assert output.splitlines()[-2] != other_output.splitlines()[-2]


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(compare):
    assert without_times(compare(f"{GRID} --jobs 2")[1]) == without_times(compare(f"{GRID} --jobs 1")[1])


@pytest.mark.slow
def test_each_local_worker_has_one_thread_whatever_the_environment_asks(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "8")
    with importlib.import_module("compare_networks").workers(Namespace(scheduler=None, jobs=2), []):
        assert joblib.Parallel()(joblib.delayed(thread_count)() for _ in range(4)) == [1] * 4


@pytest.mark.slow
def test_a_dask_cluster_without_the_examples_or_the_data_gives_the_same_results(
    compare, few_digits, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    _, expected = compare(f"{GRID} --jobs 1")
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
        flags = ["--data", few_digits, *GRID.split(), "--scheduler", cluster.scheduler_address]
        subprocess.run([sys.executable, EXAMPLES / "compare_networks.py", *flags], check=True, timeout=300)
        tasks_done = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert list(client.run(thread_count).values()) == [1, 1]
    rows = csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines())
    assert without_times(rows) == without_times(expected)
    assert len(tasks_done) == 2 and min(tasks_done.values()) > 0
