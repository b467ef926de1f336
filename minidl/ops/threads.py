"""Running pieces of work on several threads.

minidl uses as many threads as NumPy's BLAS is set to, so `OMP_NUM_THREADS`, joblib and threadpoolctl
limit both at once.
"""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np


@functools.cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_blas_threads(counts: list[int]) -> None:
    for library, count in zip(_blas_libraries(), counts, strict=True):
        # Other builds keep a count for each thread, which the last caller to leave could not put back.
        if library.internal_api == "openblas" and library.threading_layer == "pthreads":
            library.set_num_threads(count)
            library.clear_controlling_thread()  # so that another thread may be the one to put it back


class _SingleThreadedBlas:
    """Holds BLAS to one thread while any caller is inside, and puts it back when the last one leaves."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.before: list[int] = []

    def __enter__(self) -> None:
        with self.lock:
            self.holders += 1
            if self.holders == 1:
                self.before = [library.get_num_threads() for library in _blas_libraries()]
                _set_blas_threads([1] * len(self.before))

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.holders -= 1
            if self.holders == 0:
                _set_blas_threads(self.before)


single_threaded_blas = _SingleThreadedBlas()


def thread_count() -> int:
    """How many threads one call may use."""
    if _sharing_out.get():
        return 1  # the others have tasks of their own
    hold = single_threaded_blas
    with hold.lock:
        counts = hold.before if hold.holders else [library.get_num_threads() for library in _blas_libraries()]
    return min(counts) if counts else os.cpu_count() or 1


@functools.cache
def _pool() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="minidl")


def with_helpers(work: Callable[[int], None], threads: int) -> None:
    """Run `work(0)` here and `work(1)`, ... on the pool. `work(0)` must do whatever no helper has taken."""
    helpers = []
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start once the main one has ended
            for thread in range(1, threads):
                helpers.append(_pool().submit(contextvars.copy_context().run, work, thread))
        work(0)
    finally:
        failures = [helper.exception() for helper in helpers if not helper.cancel()]
    for failure in filter(None, failures):
        raise failure


_sharing_out = contextvars.ContextVar("sharing_out", default=False)


def in_parallel(task: Callable[[int], None], count: int) -> None:
    """Run `task(0)` to `task(count - 1)`, each on whichever thread is free."""
    if count == 1:
        return task(0)
    waiting = iter(range(count))

    def work(thread: int) -> None:
        token = _sharing_out.set(True)
        try:
            for index in waiting:
                task(index)
        finally:
            _sharing_out.reset(token)
            for _ in waiting:  # after an error or Ctrl-C, start nothing more
                pass

    with_helpers(work, min(count, thread_count()))


def _forget_other_threads() -> None:
    _pool.cache_clear()
    if single_threaded_blas.holders:
        _set_blas_threads(single_threaded_blas.before)
    single_threaded_blas.lock, single_threaded_blas.holders = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@functools.cache
def keep_freed_memory() -> None:
    """Have the C allocator reuse the memory of temporary arrays, so that layers need no scratch arrays.

    glibc returns large blocks to the system, and pays to fault them in again, until it has seen a larger
    block freed (up to 32 MiB). This one is never touched, so it costs nothing, with any allocator.
    """
    np.empty(31 << 20, np.uint8)
