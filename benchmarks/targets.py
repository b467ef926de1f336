"""The speeds that minidl aims for, each held against what was measured."""

import math
from collections.abc import Iterable, Iterator

from frameworks import FAST, FRAMEWORKS, MINIDL, NUMPY, ONNX, TORCH
from held_out import HELD_OUT
from timing import Entry, Row, best_peer
from workloads import MAIN, MAPPED_ROWS, RECIPES

Results = dict[str, dict[str, Row]]
Target = tuple[str, float, str, float, str]  # measure, measured value, "≥" or "≤", bound, format

LEVEL = 0.9  # timings drift, so a speed within a tenth of another is level with it
TIMES, SECONDS, MEGABYTES, PERCENT = "{:.2f}×", "{:.2f} s", "{:.0f} MB", "{:.2%}"
UNMEASURED = "not measured"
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
    yield (f"{over_best}, geometric mean of the seven", geometric_mean(speedups(MAIN, FAST, None)), "≥", 2, TIMES)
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
    for recipe in RECIPES:
        row = rows.get(recipe, {})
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
    yield ("what cached kernels add to a process", figure(cached, FAST) - figure(cached, NUMPY), "≤", 1, SECONDS)


def source_network_targets(epochs: dict[str, Row], examples: dict[str, Row]) -> Iterator[Target]:
    """The times are 30 and 2.5 times under the original programs' 126 s and 3 s."""
    first, second = (examples.get(name, {}) for name in ("network 1", "network 2"))
    step = figure(epochs.get("fullbatch", {}), NUMPY)
    yield "network 1 as published, minidl NumPy: whole process", figure(first, NUMPY), "≤", 4.2, SECONDS
    yield "a full-batch step of 784-784-10, minidl NumPy", step, "≤", 1.2, SECONDS
    peak = figure(second, NUMPY, "megabytes")
    yield "network 2 as published, minidl NumPy: peak memory", peak, "≤", 700, MEGABYTES


def scale_targets(rows: dict[str, Row]) -> Iterator[Target]:
    """Ten times the rows should take about ten times as long."""
    for method in ("fit", "evaluate", "predict"):
        few, many = (figure(rows.get(f"{method}, {count:,} rows", {}), NUMPY) for count in MAPPED_ROWS)
        yield (f"time of `{method}` on ten times the memory-mapped rows, minidl NumPy", many / few, "≤", 12, TIMES)


def targets(results: Results) -> Iterator[list[str]]:
    """A table row for each target."""
    for words, value, sign, bound, style in (
        *epoch_targets(results.get("epoch", {}) | results.get("held-out", {})),
        *process_targets(results.get("process", {})),
        *predict_targets(results.get("predict", {})),
        *startup_targets(results.get("startup", {})),
        *source_network_targets(results.get("epoch", {}), results.get("examples", {})),
        *scale_targets(results.get("scale", {})),
    ):
        aim = f"{sign} {style.format(bound)}"
        if math.isnan(value):
            yield [words, aim, "", UNMEASURED]
        else:
            met = value >= bound if sign == "≥" else value <= bound
            yield [words, aim, style.format(value), "met" if met else "**missed**"]
