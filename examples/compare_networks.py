"""Compare relatives of network 1 by depth, width and learning rate.

Each candidate has sigmoids, N(0, 1) weights, the quadratic cost and plain SGD. It is trained once for each
seed and scored on the last sixth of the training set. Only the winner ever sees the test set.
Needs joblib and matplotlib, and for --scheduler also dask[distributed].
"""

import argparse
import contextlib
import csv
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import load_digits, positive, rate, score
from tqdm import tqdm

from minidl import SGD, Dense, DivergenceError, Flatten, QuadraticCost, Sequential, Sigmoid
from minidl.data import one_hot
from minidl.metrics import accuracy
from minidl.support.extras import require


class Trial(NamedTuple):
    """One training run. If it diverged, it has no model and its figures are NaN."""

    accuracy: float
    seconds: float
    model: Sequential | None


@dataclass
class Candidate:
    """`depth` hidden layers of `width` units each, and how they did with each seed."""

    depth: int
    width: int
    lr: float
    trials: list[Trial]

    @property
    def accuracy(self) -> float:
        return float(np.mean([trial.accuracy for trial in self.trials]))

    @property
    def spread(self) -> float:
        return float(np.std([trial.accuracy for trial in self.trials]))

    @property
    def seconds(self) -> float:
        return float(np.mean([trial.seconds for trial in self.trials]))

    @property
    def diverged(self) -> int:
        return sum(trial.model is None for trial in self.trials)


def train(
    depth: int, width: int, lr: float, seed: int, flags: argparse.Namespace, x: np.ndarray, y: np.ndarray
) -> Trial:
    """Train and validate one network. A Dask worker is sent this function, so it uses nothing of `common`."""
    layers = [Flatten()]
    for units in [width] * depth + [10]:
        layers += [Dense(units, weight_init="normal", bias_init="normal"), Sigmoid()]
    model = Sequential(layers, input_shape=x.shape[1:], seed=seed, loss=QuadraticCost(), optimizer=SGD(lr))
    cut, size, targets = len(x) * 5 // 6, flags.batch_size, one_hot(y, 10)
    try:
        model.copy().train_step(x[:size], targets[:size])  # so that a worker's start-up is not timed
        started = time.perf_counter()
        model.fit(x[:cut], targets[:cut], epochs=flags.epochs, batch_size=size, verbose=False)
    except DivergenceError:
        return Trial(np.nan, np.nan, None)
    seconds = time.perf_counter() - started
    outputs = model.predict(x[cut:])
    if not np.isfinite(outputs).all():  # finite weights can still be large enough to overflow
        return Trial(np.nan, np.nan, None)
    return Trial(accuracy(y[cut:], outputs), seconds, model)


@contextlib.contextmanager
def workers(flags: argparse.Namespace, arrays: list[np.ndarray]) -> Iterator[None]:
    """Point joblib at this machine's cores or at a Dask cluster. Each worker gets the arrays once."""
    joblib = require("joblib", "joblib")
    if flags.scheduler:
        client = require("distributed", "dask[distributed]").Client(flags.scheduler, timeout=10)
        with client, joblib.parallel_config("dask", n_jobs=-1, scatter=arrays):
            yield
    else:
        # minidl uses as many threads as BLAS does, so this leaves one thread to each process.
        with joblib.parallel_config("loky", n_jobs=flags.jobs or -1, inner_max_num_threads=1):
            yield


def compare(flags: argparse.Namespace, x: np.ndarray, y: np.ndarray) -> list[Candidate]:
    """Every candidate with its trials, the most accurate first and those that diverged last."""
    joblib = require("joblib", "joblib")
    grid = list(product(*(sorted(set(values)) for values in (flags.depths, flags.widths, flags.rates))))
    seeds = range(flags.seeds)
    tasks = [joblib.delayed(train)(*settings, seed, flags, x, y) for settings in grid for seed in seeds]
    with workers(flags, [x, y]):
        results = joblib.Parallel(return_as="generator", batch_size=1)(tasks)
        trials = iter(list(tqdm(results, total=len(tasks), unit="network", disable=None)))
    candidates = [Candidate(*settings, [next(trials) for _ in seeds]) for settings in grid]
    return sorted(candidates, key=lambda each: (each.diverged, 0 if each.diverged else -each.accuracy))


def print_table(candidates: list[Candidate]) -> None:
    print(f"\n{'depth':>5} {'width':>6} {'rate':>7} {'accuracy':>9} {'spread':>7} {'seconds':>8}")
    for each in candidates:
        figures = f"{each.accuracy:9.2%} {each.spread:7.2%} {each.seconds:8.2f}"
        failure = f" diverged with {each.diverged} of {len(each.trials)} seeds"
        print(f"{each.depth:5} {each.width:6} {each.lr:7g} {failure if each.diverged else figures}")


def write_csv(candidates: list[Candidate], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["depth", "width", "lr", "seeds", "diverged", "val_accuracy", "spread", "seconds"])
        for each in candidates:
            figures = ["" if each.diverged else f"{v:.5f}" for v in (each.accuracy, each.spread, each.seconds)]
            writer.writerow([each.depth, each.width, each.lr, len(each.trials), each.diverged, *figures])


def draw(candidates: list[Candidate], title: str, path: Path) -> None:
    """A column for each learning rate, with accuracy above and time below, by width and depth."""
    from matplotlib.figure import Figure

    depths, widths, rates = (sorted({getattr(c, name) for c in candidates}) for name in ("depth", "width", "lr"))
    found = {(each.depth, each.width, each.lr): each for each in candidates}
    figure = Figure(figsize=(max(3.4 * len(rates), 7), 6.5), layout="constrained")
    panels = figure.subplots(2, len(rates), sharex=True, sharey="row", squeeze=False, height_ratios=[2, 1])
    for lr, (top, bottom) in zip(rates, panels.T, strict=True):
        for depth in depths:
            line = [found[depth, width, lr] for width in widths]
            means, spreads = 100 * np.transpose([(each.accuracy, each.spread) for each in line])
            top.errorbar(range(len(line)), means, spreads, marker="o", capsize=3, label=f"depth {depth}")
            bottom.plot([each.seconds for each in line], marker="o")
        failed = sum(each.lr == lr and each.diverged > 0 for each in candidates)
        top.set_title(f"learning rate {lr:g}" + (f" ({failed} diverged)" if failed else ""))
        bottom.set(xticks=range(len(widths)), xticklabels=widths, xlabel="width")
        top.grid(alpha=0.3)
        bottom.grid(alpha=0.3)
    panels[0, 0].set(ylabel="validation accuracy, %")
    panels[1, 0].set(ylabel="seconds to train", ylim=(0, None))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(depths))
    figure.suptitle(title)
    figure.savefig(path)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with the data; by default it is downloaded once")
    parser.add_argument("--depths", type=positive, nargs="+", default=[1, 2, 3], help="hidden layers")
    parser.add_argument("--widths", type=positive, nargs="+", default=[10, 30, 100], help="units in each")
    parser.add_argument("--rates", type=rate, nargs="+", default=[0.3, 3.0, 10.0], help="learning rates")
    parser.add_argument("--seeds", type=positive, default=3, help="how many times to train each candidate")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch-size", type=positive, default=100)
    parser.add_argument("--output", type=Path, default=Path(), metavar="FOLDER", help="for the CSV and plot")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--jobs", type=positive, help="processes to train in; by default one for each core")
    where.add_argument("--scheduler", metavar="ADDRESS", help="a Dask cluster whose workers have minidl")
    parser.set_defaults(dtype="float32", validate=False)
    return parser.parse_args()


def main() -> None:
    flags = parse_flags()
    require("matplotlib", "matplotlib")  # now, so that a missing package costs no training time
    flags.output.mkdir(parents=True, exist_ok=True)
    digits = load_digits(flags)
    source = digits.name.removesuffix(" test set")
    title = f"{source} validation set: mean and standard deviation of {flags.seeds} seeds"
    candidates = compare(flags, digits.x, digits.y)
    print(title)
    print_table(candidates)
    winner = candidates[0]
    if not winner.diverged:
        best = max(winner.trials, key=lambda trial: trial.accuracy)
        print(f"\nWinner: depth {winner.depth}, width {winner.width}, learning rate {winner.lr:g}")
        print(f"Its best seed, on the {digits.name}: {score(best.model, digits.x_test, digits.y_test)}")
    write_csv(candidates, flags.output / "comparison.csv")
    draw(candidates, title, flags.output / "comparison.png")
    print(f"Saved {flags.output / 'comparison.csv'} and {flags.output / 'comparison.png'}")
    if winner.diverged:
        raise SystemExit("Every candidate diverged, so there is no winner. Try lower --rates.")


if __name__ == "__main__":
    try:
        main()
    except (ImportError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
