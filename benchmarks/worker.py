"""What runs inside a framework's own process: set one case up, then time it whenever asked."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from arrays import loss_of, training_data
from frameworks import FRAMEWORKS
from workloads import Workload

CHECKED_ROWS = 2000


@dataclass(frozen=True)
class Case:
    """One row of a table: a method of the trainer, called on a workload."""

    workload: Workload
    method: str = "epoch"
    rows: int | None = None  # how many rows to pass, for a method that takes them
    steps: int | None = None  # how much of each row to pass, if not all
    path: Path | None = None  # for a method that reads or writes
    mapped_in: Path | None = None  # a folder, to have the rows memory-mapped from a file there
    warm_ups: int = 1


class Worker:
    """Holds the case at hand between the runner's requests."""

    def start(self, framework: str) -> None:
        self.framework, self.make_trainer = framework, FRAMEWORKS[framework].load()
        self.case: Case | None = None

    def prepare(self, case: Case) -> None:
        last, self.case = self.case, None
        if not (last and last.workload == case.workload and last.method == case.method == "predict"):
            self.make(case)
        self.case, self.call = case, self.bind(case)
        settings = getattr(self.trainer, "settings", ())
        for apply_first in settings[:1]:
            apply_first()
        for _ in range(case.warm_ups):
            self.call()
        if len(settings) > 1:
            min(settings, key=self.measure_with)()

    def make(self, case: Case) -> None:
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
        x, y = self.x[: case.rows], self.y[: case.rows]
        match case.method:
            case "predict":
                return partial(method, x[:, : case.steps])
            case "evaluate" | "train_step" | "open_loop":
                return partial(method, x, y)
            case "stream":
                count = len(x) // case.workload.batch
                return partial(method, [*zip(np.split(x, count), np.split(y, count), strict=True)])
            case "read_mnist":
                return partial(method, case.path)
            case "save" | "load":
                path = case.path / f"{self.framework}.model"
                self.trainer.train_step(x, y)  # so that the file holds the optimizer's state too
                self.trainer.save(path)
                return partial(method, path)
        return method

    def measure(self, budget: float) -> float:
        """The median time of as many calls as start within `budget` seconds."""
        times, deadline = [], time.perf_counter() + budget
        while (start := time.perf_counter()) < deadline or not times:
            self.call()
            times.append(time.perf_counter() - start)
        return median(times)

    def last_outputs(self) -> np.ndarray:
        """What a prediction gives for its last row or step, and enough before that to have a spread."""
        outputs = np.asarray(self.call())
        return outputs.reshape(-1)[-max(outputs.shape[-1], 10) :]

    def check_learning(self) -> None:
        workload = self.case.workload
        loss = loss_of(workload, self.trainer.predict(self.x[:CHECKED_ROWS]), self.y[:CHECKED_ROWS])
        if not loss < workload.goal:
            raise RuntimeError(f"did not learn: the loss is {loss:.3g}, and must be under {workload.goal}")


WORKER = Worker()


def request(method: str, *arguments: object) -> object:
    return getattr(WORKER, method)(*arguments)
