"""Turns timings into Markdown tables."""

import math
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from operator import truediv
from pathlib import Path
from statistics import geometric_mean

from architectures import ARCHITECTURES, RECORDED
from changing import CHANGING
from drawn import CHANGING_DRAWN, DRAWN
from frameworks import FAST, FRAMEWORKS, NUMPY, TORCH
from threadpoolctl import threadpool_info
from timing import Entry, Row, best_peer
from workloads import EXAMPLES, MAIN, RECIPES, Layer, Llama, Workload

import minidl

HEADING = """# Benchmark tables

[Benchmarks](../benchmarks.md) has the method. Each section is one run and names its hardware and versions, so compare
figures only within a section. A figure is the median over rounds, and ± is half of their range. After a ratio of
medians come the least and the greatest ratio in any one round, which need not lie on both sides of it."""
TITLES = {
    "architectures": "Warm epoch, eight architectures",
    "drawn": "Warm epoch, held-out shapes drawn at random",
    "epoch": "Warm epoch, dense and convolutional networks",
    "changing": "Jobs that do not stand still",
    "changing-drawn": "Jobs that do not stand still, at held-out sizes drawn at random",
    "predict": "Predicting with 784-256-128-10",
    "pretrained": "Predicting with GPT-2 and ResNet-18",
    "layers": "Layers: 40 steps of a model that is little else",
    "methods": "Other methods",
    "scale": "Many memory-mapped rows, and late epochs",
    "attention": "A step of causal attention, of width 64 with 4 heads",
    "programs": "Programs that seldom repeat themselves, as whole processes",
    "process": "Whole process, from starting Python to the test score",
    "examples": "The examples, as whole processes",
    "startup": "Start-up",
}
EPOCHS = {"architectures": ARCHITECTURES, "drawn": DRAWN, "epoch": MAIN}
EPOCHS |= {"changing": CHANGING, "changing-drawn": CHANGING_DRAWN}
WORKLOADS = EPOCHS | {"process": {name: recipe.workload for name, recipe in RECIPES.items()}}
CHARTED = "epoch"
VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
# The columns of ratios in a section: whose speed, over whose. None is the fastest peer in the row.
OVER_TORCH = [(FAST, TORCH), (NUMPY, TORCH)]
RATIOS = dict.fromkeys([*EPOCHS, "predict", "pretrained"], ((FAST, None), *OVER_TORCH))
RATIOS |= dict.fromkeys(["layers", "methods"], OVER_TORCH)
RATIOS |= dict.fromkeys(["changing", "changing-drawn"], ((FAST, None), (NUMPY, None)))
AVERAGED = [*EPOCHS, "layers"]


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


def with_range(text: str, rounds: Sequence[float], form: str) -> str:
    return f"{text} ({min(rounds):{form}} to {max(rounds):{form}})" if len(rounds) > 1 else text


def ratio(pairs: list[tuple[Entry, Entry]]) -> str:
    """The speed of the first of each pair over that of the second, as a geometric mean, if all have figures."""
    if not all(ours.values() and theirs.values() for ours, theirs in pairs):
        return ""
    mean = geometric_mean(theirs.value() / ours.value() for ours, theirs in pairs)
    by_pair = (map(truediv, theirs.values(), ours.values(), strict=False) for ours, theirs in pairs)
    return with_range(f"{mean:.2f}×", [*map(geometric_mean, zip(*by_pair, strict=False))], ".2f")


def label(name: str | None) -> str:
    return FRAMEWORKS[name].label if name else "best peer"


def cell(entry: Entry) -> str:
    times = entry.values()
    spread = f" ±{(max(times) - min(times)) / 2 / entry.value():.0%}" if len(times) > 1 else ""
    return entry.note or duration(entry.value()) + spread


def entries(row: Row, name: str, other: str | None) -> tuple[Entry, Entry]:
    """None is the best peer."""
    return row.get(name, Entry()), row.get(other, Entry()) if other else best_peer(row)


def time_table(rows: dict[str, Row], pairs: Iterable[tuple[str, str | None]], with_mean: bool) -> str:
    """Each row's times, with the best in bold, and then these ratios of speeds."""
    pairs = [pair for pair in pairs if any(ratio([entries(row, *pair)]) for row in rows.values())]
    names, lines = list(next(iter(rows.values()))), []
    for title, row in rows.items():
        best = min((entry.value() for entry in row.values() if entry.value() > 0), default=None)
        times = (f"**{cell(entry)}**" if entry.value() == best else cell(entry) for entry in row.values())
        lines.append([title, *times, *(ratio([entries(row, *pair)]) for pair in pairs)])
    if with_mean and pairs and len(rows) > 1:
        means = (ratio([entries(row, *pair) for row in rows.values()]) for pair in pairs)
        lines.append(["**geometric mean**", *[""] * len(names), *means])
    ratios = (f"{label(name).removeprefix('minidl ')} over {label(other)}" for name, other in pairs)
    return table(["", *map(label, names), *ratios], lines)


def peak_table(rows: dict[str, Row]) -> str:
    """How near `fast` comes to doing nothing but its products, at the speed of a large one."""
    lines = []
    for title, row in rows.items():
        if (entry := row.get(FAST, Entry())).values("peak"):
            peaks = [peak / 1e9 for peak in entry.values("peak")]
            peak = with_range(f"{entry.value('peak') / 1e9:.0f}", peaks, ".0f")
            share = with_range(f"{entry.value('share'):.0%}", entry.values("share"), ".0%")
            lines.append([title, f"{entry.value('flops') / 1e9:,.2f}", peak, share])
    return table(["", "products, GFLOP", "peak, GFLOP/s", "fast's share of the peak"], lines) if lines else ""


def attention_table(rows: dict[str, Row]) -> str:
    lines = []
    for title, row in rows.items():
        for name, entry in row.items():
            memory = entry.note or f"{entry.value('megabytes'):,.0f} MB"
            over_torch = "" if name == TORCH else ratio([entries(row, name, TORCH)])
            lines.append([title, label(name), cell(entry), over_torch, memory])
    return table(["", "framework", "time", "over PyTorch", "peak memory beyond the model"], lines, text_columns=2)


def programs_table(rows: dict[str, Row]) -> str:
    lines = []
    for title, row in rows.items():
        is_close = row[FAST].value() <= 1.2 * row[NUMPY].value() + 1
        lines.append([title, cell(row[FAST]), cell(row[NUMPY]), "yes" if is_close else "**no**"])
    return table(["", label(FAST), label(NUMPY), "fast is within 1.2 × NumPy + 1 s"], lines)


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
    for entry in rows["recording"].values():
        lines += [[f"recording a new model: {name}", entry.note or duration(entry.value(name))] for name in RECORDED]
    return table(["", "time"], lines)


def walk(layers: tuple[Layer, ...]) -> Iterable[Layer]:
    for layer in layers:
        yield from walk(layer[1]) if layer[0] == "Residual" else [layer]


def outline(layers: tuple[Layer, ...]) -> Iterable[str]:
    """A few words for each layer that has a size. Square brackets are a residual block."""
    for layer in layers:
        match layer:
            case ("Dense" | "SparseDense", *_, units):
                yield str(units)
            case ("Conv1D", filters, size):
                yield f"conv {filters}@{size}"
            case ("Conv2D", filters, size, stride, padding):
                yield (
                    f"conv {filters}@{size}×{size}"
                    + f" stride {stride}" * (stride > 1)
                    + " same" * (padding != "valid")
                )
            case ("UnbiasedConv2D", filters, size, stride, groups):
                kind = "depthwise" if groups > 1 else "conv"
                yield f"{kind} {filters}@{size}×{size}" + f" stride {stride}" * (stride > 1)
            case ("MaxPool1D" | "MaxPool2D", _):
                yield "pool"
            case ("GlobalAvgPool1D" | "GlobalAvgPool2D",):
                yield "mean"
            case ("Embedding" as name, _, size) | ("LSTM" | "GRU" as name, size, _):
                yield f"{name} {size}"
            case ("SelfAttention" | "TwoWayAttention", heads):
                yield f"{heads} heads"
            case ("Sample", _):
                yield "Sample"
            case ("Residual", inner):
                yield f"[{', '.join(outline(inner))}]"


def describe(workload: Workload | Llama) -> list[str]:
    if isinstance(workload, Llama):
        network = "Llama: {tokens:,} tokens, {blocks} blocks of {width} and {inner}, {heads} heads on {kv_heads}"
        job = f"none: a prompt of {workload.prompt}, then {workload.calls} calls"
        return [network.format_map(vars(workload)), job, workload.data, "1", "1"]
    inputs = "×".join(map(str, workload.shape)) + f" with {workload.filled} filled" * (workload.filled > 0)
    if workload.lengths:
        inputs = f"{min(workload.lengths)} to {max(workload.lengths)}"
    network = ", ".join([inputs, *outline(workload.layers)])
    network += f" against {', '.join(outline(workload.judge))}" * bool(workload.judge)
    repeated_pair = r"(\[[^]]*\], \[[^]]*\])(, \1)+"
    network = re.sub(repeated_pair, lambda found: f"{found[0].count(found[1])} × ({found[1]})", network)
    plain = (name for name, *arguments in walk(workload.logit_layers) if not arguments)
    between = ", ".join(dict.fromkeys(name for name in plain if name != "Flatten" and "Pool" not in name))
    training = f"{workload.loss}, {workload.optimizer}" + " with momentum" * (workload.momentum > 0)
    sizes = f"{workload.rows:,}", f"{workload.batch:,}"
    return [network + f"; {between}" * bool(between), training, workload.data, *sizes]


def workload_table(workloads: dict[str, Workload]) -> str:
    lines = ([name, *describe(workload)] for name, workload in workloads.items())
    return table(["workload", "network", "training", "data", "rows", "batch"], lines, text_columns=4)


def machine(frameworks: Iterable[str]) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    info = cpuinfo.read_text() if cpuinfo.exists() else ""
    processor = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.processor())
    vectors = next((name for flag, name in VECTORS.items() if flag in info.split()), platform.machine())
    blas = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'default')} kernel)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    packages = dict.fromkeys(package for name in frameworks for package in FRAMEWORKS[name].packages)
    versions = (f"{name} {version(name.replace('sklearn', 'scikit-learn'))}" for name in ["numpy", *packages])
    software = ", ".join([platform.system(), f"Python {platform.python_version()}", *versions, *blas])
    return f"minidl {minidl.__version__} on {processor}, {os.cpu_count()} cores with {vectors}. {software}."


TABLES = {"attention": attention_table, "programs": programs_table, "process": process_table}
TABLES |= {"examples": examples_table, "startup": startup_table}


def markdown(section: str, rows: dict[str, Row], rounds: int) -> str:
    """A section that stands by itself: how it was measured, its figures and its workloads."""
    frameworks = [name for name in FRAMEWORKS if any(name in row for row in rows.values())]
    draw = TABLES.get(section)
    blocks = [
        f"## {TITLES[section]}",
        f"`python benchmarks/run.py --only {section} --rounds {rounds}`: {machine(frameworks)}",
        f"![The times of the table below]({section}.svg)" * (section == CHARTED),
        draw(rows) if draw else time_table(rows, RATIOS.get(section, []), with_mean=section in AVERAGED),
        peak_table(rows),
        workload_table({name: WORKLOADS[section][name] for name in rows}) if section in WORKLOADS else "",
    ]
    return "\n\n".join(filter(None, blocks))


def publish(page: Path, section: str) -> None:
    """Put a section on the page, in place of the one with its title. The other sections stay as they are."""
    earlier = re.split(r"\n(?=## )", page.read_text(encoding="utf-8"))[1:] if page.exists() else []
    by_title = {text.splitlines()[0].removeprefix("## "): text.strip() for text in [*earlier, section]}
    ordered = [by_title[title] for title in TITLES.values() if title in by_title]
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text("\n\n".join([HEADING, *ordered]) + "\n", encoding="utf-8")
