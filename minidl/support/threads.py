"""Running pieces of work on several threads.

minidl uses as many threads as NumPy's BLAS is set to, so `OMP_NUM_THREADS`, joblib and threadpoolctl
limit both at once.
"""

import contextlib
import contextvars
import ctypes
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

LIMIT_VARIABLES = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"]


class _Blas:
    """One loaded BLAS. Most have one limit for the whole process; MKL and OpenMP have one for each thread."""

    def __init__(self, library: Any) -> None:
        self.library, self.is_mkl = library, library.internal_api == "mkl"
        self.get_shared, self.set_shared = library.get_num_threads, library.set_num_threads
        self.is_openmp, self.is_pinned = False, ctypes.c_int(0)
        if library.internal_api == "openblas":
            # threadpoolctl would obey only the first thread to set the shared limit, and any thread may call minidl.
            getter = next(name for name in library.check_symbols if hasattr(library.dynlib, name))
            self.get_shared, self.set_shared = library.dynlib[getter], library.dynlib[getter.replace("_get_", "_set_")]
            self.is_openmp = library.threading_layer == "openmp" and library.get_num_threads() is not None
            # Once anyone has set the shared limit, OpenBLAS 0.3.34 keeps to that, and hangs if OpenMP's is lower.
            with contextlib.suppress(ValueError):
                self.is_pinned = ctypes.c_int.in_dll(library.dynlib, "blas_is_num_threads_set_explicitly")

    def is_per_thread(self) -> bool:
        return self.is_mkl or (self.is_openmp and not self.is_pinned)

    def limit(self) -> int:
        return self.library.get_num_threads() if self.is_per_thread() else self.get_shared()

    def swap_limit(self, limit: int) -> int:
        """Set the limit, and return what puts it back."""
        if self.is_mkl:
            return self.library.set_num_threads(limit)  # which gives 0 if this thread had no limit of its own
        before = self.limit()
        set_limit = self.library.set_num_threads if self.is_per_thread() else self.set_shared
        set_limit(limit)
        return before


@functools.cache
def _blas_libraries() -> list[_Blas]:
    from threadpoolctl import ThreadpoolController

    return [_Blas(library) for library in ThreadpoolController().select(user_api="blas").lib_controllers]


class _Held(threading.local):
    """What one thread found when it entered `single_threaded_blas`."""

    def __init__(self) -> None:
        self.depth = 0
        self.allowed: list[int] = []
        self.before: dict[_Blas, int] = {}


class _SingleThreadedBlas:
    """Holds BLAS to one thread. A caller puts back its own limits, and the last to leave those of the process."""

    def __init__(self) -> None:
        self.lock, self.mine = threading.Lock(), _Held()
        self.holders = 0
        self.before: dict[_Blas, int] = {}

    def allowed(self) -> list[int]:
        """The limits that the user has set, whether or not they are held just now."""
        if self.mine.depth:
            return self.mine.allowed
        with self.lock:
            return [self.before.get(blas) or blas.limit() for blas in _blas_libraries()]

    def __enter__(self) -> None:
        mine = self.mine
        if not mine.depth:
            mine.allowed = self.allowed()
            mine.before = {blas: blas.swap_limit(1) for blas in _blas_libraries() if blas.is_per_thread()}
            with self.lock:
                if not self.holders:
                    self.before = {blas: blas.swap_limit(1) for blas in _blas_libraries() if not blas.is_per_thread()}
                self.holders += 1
        mine.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.mine.depth -= 1
        if not self.mine.depth:
            with self.lock:
                self.holders -= 1
                if not self.holders:
                    _put_back(self.before)
            _put_back(self.mine.before)

    def forget_other_threads(self) -> None:
        """After a fork, which leaves only the calling thread."""
        self.lock, self.holders = threading.Lock(), min(self.mine.depth, 1)
        if not self.holders:
            _put_back(self.before)


def _put_back(limits: dict[_Blas, int]) -> None:
    while limits:
        blas, limit = limits.popitem()
        blas.swap_limit(limit)


#: A block in which BLAS has one thread, and `matmul` shares products out instead. BLAS rounds differently on more,
#: and on a busy machine its threads wait milliseconds for each other at every product.
single_threaded_blas = _SingleThreadedBlas()


def thread_count() -> int:
    """How many threads one call may use."""
    if _sharing_out.get():
        return 1  # the others have tasks of their own
    return min(single_threaded_blas.allowed() or _limits_of_the_process())


def _limits_of_the_process() -> list[int]:
    """What stands in for the limit of a BLAS that threadpoolctl cannot see, such as Apple's."""
    cores = os.process_cpu_count() or 1
    values = [os.environ.get(name, "").partition(",")[0].strip() for name in LIMIT_VARIABLES]  # OpenMP takes a list
    return [cores, *(int(value) for value in values if value.isdecimal() and int(value))]


class _Job:
    """Work that is offered to the helpers. A `Future` would do, but takes several times as long to hand over."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.failure: BaseException | None = None
        self.lock = threading.Lock()

    def run(self) -> None:
        with self.lock:
            try:
                if self.work:
                    self.work()
            except BaseException as failure:
                self.failure = failure

    def withdraw(self) -> BaseException | None:
        """Wait for it if it has begun, and return what it raised."""
        with self.lock:
            self.work = None
        return self.failure


class _Pool:
    """The helper threads, which all callers share."""

    def __init__(self) -> None:
        self.offers: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self.lock, self.size = threading.Lock(), 0

    def offer(self, jobs: list[_Job]) -> None:
        """Hand these jobs out, with a helper for each if threads can be started."""
        with self.lock, contextlib.suppress(RuntimeError):  # no thread can start once the main one has ended
            while self.size < len(jobs):
                # A free-threaded Python would otherwise keep the caller's context alive in the helper.
                threading.Thread(target=self._help, name="minidl", daemon=True, context=contextvars.Context()).start()
                self.size += 1
        for job in jobs[: self.size]:
            self.offers.put(job)

    def _help(self) -> None:
        while True:
            self.offers.get().run()


_pool = _Pool()
_sharing_out = contextvars.ContextVar("sharing_out", default=False)


def with_helpers(work: Callable[[int], None], threads: int) -> None:
    """Run `work(0)` here and `work(1)`, ... on the pool. `work(0)` must do whatever no helper has taken."""
    jobs = [_Job(functools.partial(contextvars.copy_context().run, work, thread)) for thread in range(1, threads)]
    try:
        _pool.offer(jobs)
        work(0)
    finally:
        failures = [job.withdraw() for job in jobs]
    for failure in filter(None, failures):
        raise failure


def in_parallel(task: Callable[[int], None], count: int) -> None:
    """Run `task(0)` to `task(count - 1)`, each once, on whichever thread is free."""
    if count == 1:
        return task(0)
    waiting = deque(range(count))  # threads may share a deque, but without the GIL not an iterator

    def work(thread: int) -> None:
        try:
            with _sharing_out.set(True), single_threaded_blas:
                for index in _taken_from(waiting):
                    task(index)
        finally:
            waiting.clear()  # after an error or Ctrl-C, start nothing more

    with_helpers(work, min(count, thread_count()))


def _taken_from(waiting: deque[int]) -> Iterator[int]:
    """The items that this thread is the first to take."""
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


def for_each[Piece, Result](task: Callable[[Piece], Result], pieces: Sequence[Piece], is_shared: bool) -> list[Result]:
    """What `task` gives for each piece: found in parallel if the work `is_shared`, and otherwise in turn."""
    if not is_shared:
        return [*map(task, pieces)]
    results: dict[int, Result] = {}
    in_parallel(lambda index: results.update({index: task(pieces[index])}), len(pieces))
    return [results[index] for index in range(len(pieces))]


def share_out[Piece](task: Callable[[Piece], None], pieces: Sequence[Piece]) -> None:
    """Run `task` on each piece, in parallel if there are idle threads."""
    for_each(task, pieces, has_idle_threads())


def has_idle_threads() -> bool:
    """Whether BLAS is held to one thread, and minidl's own threads have no work either."""
    return single_threaded_blas.mine.depth > 0 and not _sharing_out.get()


def _forget_other_threads() -> None:
    global _pool
    _pool = _Pool()
    single_threaded_blas.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
