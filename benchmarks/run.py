"""Time minidl beside every installed peer. A full run also writes docs/benchmarks/."""

import argparse
import compileall
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import report
from architectures import ARCHITECTURES
from arrays import write_mnist
from changing import ATTENTION, CHANGING
from drawn import CHANGING_DRAWN, DRAWN
from frameworks import FAST, FRAMEWORKS, JAX, MINIDL, NUMPY, ONNX, TORCH
from pretrained import GPT2, RESNET18
from restless import PROGRAMS
from timing import Entry, Row, alternate, noting_failure, time_case, time_process, workers
from worker import Case
from workloads import EXAMPLES, LATE_EPOCH, LAYERS, MAIN, MAPPED, MAPPED_ROWS, METHODS, RECIPES, STREAMED

HERE = Path(__file__).resolve().parent
PROCESS = HERE / "process.py"
IMPORT = """
import json, time
start = time.perf_counter()
import {}
print(json.dumps(dict(seconds=time.perf_counter() - start, finished=time.time())))
"""

Rows = Iterator[tuple[str, Row]]


class Benchmark:
    """The sections. Each yields its table a row at a time."""

    def __init__(self, frameworks: list[str], workloads: list[str] | None, rounds: int, folder: Path) -> None:
        self.frameworks, self.workloads, self.rounds, self.folder = frameworks, workloads, rounds, folder

    def among(self, *names: str) -> list[str]:
        return [name for name in names if name in self.frameworks]

    def chosen(self, table: dict) -> dict:
        """The rows that --workloads names. "save" names both "save, small" and "save, large"."""
        if not self.workloads:
            return table
        return {name: row for name, row in table.items() if {name, *name.split(", ")} & set(self.workloads)}

    def time_cases(self, cases: dict, frameworks: list[str], budget: float, afresh: bool = False, **how: bool) -> Rows:
        """With `afresh`, minidl inherits no heap that an earlier row has grown. The peers do, which only helps them."""
        with workers(frameworks) as remotes:
            for name, case in self.chosen(cases).items() if frameworks else ():
                yield name, time_case(case, remotes, self.rounds, budget, **how)
                for framework in self.among(*MINIDL) if afresh else ():
                    remotes[framework].stop()

    def time_epochs(self, workloads: dict, *peers: str, with_peak: bool = False) -> Rows:
        cases = {name: Case(workload, workload.method) for name, workload in workloads.items()}
        return self.time_cases(
            cases, self.among(*MINIDL, TORCH, *JAX, *peers), budget=0.2, afresh=True, with_peak=with_peak
        )

    def architectures(self) -> Rows:
        return self.time_epochs(ARCHITECTURES, with_peak=True)

    def drawn(self) -> Rows:
        return self.time_epochs(DRAWN)

    def epoch(self) -> Rows:
        return self.time_epochs(MAIN, "keras", "sklearn", with_peak=True)

    def changing(self) -> Rows:
        return self.time_epochs(CHANGING, "sklearn", "transformers")

    def changing_drawn(self) -> Rows:
        return self.time_epochs(CHANGING_DRAWN, "sklearn", "transformers")

    def attention(self) -> Rows:
        with workers(self.among(*MINIDL, TORCH)) as remotes:
            for title, workload in self.chosen({"8,192 steps": ATTENTION}).items() if remotes else ():
                megabytes = {name: remote.ask("memory_for_a_step", workload) for name, remote in remotes.items()}
                row = time_case(Case(workload), remotes, self.rounds, budget=0.2)
                for name, entry in row.items():
                    entry.rounds = [each | {"megabytes": megabytes[name]} for each in entry.rounds]
                yield title, row

    def programs(self) -> Rows:
        def measure(program: str, framework: str) -> dict[str, float]:
            return time_process(PROCESS, "program", framework, program)

        for program in self.chosen(PROGRAMS) if self.among(*MINIDL) == list(MINIDL) else ():
            row = alternate({name: Entry() for name in MINIDL}, self.rounds, partial(measure, program))
            with noting_failure(FAST, row[FAST]):
                np.testing.assert_allclose(row[FAST].values("outputs"), row[NUMPY].values("outputs"), rtol=1e-4)
            yield program, row

    def process(self) -> Rows:
        def measure(recipe: str, framework: str) -> dict[str, float]:
            return time_process(PROCESS, "train", framework, recipe, self.folder / "mnist")

        if recipes := self.chosen(RECIPES):
            write_mnist(self.folder / "mnist")
        for recipe in recipes:
            row = {name: Entry() for name in self.among(*MINIDL, TORCH)}
            yield recipe, alternate(row, self.rounds, partial(measure, recipe))

    def examples(self) -> Rows:
        def measure(command: str, framework: str) -> dict[str, float]:
            return time_process(PROCESS, "example", framework, *command.split())

        for name, command in self.chosen(EXAMPLES).items():
            row = {framework: Entry() for framework in self.among(*MINIDL)}
            yield name, alternate(row, 1, partial(measure, command))

    def scale(self) -> Rows:
        cases = {
            f"{name}, {rows:,} rows": Case(replace(MAPPED, rows=rows), method, mapped_in=self.folder)
            for name, method in (("fit", "epoch"), ("evaluate", "evaluate"), ("predict", "predict"))
            for rows in MAPPED_ROWS
        }
        cases["relu-adam, early"] = Case(MAIN["relu-adam"])
        cases[f"relu-adam, after {LATE_EPOCH} epochs"] = Case(MAIN["relu-adam"], warm_ups=LATE_EPOCH)
        return self.time_cases(cases, self.among(*MINIDL), budget=0.05)

    def predict(self) -> Rows:
        workload = replace(MAIN["relu-adam"], rows=10_000)
        cases = {"1 row": Case(workload, "predict", 1), "10,000 rows": Case(workload, "predict", 10_000)}
        return self.time_cases(cases, self.among(*MINIDL, TORCH, "jax", ONNX), budget=0.2)

    def pretrained(self) -> Rows:
        cases = {
            "GPT-2 small, 1 token": Case(GPT2, "predict", steps=1),
            "GPT-2 small, 128 tokens": Case(GPT2, "predict"),
            "ResNet-18, 1 image": Case(RESNET18, "predict", 1),
            "ResNet-18, 16 images": Case(RESNET18, "predict"),
        }
        return self.time_cases(cases, self.among(*MINIDL, TORCH, ONNX), budget=0.3)

    def startup(self) -> Rows:
        def first_use(framework: str) -> dict[str, float]:
            return time_process(PROCESS, "first_use", framework, NUMBA_CACHE_DIR=str(self.folder / "kernels"))

        imports = {"minidl": Entry(), "numpy": Entry()}
        yield ("import", alternate(imports, 3 * self.rounds, lambda name: time_process("-c", IMPORT.format(name))))
        yield "empty cache", alternate({name: Entry() for name in self.among(FAST)}, 1, first_use)
        yield "cached", alternate({name: Entry() for name in self.among(FAST, NUMPY)}, self.rounds, first_use)
        recording = partial(time_process, PROCESS, "recording")
        yield "recording", alternate({name: Entry() for name in self.among(FAST)}, self.rounds, recording)

    def layers(self) -> Rows:
        cases = {name: Case(workload) for name, workload in LAYERS.items()}
        return self.time_cases(cases, self.among(*MINIDL, TORCH), budget=0.05)

    def methods(self) -> Rows:
        cases = {}
        for size, workload in METHODS.items():
            cases[f"evaluate, {size}"] = Case(workload, "evaluate")
            for method in ("train_step", "open_loop", "save", "load"):
                cases[f"{method}, {size}"] = Case(workload, method, workload.batch, path=self.folder)
            cases[f"stream, {STREAMED} batches, {size}"] = Case(workload, "stream", STREAMED * workload.batch)
            cases[f"load_mnist, {size}"] = Case(workload, "read_mnist", path=self.folder / size)
            write_mnist(self.folder / size, workload.rows if size == "small" else None)
        cases = dict(sorted(cases.items(), key=lambda item: item[1].method))
        return self.time_cases(cases, self.among(*MINIDL, TORCH), budget=0.05)


# The early sections compile any kernels that are not yet cached, so the whole-process runs find them ready.
SECTIONS = list(report.TITLES)


def write(folder: Path, section: str, rows: dict[str, Row], text: str) -> None:
    report.publish(folder / "results.md", text)
    if section == report.CHARTED:
        import chart  # matplotlib is needed for this alone

        chart.draw(rows).savefig(folder / f"{section}.svg", metadata={"Date": None})


def main() -> None:
    installed = [name for name, framework in FRAMEWORKS.items() if framework.installed]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="sections to run")
    parser.add_argument("--workloads", nargs="+", metavar="ROW", help="such as lenet, GELU, save or dense")
    parser.add_argument("--frameworks", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant (default: 3)")
    parser.add_argument("--write", action="store_true", help="replace the tables of the sections that are run")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs" / "benchmarks", metavar="FOLDER")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if options.write and options.workloads:
        parser.error("--write replaces whole tables, so it would lose the other rows: leave out --workloads")
    is_full = options.only == SECTIONS and options.frameworks == installed and not options.workloads

    # pip compiled the peers to bytecode when it installed them; a checkout of minidl may have none.
    compileall.compile_dir(str(files("minidl")), quiet=1)
    started, measured = time.monotonic(), False
    with TemporaryDirectory() as folder:
        benchmark = Benchmark(options.frameworks, options.workloads, options.rounds, Path(folder))
        for section in options.only:
            rows = {}
            for name, row in getattr(benchmark, section.replace("-", "_"))():
                rows[name], measured = row, True
                print(f"[{time.monotonic() - started:3.0f} s] {section}: {name}", file=sys.stderr)
            if rows:
                print(text := report.markdown(section, rows, options.rounds), end="\n\n", flush=True)
                if options.write or is_full:
                    write(options.output, section, rows, text)
    if not measured:
        parser.error("no row of these sections matches --workloads and --frameworks")


if __name__ == "__main__":
    main()
