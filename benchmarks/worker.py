"""What runs inside a framework's own process: set one case up, then time it whenever asked."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from arrays import batches, loss_of, training_data
from frameworks import FRAMEWORKS
from process import peak_megabytes
from workloads import Llama, Workload

CHECKED_ROWS = 2000
SHORT = 64  # steps of a sequence
COMPARED_STEPS = 10  # of rivals, whose rounding errors grow until no two runs are alike


@dataclass(frozen=True)
class Case:
    """One row of a table: a method of the trainer, called on a workload."""

    workload: Workload | Llama
    method: str = "epoch"
    rows: int | None = None  # how many rows to pass, for a method that takes them
    steps: int | None = None  # how much of each row to pass, if not all
    path: Path | None = None  # for a method that reads or writes
    mapped_in: Path | None = None  # a folder, to have the rows memory-mapped from a file there
    warm_ups: int = 1


class Worker:
    """Holds the case at hand between the runner's requests."""

    def start(self, framework: str) -> None:
        self.framework = framework
        FRAMEWORKS[framework].load()
        self.case: Case | None = None

    def prepare(self, case: Case) -> np.ndarray | None:
        """Warm the case up, and return what the others' first call must give too, if anything."""
        last, self.case = self.case, None
        if not (last and last.workload == case.workload and last.method == case.method == "predict"):
            self.make(case)
        self.case, self.call = case, self.bind(case)
        settings = getattr(self.trainer, "settings", ())
        for apply_first in settings[:1]:
            apply_first()
        first = self.call()
        for _ in range(case.warm_ups - 1):
            self.call()
        if len(settings) > 1:
            min(settings, key=self.measure_with)()
        match case.method:
            case "predict" | "write":  # the last row or step, and enough before that to have a spread
                return first.reshape(-1)[-max(first.shape[-1], 10) :]
            case "compete":
                return np.array(first[:COMPARED_STEPS])
        return None

    def make(self, case: Case) -> None:
        self.make_trainer = FRAMEWORKS[self.framework].trainer_for(case.method)
        self.x, self.y = training_data(case.workload)
        if case.mapped_in:
            path = case.mapped_in / f"{self.framework}-{case.method}-{len(self.x)}.npy"
            np.save(path, self.x)
            self.x = np.load(path, mmap_mode="r")
        self.trainer = self.make_trainer(case.workload, self.x, self.y)

    def measure_with(self, apply_setting: Callable[[], None]) -> float:
        apply_setting()
        return self.measure(budget=0.05)

    def bind(self, case: Case) -> Callable[[], object]:
        method = getattr(self.trainer, case.method)
        if case.method in ("epoch", "write"):
            return method
        x, y = self.x[: case.rows], self.y[: case.rows]
        match case.method:
            case "predict":
                return partial(method, x[:, : case.steps])
            case "evaluate" | "train_step" | "open_loop":
                return partial(method, x, y)
            case "stream" | "first_epoch" | "compete":
                return partial(method, batches(case.workload, x, y))
            case "read_mnist":
                return partial(method, case.path)
            case "save" | "load":
                path = case.path / f"{self.framework}.model"
                self.trainer.train_step(x, y)  # so that the file holds the optimizer's state too
                self.trainer.save(path)
                return partial(method, path)

    def measure(self, budget: float) -> float:
        """The median time of as many calls as start within `budget` seconds."""
        times, deadline = [], time.perf_counter() + budget
        while time.perf_counter() < deadline or not times:
            if self.case.method == "first_epoch":
                self.trainer = self.make_trainer(self.case.workload, self.x, self.y)
                self.call = self.bind(self.case)
            start = time.perf_counter()
            self.call()
            times.append(time.perf_counter() - start)
        return median(times)

    def memory_for_a_step(self, workload: Workload) -> float:
        """By how many megabytes a first step raises the peak, once a short one has loaded all the code. Linux only."""
        self.make(Case(workload))
        self.trainer.train_step(self.x[:, :SHORT], self.y)
        Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to what is held now
        before = peak_megabytes()
        self.trainer.train_step(self.x, self.y)
        return peak_megabytes() - before

    def count_flops(self) -> float:
        return self.trainer.flops_per_row() * self.case.workload.rows

    def check_learning(self) -> None:
        workload = self.case.workload
        loss = loss_of(workload, self.trainer.predict(self.x[:CHECKED_ROWS]), self.y[:CHECKED_ROWS])
        if not loss < workload.goal:
            raise RuntimeError(f"did not learn: the loss is {loss:.3g}, and must be under {workload.goal}")


WORKER = Worker()


def request(method: str, *arguments: object) -> object:
    return getattr(WORKER, method)(*arguments)
