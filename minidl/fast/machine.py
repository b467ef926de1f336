"""The compiled loop that replays a tape of kernel calls, step after step, on one thread or several.

A tape is cut into stages, and a stage into parts that can run at once. A thread does its own parts, then any
that nobody has claimed, so a helper that starts late, or never, costs time but no result.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import event

from minidl.fast import elementwise, moves, products
from minidl.fast import vectors as v
from minidl.fast.vectors import Int, Words, compiled

KERNELS: list[Any] = [
    *(elementwise.formula, elementwise.row_sums, elementwise.row_maxima, products.product, products.transpose),
    *(moves.copy, moves.look_up, moves.shift, moves.pool, moves.unpool),
]
# The words of a call. A stage of 0 parts is one call that all threads share; otherwise each part is a lane.
KERNEL, STAGE_END, PARTS, LANE, ARGUMENTS = range(5)
CALL_WORDS = 26
# Slots hold the addresses that change between runs, threads or steps. Inputs and outputs come after these.
ABSOLUTE, BASES, SCRATCH, ARENA, FIRST_ARRAY = range(5)
# Where an array object keeps its data's address (NumPy's PyArray_DATA). Asking from Python takes a microsecond.
DATA_FIELD = object.__basicsize__
COUNTER_WORDS = 16  # each counter has cache lines of its own
PATIENCE = 2000  # looks at the counter before a thread takes over another's part


@functools.cache
def parameters(kernel: Any) -> dict[str, Any]:
    """The names and annotations of a kernel's arguments, apart from `part` and `parts`."""
    return {name: each.annotation for name, each in list(inspect.signature(kernel).parameters.items())[:-2]}


def _caller(function: Any) -> Any:
    """A compiled function that runs a kernel on arguments that are given as words."""
    kernel, kinds = compiled(function), types.Tuple([*map(v.numba_type, parameters(function).values())])

    @v.intrinsic
    def arguments(_: Any, words: Any, bases: Any) -> Any:
        def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
            items = []
            for index, kind in enumerate(kinds):
                word = b.gep(values[0], [v.INT64(index)])
                if kind == types.int64:
                    items.append(b.load(word))
                else:
                    items.append(b.inttoptr(v.emit_address(b, word, values[1]), context.get_value_type(kind)))
            return context.make_tuple(b, kinds, items)

        return kinds(words, bases), emit

    @compiled
    def call(words: Words, bases: Words, part: Int, parts: Int) -> None:
        kernel(*(*arguments(words, bases), part, parts))

    return call


_run_kernel = v.switch([_caller(kernel) for kernel in KERNELS])


@compiled
def _run_part(tape: Words, first: Int, bases: Words, part: Int, threads: Int) -> None:
    """Run one part of the stage that begins with call number `first`."""
    for index in range(first, tape[first * CALL_WORDS + STAGE_END]):
        call = v.at(tape, index * CALL_WORDS)
        if call[PARTS] == 0 or call[LANE] == part:
            share = (part, threads) if call[PARTS] == 0 else (0, 1)
            _run_kernel(call[KERNEL], (v.at(call, ARGUMENTS), bases, *share))


@compiled
def _claim(counters: Words, part: Int, stage: Int) -> bool:
    """Whether this thread is the first to ask for this part of this stage."""
    return v.atomic_raise(v.at(counters, (part + 1) * COUNTER_WORDS), stage) < stage


def _replay_for(cache_key: str) -> Any:
    def replay(
        tape_address: int, calls: int, slots: Any, steps: int,
        scratch: int, bases_address: int, counters_address: int, me: int, threads: int,
    ) -> None:  # fmt: skip
        """Run `calls` calls `steps` times. `slots` has the `id` of each array, and then their strides."""
        len(cache_key)  # numba's cache is keyed on what a function closes over, but not on other files
        tape, bases, done = v.words(tape_address), v.words(bases_address), v.words(counters_address)
        bases[ABSOLUTE], bases[BASES], bases[SCRATCH] = 0, bases_address, scratch
        arrays, stage, due = len(slots) // 2, 0, 0
        for step in range(steps):
            for i in range(arrays):
                bases[ARENA + i] = v.words(slots[i] + DATA_FIELD)[0] + step * slots[arrays + i]
            first = 0
            while first < calls:
                parts = tape[first * CALL_WORDS + PARTS] or threads
                stage, due = stage + 1, due + parts
                for part in range(me, parts, threads):
                    if threads == 1 or _claim(done, part, stage):
                        _run_part(tape, first, bases, part, threads)
                        if threads > 1:
                            v.atomic_increment(done)
                looks = 0
                while threads > 1 and v.atomic_read(done) < due:
                    looks += 1
                    part = PATIENCE + parts - looks  # after a while, try the others' parts, last first
                    if 0 <= part < parts and _claim(done, part, stage):
                        _run_part(tape, first, bases, part, threads)
                        v.atomic_increment(done)
                first = tape[first * CALL_WORDS + STAGE_END]

    return replay


class _Notice(event.Listener):
    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            print("minidl: compiling kernels for this machine (once; about 10 s)", file=sys.stderr, flush=True)
        self.said = True

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def replay() -> Any:
    """The compiled loop, from numba's cache if it is there."""
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (v, elementwise, moves, products))
    key = f"{hashlib.sha256(sources).hexdigest()} {v.LANES} {v.REGISTERS}"
    loop = numba.njit(nogil=True, error_model="numpy")(_replay_for(key))
    signature = (types.int64, types.int64, types.int64[::1], *[types.int64] * 6)
    with contextlib.suppress(RuntimeError):  # with no folder to write to, each process compiles
        loop.enable_caching()
    with event.install_listener("numba:compile", _Notice()):
        with contextlib.suppress(Exception):  # a damaged file may raise anything; other errors come again below
            return loop.compile(signature)
        if not loop.signatures:
            loop.recompile()  # with nothing compiled, this only empties the cache
        with contextlib.suppress(OSError):  # compiled, but the disk is full
            loop.compile(signature)
        return loop.compile(signature)
