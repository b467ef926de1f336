"""What stands between Python and the kernels: addresses, the target, the cache, and the checks on arrays."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from minidl import ops

pytest.importorskip("minidl.fast", exc_type=ImportError)

import numba

from minidl.fast import sharing
from minidl.fast.kernels import compiling, machine, pointers
from minidl.fast.passes.memory import Buffer, Place
from minidl.fast.tape import Tape
from minidl.fast.trace.symbols import Symbol


@numba.njit
def decoded(word, bases):
    return pointers.address(pointers.words(word.ctypes.data), pointers.words(bases.ctypes.data))


@pytest.mark.parametrize("address", [64, 2**47, 0xFFFF_8A2B_F010, 2**56 - 4096])
def test_any_address_survives_the_encoding(address):
    bases = np.array([0, 0, 0, address, *range(70_000)])
    far = Buffer(8, machine.ABSOLUTE, address)
    for buffer, start in [(far, address), (Buffer(8, 3, 2**35), address + 2**35), (Buffer(8, 70_003), 69_999)]:
        assert decoded(np.array([Place(buffer, 3).word()], np.int64), bases) == start + 12
    tape = Tape()
    tape.result(Symbol(tape, Place(far), (2, 4)) @ Symbol(tape, Place(far), (4, 2)) * Symbol(tape, Place(far), (2,)))
    tape.finish()
    assert address in tape.code
    assert any(address in words for words in tape._arrays if words.dtype == np.int64)  # the formula's


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("arm64-apple-darwin24.1.0", "", (4, 32)),
        ("aarch64-unknown-linux-gnu", "+neon,+sve", (4, 32)),
        ("x86_64-pc-windows-msvc", "", (4, 16)),
        ("x86_64-apple-darwin21.6.0", "+avx,+avx2,-avx512f", (8, 16)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", (16, 32)),
    ],
)
def test_each_processor_gets_its_registers(triple, features, expected):
    assert compiling.register_file(triple, features) == expected


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_vector_width_follows_the_target_and_not_the_host():
    code = "from minidl.fast.kernels.compiling import LANES; print(LANES)"
    assert python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "4\n"


def stand_in_loop(cache_key):
    def loop(tape, calls, slots, steps, scratch, bases, counters, me, threads):
        return len(cache_key) + steps

    return loop


@pytest.fixture
def load_loop(monkeypatch, tmp_path):
    """Loads a loop that is quick to compile, as a new process would, and tells whether it was compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "_replay_for", stand_in_loop)

    def load():
        with numba.core.event.install_recorder("numba:compile") as compilations:
            loop = machine.replay.__wrapped__()
        assert loop(0, 0, b"", 1000, 0, 0, 0, 0, 0) > 1000
        return bool(compilations.buffer)

    return load


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_short_cache_file_is_compiled_again(load_loop, tmp_path, suffix, kept):
    assert load_loop()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(kept * file.stat().st_size))
    assert load_loop() and not load_loop()


def test_the_vector_width_is_part_of_the_cache_key(load_loop, monkeypatch):
    assert load_loop() and not load_loop()
    monkeypatch.setattr(compiling, "LANES", 2 * compiling.LANES)
    assert load_loop()


def read_only(array):
    array.flags.writeable = False
    return array


def ones(*shape):
    return np.ones(shape, np.float32)


MISFITS = {
    "float64": np.ones((2, 3)),
    "int32": np.ones((2, 3), np.int32),
    "byte-swapped": ones(2, 3).astype(np.dtype(np.float32).newbyteorder()),
    "transposed": ones(3, 2).T,
    "strided": ones(2, 6)[:, ::2],
    "unaligned": np.zeros(25, np.uint8)[1:].view(np.float32).reshape(2, 3),
    "list": ones(2, 3).tolist(),
}


@pytest.fixture
def doubling():
    tape = Tape()
    tape.result(tape.argument((2, 3)) * 2)
    tape.finish()
    return tape


@pytest.mark.parametrize("kind", MISFITS)
def test_no_other_kind_of_array_reaches_a_kernel(doubling, kind):
    array = MISFITS[kind]
    for use in (Tape().existing, lambda x: doubling.run([x, ones(2, 3)]), lambda y: doubling.run([ones(2, 3), y])):
        with pytest.raises(ValueError, match="C-ordered float32"):
            use(array)


def test_arrays_must_be_all_there(doubling):
    with pytest.raises(ValueError, match="of 6 values"):
        doubling.run([ones(5), ones(6)])
    with pytest.raises(ValueError, match="takes 2 arrays"):
        doubling.run([ones(6)])
    with pytest.raises(ValueError, match="3 rows"):
        doubling.run([ones(6), ones(2, 6)], 3, [0, 24])
    doubling.run([ones(3, 9)[:, 3:], result := ones(3, 6)], 3, [36, 24])
    assert (result == 2).all()


def test_a_read_only_array_is_only_read(doubling):
    doubling.run([read_only(ones(2, 3)), ones(2, 3)])
    with pytest.raises(ValueError, match="read-only"):
        doubling.run([ones(2, 3), read_only(ones(2, 3))])
    with pytest.raises(ValueError, match="read-only"):
        Tape().existing(read_only(ones(3)))[...] = 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ops.max_pool(ones(1, 2, 2, 1), (5, 5), (1, 1)),
        lambda: ops.avg_pool(ones(1, 4, 4, 1), (2, 2), (-1, 1)),
        lambda: ops.pad(ones(1, 4, 4, 1), ((-1, 0), (0, 0)), 0),
        lambda: ops.conv2d_input_grad(ones(1, 3, 3, 2), ones(2, 2, 5, 2), (1, 4, 4, 1), (1, 1)),
        lambda: ops.add_to_rows(ones(3, 2, 2), ones(4), ones(4, 2)),
        lambda: ops.add_to_rows(read_only(ones(3, 2)), ones(4), ones(4, 2)),
    ],
)
def test_a_primitive_refuses_what_does_not_fit(mistake, monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numba")
    with pytest.raises(ValueError):
        mistake()


@pytest.mark.parametrize(("seconds", "best"), [({1: 1.5, 2: 1.0}, 2), ({1: 1.0, 2: 1.5}, 1)])
def test_a_cold_first_step_does_not_settle_the_number_of_threads(monkeypatch, seconds, best):
    clock, used = [0.0], []
    monkeypatch.setattr(sharing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(sharing, "thread_count", lambda: 2)
    chooser = sharing.Sharing(1_000_000)

    def run(steps, delay=0):
        def replay_on(threads):
            used.append(threads)
            clock[0] += delay + steps * seconds[threads]

        chooser.run(replay_on, steps)

    run(1, delay=100)
    for steps in [1, *[128] * 10]:
        run(steps)
    assert used[4:] == [best] * 8
