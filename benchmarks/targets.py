"""The speeds that minidl aims for, each held against what was measured."""

import math
from collections.abc import Iterable, Iterator

from frameworks import FAST, FRAMEWORKS, MINIDL, NUMPY, ONNX, TORCH
from held_out import HELD_OUT
from timing import Entry, Row, best_peer
from workloads import MAIN, RECIPES

Results = dict[str, dict[str, Row]]
Target = tuple[str, float, str, float, str]  # measure, measured value, "≥" or "≤", bound, format

LEVEL = 0.9  # timings drift, so a speed within a tenth of another is level with it
TIMES, SECONDS, MEGABYTES, PERCENT = "{:.2f}×", "{:.2f} s", "{:.0f} MB", "{:.2%}"
CONVOLUTIONAL = ("lenet", "cnn32")
DENSE = [name for name in MAIN if name not in CONVOLUTIONAL]


def figure(row: Row, name: str, which: str = "seconds") -> float:
    return row.get(name, Entry()).value(which)


def speedup(row: Row, name: str, other: str | None) -> float:
    """The speed of `name` over that of `other` (None is the best peer), or NaN if either is missing."""
    return (figure(row, other) if other else best_peer(row)) / figure(row, name)


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))


def epoch_targets(rows: dict[str, Row]) -> Iterator[Target]:
    def speedups(workloads: Iterable[str], name: str, other: str | None) -> list[float]:
        return [speedup(rows.get(workload, {}), name, other) for workload in workloads]

    def worst(workloads: Iterable[str], name: str, other: str | None) -> tuple[str, float]:
        pairs = zip(workloads, speedups(workloads, name, other), strict=True)
        return min(pairs, key=lambda pair: -1 if math.isnan(pair[1]) else pair[1])

    over_best, over_torch = "minidl fast over the best peer", "minidl NumPy over PyTorch"
    yield (
        f"{over_best}, geometric mean of the seven",
        geometric_mean(speedups(MAIN, FAST, None)),
        "≥",
        2,
        TIMES,
    )
    for name, value in zip(CONVOLUTIONAL, speedups(CONVOLUTIONAL, FAST, None), strict=True):
        yield f"{over_best}, {name}", value, "≥", 2.5, TIMES
    for words, other in ((over_best, None), ("minidl fast over minidl NumPy", NUMPY)):
        name, value = worst(MAIN | HELD_OUT, FAST, other)
        yield f"{words}, worst of all workloads ({name})", value, "≥", 1, TIMES
    for words, group, bound in (("the seven", MAIN, LEVEL), ("the five dense", DENSE, 1)):
        mean = geometric_mean(speedups(group, NUMPY, TORCH))
        yield f"{over_torch}, geometric mean of {words}", mean, "≥", 2, TIMES
        name, value = worst(group, NUMPY, TORCH)
        yield f"{over_torch}, worst of {words} ({name})", value, "≥", bound, TIMES
    name, value = worst(CONVOLUTIONAL, NUMPY, TORCH)
    yield f"{over_torch}, worse of lenet and cnn32 ({name})", value, "≥", 0.8, TIMES


def process_targets(rows: dict[str, Row]) -> Iterator[Target]:
    for recipe, row in rows.items():
        for name in MINIDL:
            words = f"whole process, {recipe}, {FRAMEWORKS[name].label}"
            yield f"{words}: accuracy", figure(row, name, "accuracy"), "≥", RECIPES[recipe].accuracy, PERCENT
            for noun, which in (("time", "seconds"), ("peak memory", "megabytes")):
                share = figure(row, name, which) / figure(row, TORCH, which)
                yield f"{words}: {noun} over PyTorch's", share, "≤", 0.5, TIMES


def predict_targets(rows: dict[str, Row]) -> Iterator[Target]:
    for size, peer, bound in (("1 row", ONNX, LEVEL), ("10,000 rows", TORCH, 1)):
        for name in MINIDL:
            words = f"{FRAMEWORKS[name].label} over {FRAMEWORKS[peer].label}, `predict` for {size}"
            yield words, speedup(rows.get(size, {}), name, peer), "≥", bound, TIMES


def startup_targets(rows: dict[str, Row]) -> Iterator[Target]:
    imports, empty, cached = (rows.get(name, {}) for name in ("import", "empty cache", "cached"))
    yield "time of `import minidl` over `import numpy`", speedup(imports, "numpy", "minidl"), "≤", 1.5, TIMES
    yield "compiling the kernels, once", figure(empty, FAST) - figure(cached, FAST), "≤", 20, SECONDS
    yield (
        "what cached kernels add to a process",
        figure(cached, FAST) - figure(cached, NUMPY),
        "≤",
        1,
        SECONDS,
    )


def targets(results: Results) -> Iterator[list[str]]:
    """A table row for each target whose figures were all measured."""
    for words, value, sign, bound, style in (
        *epoch_targets(results.get("epoch", {}) | results.get("held-out", {})),
        *process_targets(results.get("process", {})),
        *predict_targets(results.get("predict", {})),
        *startup_targets(results.get("startup", {})),
    ):
        if not math.isnan(value):
            met = value >= bound if sign == "≥" else value <= bound
            yield [
                words,
                f"{sign} {style.format(bound)}",
                style.format(value),
                "met" if met else "**missed**",
            ]
