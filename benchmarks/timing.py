"""Runs contestants in separate processes, one at a time and in alternation."""

import json
import os
import signal
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from frameworks import FAST, MINIDL, NUMPY, TORCH, Unsupported
from worker import Case, request

ALWAYS_TIMED = (*MINIDL, TORCH)  # every ratio rests on these, so they are never cut short
HOPELESS = 2.0  # any other peer is not timed again once it is this far behind the best peer
PATIENCE = 20.0  # and is given up if its first epoch, with compilation, takes more seconds than this
SETTLE = 0.1  # seconds for the last contestant's threads to stop spinning
PEAK_SIZE = 1536  # rows and columns
# For the peers. glibc otherwise returns large arrays to the system and faults them in again, which can double a time.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "2000000000"}


@dataclass
class Entry:
    """One cell of a table: each round's figures, or a note that says why there are none."""

    rounds: list[dict[str, float]] = field(default_factory=list)
    note: str | None = None

    def values(self, figure: str = "seconds") -> list[float]:
        return [] if self.note else [each[figure] for each in self.rounds if figure in each]

    def value(self, figure: str = "seconds") -> float:
        """The median over rounds, or NaN."""
        return median(self.values(figure) or [float("nan")])


Row = dict[str, Entry]


@contextmanager
def noting_failure(name: str, entry: Entry) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        entry.note = "n/a"
    except TimeoutError:
        entry.note = "too slow"
    except Exception as error:
        entry.note = "failed"
        print(f"{name} failed: {error!r}", error.__cause__ or "", file=sys.stderr)


class Remote:
    """A worker in a process of its own."""

    def __init__(self, framework: str) -> None:
        self.framework = framework
        self.pool: ProcessPoolExecutor | None = None

    def start(self) -> Future:
        """Start the process, unless it is running. The future is done once the framework is imported."""
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, get_context("spawn"))
            with patch.dict(os.environ, {} if self.framework in MINIDL else KEEP_MEMORY):  # read as the process starts
                self.pid, self.started = self.pool.submit(os.getpid), self.pool.submit(request, "start", self.framework)
        return self.started

    def stop(self) -> None:
        """An orderly exit would take some frameworks a second or more, and Ctrl-C should not wait for it."""
        if self.pool is not None:
            with suppress(BrokenExecutor, ProcessLookupError):
                os.kill(self.pid.result(), signal.SIGTERM)
            self.pool.shutdown(cancel_futures=True)
            self.pool = None

    def ask(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        try:
            self.start().result()
            return self.pool.submit(request, method, *arguments).result(timeout)
        except TimeoutError, BrokenExecutor:
            self.stop()
            raise


@contextmanager
def workers(frameworks: list[str]) -> Iterator[dict[str, Remote]]:
    with ExitStack() as stack:
        remotes = {name: Remote(name) for name in frameworks}
        for remote in remotes.values():
            stack.callback(remote.stop)
        yield remotes


def alternate(row: Row, rounds: int, measure: Callable[[str], dict[str, float]]) -> Row:
    """Give each contestant a turn in each round, in the reverse order every other round."""
    order = sorted(row, key=lambda name: name != NUMPY)  # so that its long turns do not part `fast` from the peers
    for index in range(rounds):
        for name in order[:: -1 if index % 2 else 1]:
            if not row[name].note and not is_hopeless(name, row):
                time.sleep(SETTLE)
                with noting_failure(name, row[name]):
                    row[name].rounds.append(measure(name))
    return row


def best_peer(row: Row) -> Entry:
    peers = (entry for name, entry in row.items() if name not in MINIDL and entry.values())
    return min(peers, key=Entry.value, default=Entry())


def is_hopeless(name: str, row: Row) -> bool:
    return name not in ALWAYS_TIMED and row[name].value() > max(HOPELESS * best_peer(row).value(), 0.1)


def product_peak() -> float:
    """The floating-point operations a second of a large float32 product, at the best of a few tries."""
    time.sleep(SETTLE)
    a, b, out = np.ones((3, PEAK_SIZE, PEAK_SIZE), np.float32)
    return 2 * PEAK_SIZE**3 / min(timeit.repeat(lambda: np.matmul(a, b, out), repeat=4, number=1))


def time_case(case: Case, remotes: dict[str, Remote], rounds: int, budget: float, with_peak: bool = False) -> Row:
    """Time a warm call. Each turn repeats it for `budget` seconds, and the peak is measured right after `fast`'s."""
    wait([remote.start() for remote in remotes.values()])  # so that nobody is timed beside an import
    row, outputs = {name: Entry() for name in remotes}, {}
    trains = case.method in ("epoch", "first_epoch")
    for name, remote in remotes.items():
        with noting_failure(name, row[name]):
            patience = PATIENCE if trains and name not in ALWAYS_TIMED else None
            if (first := remote.ask("prepare", case, timeout=patience)) is not None:
                outputs[name] = first
    for name in outputs:
        with noting_failure(name, row[name]):
            check_agrees(outputs[name], outputs.get(TORCH, [*outputs.values()][-1]))  # a peer's, if there is one
    flops = remotes[TORCH].ask("count_flops") if with_peak and TORCH in row and not row[TORCH].note else None

    def measure(name: str) -> dict[str, float]:
        figures = {"seconds": remotes[name].ask("measure", budget)}
        if flops and name == FAST:
            peak = product_peak()
            figures |= {"flops": flops, "peak": peak, "share": flops / figures["seconds"] / peak}
        if trains and len(row[name].rounds) in (0, rounds - 1):
            remotes[name].ask("check_learning")
        return figures

    return alternate(row, rounds, measure)


def check_agrees(outputs: np.ndarray, reference: np.ndarray) -> None:
    """All have the same weights, so they may differ only by rounding."""
    np.testing.assert_allclose(outputs, reference, rtol=0, atol=reference.std() / 1000)


def time_process(*arguments: object, **environment: str) -> dict[str, float]:
    """Start Python afresh, and return its last line of JSON with the seconds until it was `finished`."""
    started = time.time()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"exit code {done.returncode}") from ChildProcessError(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return {"seconds": result["finished"] - started} | result
