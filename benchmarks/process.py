"""Jobs that are timed as a whole process. Each prints one line of JSON as soon as it has its result."""

import json
import re
import runpy
import sys
import time
import timeit
from dataclasses import replace
from pathlib import Path

import numpy as np
from architectures import ARCHITECTURES, RECORDED
from arrays import synthetic, training_data
from frameworks import FRAMEWORKS
from restless import PROGRAMS
from workloads import MAIN, RECIPES


def train(framework: str, recipe_name: str, folder: str) -> dict[str, float]:
    """Read MNIST, train by the recipe and score on the test set."""
    make_trainer, recipe = FRAMEWORKS[framework].trainer_for(), RECIPES[recipe_name]
    (x, y), (x_test, y_test) = make_trainer.read_mnist(Path(folder))
    shape = (-1, *recipe.workload.shape)
    trainer = make_trainer(recipe.workload, x.reshape(shape), y, recipe)
    for _ in range(recipe.epochs):
        trainer.epoch()
    return {"accuracy": trainer.evaluate(x_test.reshape(shape), y_test)["accuracy"]}


def first_use(framework: str) -> dict[str, float]:
    """Train three kinds of network for a few steps, so that the time is nearly all start-up."""
    make_trainer = FRAMEWORKS[framework].trainer_for()
    for name in ("table", "relu-adam", "lenet"):
        workload = replace(MAIN[name], rows=4 * MAIN[name].batch, data="random")
        x, y = synthetic(workload)
        trainer = make_trainer(workload, x, y)
        trainer.epoch()
        trainer.predict(x)
    return {}


def recording(framework: str) -> dict[str, float]:
    """What a new model's first step takes beyond a warm one, once another model has loaded the kernels."""
    make_trainer, workloads, seconds = FRAMEWORKS[framework].trainer_for(), MAIN | ARCHITECTURES, {}
    for name in ("table", *RECORDED):
        workload = replace(workloads[name], rows=workloads[name].batch)
        epoch = make_trainer(workload, *training_data(workload)).epoch
        first, *later = timeit.repeat(epoch, "gc.enable()", repeat=3, number=1)
        seconds[name] = first - min(later)
    return seconds


def program(framework: str, name: str) -> dict[str, list[float]]:
    FRAMEWORKS[framework].load()
    return {"outputs": [float(np.ravel(outputs)[-1]) for outputs in PROGRAMS[name]()]}


def example(framework: str, script: str, *flags: str) -> dict[str, float]:
    """Run one of the examples as a user would."""
    FRAMEWORKS[framework].load()
    path = Path(__file__).resolve().parents[1] / "examples" / script
    sys.argv, sys.path[0] = [str(path), *flags], str(path.parent)
    runpy.run_path(str(path), run_name="__main__")
    return {}


def peak_megabytes() -> float:
    # VmHWM starts afresh with the program, whereas ru_maxrss starts from the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


if __name__ == "__main__":
    result = {job.__name__: job for job in (train, first_use, recording, program, example)}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({**result, "finished": time.time(), "megabytes": peak_megabytes()}))
