"""Turns timings into Markdown tables."""

import math
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from frameworks import FAST, FRAMEWORKS, NUMPY, TORCH
from held_out import HELD_OUT
from targets import UNMEASURED, Results, geometric_mean, speedup, targets
from threadpoolctl import threadpool_info
from timing import Entry, Row
from workloads import EXAMPLES, MAIN, RECIPES, Workload

TITLES = {
    "epoch": "Warm epoch",
    "held-out": "Warm epoch, held-out workloads",
    "late": "Early and late epochs",
    "predict": "Predicting with 784-256-128-10",
    "layers": "Layers: 40 steps of a model that is little else",
    "methods": "Other methods",
    "process": "Whole process, from starting Python to the test score",
    "examples": "The examples, as whole processes",
    "scale": "Memory-mapped rows",
    "startup": "Start-up",
}
# The columns of ratios in a section: whose speed, over whose. None is the fastest peer in the row.
OVER_BEST = [(FAST, None), (NUMPY, None)]
OVER_TORCH = [(FAST, TORCH), (NUMPY, TORCH)]
RATIOS = {
    "epoch": OVER_BEST + OVER_TORCH,
    "held-out": OVER_BEST + OVER_TORCH,
    "predict": OVER_BEST + OVER_TORCH,
    "layers": OVER_TORCH,
    "methods": OVER_TORCH,
}


def table(header: list[str], rows: Iterable[list[str]], text_columns: int = 1) -> str:
    """A table that is aligned in a terminal too, with figures to the right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    is_text = [index < text_columns for index in range(len(header))]
    lines.insert(1, [("" if text else ":").rjust(n, "-") for n, text in zip(widths, is_text, strict=True)])
    padded = (
        [cell.ljust(n) if text else cell.rjust(n) for cell, n, text in zip(line, widths, is_text, strict=True)]
        for line in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def duration(value: float) -> str:
    if math.isnan(value):
        return ""
    scale, unit = (1, "s") if value >= 0.9995 else (1e3, "ms") if value >= 0.9995e-3 else (1e6, "µs")
    return f"{value * scale:#.3g}".rstrip(".") + f" {unit}"


def ratio(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}×"


def label(name: str | None) -> str:
    return FRAMEWORKS[name].label if name else "best peer"


def cell(entry: Entry) -> str:
    return entry.note or duration(entry.value())


def time_table(rows: dict[str, Row]) -> str:
    names, lines = list(next(iter(rows.values()))), []
    for title, row in rows.items():
        best = min((entry.value() for entry in row.values() if entry.value() > 0), default=None)
        lines.append([title, *(f"**{cell(e)}**" if e.value() == best else cell(e) for e in row.values())])
    return table(["time", *map(label, names)], lines)


def ratio_table(rows: dict[str, Row], pairs: list[tuple[str, str | None]], with_mean: bool) -> str:
    pairs = [pair for pair in pairs if any(speedup(row, *pair) > 0 for row in rows.values())]
    lines = {title: [speedup(row, *pair) for pair in pairs] for title, row in rows.items()}
    if with_mean and len(lines) > 1:
        lines["**geometric mean**"] = [geometric_mean(column) for column in zip(*lines.values(), strict=True)]
    header = ["speed", *(f"{label(name)} over {label(other)}" for name, other in pairs)]
    return table(header, ([title, *map(ratio, values)] for title, values in lines.items())) if pairs else ""


def process_table(rows: dict[str, Row]) -> str:
    lines = []
    for recipe, row in rows.items():
        for name, entry in row.items():
            figures = [f"{entry.value('megabytes'):.0f} MB", f"{entry.value('accuracy'):.2%}"]
            figures = ["", ""] if entry.note else figures
            lines.append([recipe, label(name), str(RECIPES[recipe].epochs), cell(entry), *figures])
    return table(["recipe", "framework", "epochs", "time", "peak memory", "accuracy"], lines, text_columns=2)


def examples_table(rows: dict[str, Row]) -> str:
    lines = (
        [f"`{EXAMPLES[title]}`", label(name), cell(entry), entry.note or f"{entry.value('megabytes'):.0f} MB"]
        for title, row in rows.items()
        for name, entry in row.items()
    )
    return table(["command", "back end", "time", "peak memory"], lines, text_columns=2)


def startup_table(rows: dict[str, Row]) -> str:
    lines = [[f"`import {name}`", cell(entry)] for name, entry in rows["import"].items()]
    for cache, words in (("empty cache", ", compiling its kernels"), ("cached", "")):
        for name, entry in rows[cache].items():
            lines.append([f"a process that takes four steps of three networks: {label(name)}{words}", cell(entry)])
    return table(["", "time"], lines)


def describe(workload: Workload) -> list[str]:
    parts = ["×".join(map(str, workload.shape))]
    for name, *arguments in workload.layers:
        if name == "Conv2D":
            filters, size, stride, padding = arguments
            parts.append(f"conv {filters}@{size}×{size}" + f" stride {stride}" * (stride > 1))
            parts[-1] += " same" * (padding == "same")
        elif name in ("Dense", "MaxPool2D"):
            parts.append(str(arguments[0]) if name == "Dense" else "pool")
    activation = next(name for name, *_ in workload.layers if name in ("ReLU", "Sigmoid", "Tanh"))
    training = f"{workload.loss}, {workload.optimizer}" + " with momentum" * (workload.momentum > 0)
    return [f"{', '.join(parts)}; {activation}", training, workload.data, f"{workload.rows:,}", f"{workload.batch:,}"]


def machine_table(rounds: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.split(": ")[1] for line in lines if "model name" in line), platform.processor())
    blas = [
        f"{pool['internal_api']} {pool['version']}, {pool.get('architecture', 'default')} kernel"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    packages = dict.fromkeys(["minidl", "numpy"])
    packages |= dict.fromkeys(name for each in FRAMEWORKS.values() if each.installed for name in each.packages)
    versions = (f"{name} {version(name.replace('sklearn', 'scikit-learn'))}" for name in packages)
    rows = [
        ["processor", f"{processor}, {os.cpu_count()} cores, {platform.machine()}"],
        ["system", f"{platform.system()}, Python {platform.python_version()}"],
        ["NumPy's BLAS", "; ".join(blas)],
        ["versions", ", ".join(versions)],
        ["rounds", f"{rounds}, alternating; figures are medians"],
    ]
    return table(["", "measured with"], rows, text_columns=2)


def markdown(results: Results, rounds: int, all_targets: bool) -> str:
    blocks = []
    if rows := [row for row in targets(results) if all_targets or row[-1] != UNMEASURED]:
        blocks += ["## Targets", table(["measure", "target", "measured", "result"], rows, text_columns=2)]
    for section, rows in results.items():
        draw = {"process": process_table, "examples": examples_table, "startup": startup_table}.get(section, time_table)
        blocks += [f"## {TITLES[section]}", draw(rows)]
        blocks.append(ratio_table(rows, RATIOS.get(section, []), with_mean=section != "predict"))

    timed = [*results.get("epoch", {}), *results.get("held-out", {})]
    workloads = {name: (MAIN | HELD_OUT)[name] for name in timed}
    workloads |= {name: RECIPES[name].workload for name in results.get("process", {})}
    if workloads:
        header = ["workload", "network", "training", "data", "rows", "batch"]
        lines = ([name, *describe(workload)] for name, workload in workloads.items())
        blocks += ["## Workloads", table(header, lines, text_columns=4)]
    blocks += ["## Machine", machine_table(rounds)]
    return "\n\n".join(filter(None, blocks)) + "\n"
