"""The limit on threads holds, and changes no result, on whichever BLAS NumPy has."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from minidl import Dense, Layer, Parameter, Sequential, Tanh, ops
from minidl.support import threads


def limits():
    """BLAS's limits, as the calling thread has them."""
    return {blas.limit() for blas in threads._blas_libraries()}


@pytest.fixture
def two_threads():
    with threadpool_limits(2):
        if limits() != {2}:
            pytest.skip("needs a BLAS that threadpoolctl can set to two threads")
        yield


def test_blas_has_one_thread_in_every_helper(two_threads):
    both_began, seen = threading.Barrier(2, timeout=60), []

    def task(_):
        both_began.wait()
        seen.append(limits())

    threads.in_parallel(task, 2)
    assert seen == [{1}, {1}] and limits() == {2}


def test_an_error_in_a_helper_reaches_the_caller_and_the_helper_lives_on(two_threads):
    both_began, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def task(_):
        both_began.wait()
        if threading.current_thread() is not caller:
            raise KeyError("in a helper")

    for _ in range(2):
        with pytest.raises(KeyError, match="in a helper"):
            threads.in_parallel(task, 2)


def test_a_limit_of_one_starts_no_helper(two_threads, monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    done = []
    with threadpool_limits(1):
        threads.in_parallel(done.append, 5)
    assert done == [0, 1, 2, 3, 4] and threads._pool.size == 0


def test_each_task_runs_once_however_many_threads_want_it(monkeypatch):
    """Only a free-threaded Python lets two threads reach for a task at the same moment."""
    monkeypatch.setattr(threads, "thread_count", lambda: 4)
    for _ in range(20):
        done = []
        threads.in_parallel(done.append, 50_000)
        assert sorted(done) == list(range(50_000))


def test_callers_that_come_together_share_their_helpers(monkeypatch):
    monkeypatch.setattr(threads, "_pool", threads._Pool())
    all_came = threading.Barrier(4, timeout=60)

    def call(_):
        all_came.wait()
        threads.with_helpers(lambda thread: None, 3)

    before = set(threading.enumerate())
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(4)))
    assert [thread.name for thread in set(threading.enumerate()) - before] == ["minidl"] * 2


def test_holds_that_overlap_put_back_every_limit(two_threads):
    hold = threads.single_threaded_blas
    with ThreadPoolExecutor(1) as other:
        before = other.submit(limits).result()
        with hold, hold:
            other.submit(hold.__enter__).result()
            assert limits() == {1} and threads.thread_count() == 2
        inside = other.submit(limits).result()
        other.submit(hold.__exit__).result()
        assert (inside, other.submit(limits).result(), limits()) == ({1}, before, {2})


def test_a_hold_leaves_any_thread_free_to_set_a_limit():
    def limited():
        with threadpool_limits(1):
            return threads.thread_count()

    with threads.single_threaded_blas:
        pass
    with ThreadPoolExecutor(1) as other:
        assert other.submit(limited).result() == 1


PRODUCT_AFTER_A_DIRECT_LIMIT = """
import numpy as np, threadpoolctl
from minidl.support.threads import single_threaded_blas

(library,) = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
library.dynlib.openblas_set_num_threads(2)
with single_threaded_blas:
    print((np.ones((900, 900)) @ np.ones((900, 900))).min())
"""


def test_a_limit_that_other_code_gave_to_openblas_itself_hangs_no_product():
    if not ThreadpoolController().select(internal_api="openblas").select(threading_layer="openmp"):
        pytest.skip("needs OpenBLAS on OpenMP")
    assert subprocess.check_output([sys.executable, "-c", PRODUCT_AFTER_A_DIRECT_LIMIT], timeout=60).split() == [
        b"900.0"
    ]


def test_a_limit_set_after_a_hold_is_obeyed(two_threads):
    with threads.single_threaded_blas:
        pass
    with threadpool_limits(1):
        assert threads.thread_count() == 1


@pytest.mark.parametrize("rows", [200, 3000])
def test_equal_calls_give_one_result_from_any_thread_under_any_limit(two_threads, rows, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    x = np.random.default_rng(0).random((rows, 777), np.float32)
    model = Sequential([Dense(401), Tanh(), Dense(10)], seed=0)
    results = [model.predict(x) for _ in range(4)]
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(model.predict, [x] * 4)
    with threadpool_limits(1):
        results.append(model.predict(x))
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"])
@pytest.mark.parametrize(("value", "count"), [("1", 1), (" 3,2", 3), ("64", 8), ("", 8), ("0", 8), ("all", 8)])
def test_the_environment_limits_a_blas_that_cannot_be_seen(name, value, count, monkeypatch):
    monkeypatch.setattr(threads, "_blas_libraries", list)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    for other in threads.LIMIT_VARIABLES:
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, value)
    with threads.single_threaded_blas:
        assert threads.thread_count() == count


def test_blas_has_one_thread_even_for_huge_products(two_threads):
    seen = []

    class Looks(Layer):
        def build(self, input_shape, rng):
            self.weights = Parameter(np.zeros((1000, 1000)))

        def output_shape(self, input_shape):
            return input_shape

        def forward(self, x, ctx):
            seen.append(limits())
            return x

    Sequential([Looks()]).predict(np.zeros((10_000, 1)))
    assert seen == [{1}]


@pytest.mark.parametrize("shape", [(3, 4, 5), (1601, 300, 130), (130, 300, 1601), (401, 300, 401), (20, 90_000, 20)])
@pytest.mark.parametrize("order", "CF")
def test_a_shared_product_is_right_and_has_the_same_bits_on_any_number_of_threads(shape, order, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (np.asarray(rng.random(each, np.float32), order=order) for each in (shape[:2], shape[1:]))
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        with threads.single_threaded_blas:
            results.append(ops.matmul(a, b))
    np.testing.assert_array_equal(*results, strict=True)
    np.testing.assert_allclose(results[0], a.astype(np.float64) @ b, rtol=1e-4)
