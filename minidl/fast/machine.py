"""The compiled loop that replays a tape of kernel calls, step after step, on one thread or several.

A tape is cut into stages, and a stage into one part for each thread. A thread does its own part, then any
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
from numba.extending import intrinsic

from minidl.fast import elementwise, images, products
from minidl.fast import vectors as v
from minidl.fast.elementwise import SLOT_BITS
from minidl.fast.vectors import Int, Words, compiled

KERNELS: list[Any] = [
    *(
        elementwise.formula,
        elementwise.row_sums,
        elementwise.row_maxima,
        products.product,
        products.transpose,
    ),
    *(images.copy, images.shift, images.pool, images.unpool),
]
#: A call is its kernel's number, where its stage ends, whether the stage is shared out, and the arguments.
CALL_WORDS = 24
# Slots hold the addresses that change between runs, threads or steps. Inputs and outputs come after these.
ABSOLUTE, BASES, SCRATCH, ARENA, FIRST_ARRAY = range(5)
SCRATCH_BYTES = 1 << 18
COUNTER_WORDS = 16  # each counter has cache lines of its own
PATIENCE = 2000  # looks at the counter before a thread takes over another's part


@functools.cache
def parameters(kernel: Any) -> dict[str, Any]:
    """The names and annotations of a kernel's arguments, apart from `part` and `parts`."""
    return {name: each.annotation for name, each in list(inspect.signature(kernel).parameters.items())[:-2]}


def _caller(function: Any) -> Any:
    """A compiled function that runs a kernel on arguments that are given as words."""
    kernel, kinds = compiled(function), types.Tuple([*map(v.numba_type, parameters(function).values())])

    @intrinsic
    def arguments(_: Any, words: Any, bases: Any) -> Any:
        def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
            items = []
            for index, kind in enumerate(kinds):
                word = b.load(b.gep(values[0], [v.INT64(index)]))
                item = b.ashr(word, v.INT64(SLOT_BITS))
                if kind != types.int64:
                    base = b.load(b.gep(values[1], [b.and_(word, v.INT64((1 << SLOT_BITS) - 1))]))
                    item = b.inttoptr(b.add(base, item), context.get_value_type(kind))
                items.append(item)
            return context.make_tuple(b, kinds, items)

        return kinds(words, bases), emit

    @compiled
    def call(words: Words, bases: Words, part: Int, parts: Int) -> None:
        kernel(*(*arguments(words, bases), part, parts))

    return call


_run_kernel = v.switch([_caller(kernel) for kernel in KERNELS])


def _replay_for(source_digest: str) -> Any:
    def replay(
        tape: int, calls: int, slots: Any, steps: int, scratch: int, counters: int, me: int, threads: int
    ) -> None:
        """Run `calls` calls `steps` times. `slots` has an address and then its stride, for each array."""
        len(source_digest)  # numba's cache is keyed on what a function closes over, but not on other files
        bases, done = v.words(scratch + SCRATCH_BYTES), v.words(counters)
        bases[ABSOLUTE], bases[BASES], bases[SCRATCH] = 0, scratch + SCRATCH_BYTES, scratch
        stage, due, patience = 0, 0, PATIENCE
        for step in range(steps):
            for i in range(len(slots) // 2):
                bases[ARENA + i] = slots[2 * i] + step * slots[2 * i + 1]
            first = 0
            while first < calls:
                head = v.at(v.words(tape), first * CALL_WORDS)
                last, parts = (head[1], threads if head[2] else 1) if threads > 1 else (calls, 1)
                stage, due = stage + 1, due + parts
                for turn in range(parts):
                    part = (me + turn) % parts
                    if threads > 1:
                        waited = patience if part == me else 0
                        while waited < patience and v.atomic_read(done) < due:
                            waited += 1
                        if part != me and v.atomic_read(done) >= due:
                            patience = PATIENCE
                            break
                        if v.atomic_raise(v.at(done, (part + 1) * COUNTER_WORDS), stage) >= stage:
                            patience = PATIENCE
                            continue
                        patience = (
                            patience if part == me else 0
                        )  # its owner is away, so do not wait next time
                    for index in range(first, last):
                        call = v.at(v.words(tape), index * CALL_WORDS)
                        _run_kernel(call[0], (v.at(call, 3), bases, part, parts))
                    if threads > 1:
                        v.atomic_increment(done)
                while threads > 1 and v.atomic_read(done) < due:
                    pass
                first = last

    return replay


class _Notice(event.Listener):
    said = False

    def on_start(self, _: Any) -> None:
        if not self.said:
            print(
                "minidl: compiling kernels for this machine (once; a few seconds)",
                file=sys.stderr,
                flush=True,
            )
        self.said = True

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def replay() -> Any:
    """The compiled loop, from numba's cache if it is there."""
    sources = b"".join(
        Path(str(module.__file__)).read_bytes() for module in (v, elementwise, images, products)
    )
    loop = numba.njit(nogil=True, error_model="numpy")(_replay_for(hashlib.sha256(sources).hexdigest()))
    with contextlib.suppress(RuntimeError):  # with no folder to write to, each process compiles
        loop.enable_caching()
    with event.install_listener("numba:compile", _Notice()):
        return loop.compile((types.int64, types.int64, types.int64[::1], *[types.int64] * 5))
