"""The compiled loop that replays a tape of kernel calls, step after step, on one thread or several.

A tape is cut into stages, and a stage into parts that can run at once. A thread does its own parts, then any
that nobody has claimed, so a helper that starts late, or never, costs time but no result.
"""

import contextlib
import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numba
from numba import types

from minidl.fast.kernels import compiling, elementwise, moves, pointers, products
from minidl.fast.kernels.compiling import Int, Words, cases, compiled, emit_call, inlined, intrinsic, numba_type
from minidl.fast.kernels.pointers import at
from minidl.fast.kernels.winograd import winograd

KERNELS: list[Any] = [elementwise.formula, elementwise.one_by_one, products.product, winograd, *moves.KERNELS]
#: In place of a kernel's number, for `_steer`.
STEER = -1
# The words of a call. A stage of 0 parts is one call that all threads share; otherwise each part is a lane.
KERNEL, STAGE_END, PARTS, PART_END, FRAME, ARGUMENTS = range(6)
# Slots hold the addresses that change between runs, threads or steps. Inputs and outputs come after these.
ABSOLUTE, BASES, SCRATCH, ARENA, FIRST_ARRAY = range(5)
# Where an array object keeps its data's address (NumPy's PyArray_DATA). Asking from Python takes a microsecond.
DATA_FIELD = object.__basicsize__
COUNTER_WORDS = 16  # each counter has cache lines of its own
PATIENCE = 2000  # looks at the counter before a thread takes over another's part


def flattened(**groups: Any) -> dict[str, Any]:
    """The members of named tuples, unless None. Those of `a` are called `a_rows` and so on, but its `values` `a`."""
    return {
        name if field == "values" else f"{name}_{field}": value
        for name, group in groups.items()
        for field, value in zip(group._fields, group, strict=True)
        if value is not None
    }


def _annotations(kernel: Any) -> dict[str, Any]:
    """Those of a kernel's arguments, apart from `part` and `parts`."""
    return {name: each.annotation for name, each in list(inspect.signature(kernel).parameters.items())[:-2]}


@functools.cache
def parameters(kernel: Any) -> dict[str, Any]:
    """The name and the annotation of each word in a call of this kernel."""
    found: dict[str, Any] = {}
    for name, kind in _annotations(kernel).items():
        found |= flattened(**{name: kind(**kind.__annotations__)}) if hasattr(kind, "_fields") else {name: kind}
    return found


CALL_WORDS = ARGUMENTS + max(len(parameters(kernel)) for kernel in KERNELS)


@functools.cache
def _say_compiling() -> None:
    print("minidl: compiling kernels for this machine (once; about 15 s)", file=sys.stderr, flush=True)


@intrinsic
def _run_kernel(_: Any, number: Any, words: Any, bases: Any, part: Any, parts: Any) -> Any:
    """Run one of the kernels on arguments that are given as words."""
    _say_compiling()  # numba comes here only if its cache does not have the loop

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        number, words, bases, *share = values

        def read(kind: Any, indices: Iterator[int]) -> Any:
            if isinstance(kind, types.NamedTuple | types.NamedUniTuple):
                return context.make_tuple(b, kind, [read(member, indices) for member in kind])
            word = b.gep(words, [compiling.INT64(next(indices))])
            if kind == types.int64:
                return b.load(word)
            return b.inttoptr(pointers.address.emit(b, word, bases), context.get_value_type(kind))

        for kernel in cases(b, number, KERNELS):
            kinds, indices = [*map(numba_type, _annotations(kernel).values())], itertools.count()
            arguments = [read(kind, indices) for kind in kinds]
            emit_call(context, b, compiled(kernel), (*kinds, types.int64, types.int64), arguments + share)
        return context.get_dummy_value()

    return types.void(types.int64, words, bases, types.int64, types.int64), emit


@compiled
def _steer(call: Words, bases: Words) -> Int:
    """Set some slots, as an included tape or a loop begins. Says how many calls further on the next one is.

    At the end of a loop, whose body is the last `back` calls, it moves them on instead. The first counts the turns.
    """
    first, words, count, back = call[ARGUMENTS], call[ARGUMENTS + 1], call[ARGUMENTS + 2], call[ARGUMENTS + 3]
    bases, given = at(bases, call[FRAME]), pointers.words(words)
    for i in range(count):
        bases[first + i] = bases[first + i] + given[i] if back else pointers.address(at(given, i), bases)
    return -back if back and bases[first] else 1


@inlined
def _run_part(tape: Words, first: Int, bases: Words, part: Int, threads: Int) -> None:
    """Run one part of the stage that begins with call number `first`."""
    is_shared = tape[first * CALL_WORDS + PARTS] == 0
    for _ in range(0 if is_shared else part):
        first = tape[first * CALL_WORDS + PART_END]
    mine, parts = (part, threads) if is_shared else (0, 1)
    index, end = first, tape[first * CALL_WORDS + PART_END]
    while index < end:
        call = at(tape, index * CALL_WORDS)
        if call[KERNEL] == STEER:
            index += _steer(call, bases)
        else:
            _run_kernel(call[KERNEL], at(call, ARGUMENTS), at(bases, call[FRAME]), mine, parts)
            index += 1


@compiled
def _claim(counters: Words, part: Int, stage: Int) -> bool:
    """Whether this thread is the first to ask for this part of this stage."""
    return pointers.atomic_raise(at(counters, (part + 1) * COUNTER_WORDS), stage) < stage


def _replay_for(cache_key: str) -> Any:
    def replay(
        tape_address: int, calls: int, slots: Any, steps: int,
        scratch: int, bases_address: int, counters_address: int, me: int, threads: int,
    ) -> None:  # fmt: skip
        """Run `calls` calls `steps` times. The words in `slots` are the `id` of each array, and then their strides."""
        len(cache_key)  # numba's cache is keyed on what a function closes over, but not on other files
        tape, bases = pointers.words(tape_address), pointers.words(bases_address)
        done = pointers.words(counters_address)
        bases[ABSOLUTE], bases[BASES], bases[SCRATCH] = 0, bases_address, scratch
        given, arrays, stage, due = pointers.words_in(slots), len(slots) // 16, 0, 0
        for step in range(steps):
            for i in range(arrays):
                bases[ARENA + i] = pointers.words(given[i] + DATA_FIELD)[0] + step * given[arrays + i]
            first = 0
            while first < calls:
                call = at(tape, first * CALL_WORDS)
                if call[KERNEL] == STEER and call[PARTS] == 0:  # a loop of shared calls: each thread has its own slots
                    first += _steer(call, bases)
                    continue
                parts = call[PARTS] or threads
                stage, due = stage + 1, due + parts
                mine, looks = me, 0
                while mine < parts or (threads > 1 and pointers.atomic_read(done) < due):
                    if mine < parts:
                        part, mine = mine, mine + threads
                    else:  # after a while, try the others' parts, last first
                        part, looks = PATIENCE + parts - looks - 1, looks + 1
                    if threads == 1 or (0 <= part < parts and _claim(done, part, stage)):
                        _run_part(tape, first, bases, part, threads)
                        if threads > 1:
                            pointers.atomic_increment(done)
                first = call[STAGE_END]

    return replay


@functools.cache
def replay() -> Any:
    """The compiled loop, from numba's cache if it is there."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    key = f"{hashlib.sha256(sources).hexdigest()} {compiling.LANES} {compiling.REGISTERS}"
    loop = numba.njit(nogil=True, error_model="numpy")(_replay_for(key))
    signature = (types.int64, types.int64, numba.typeof(b""), *[types.int64] * 6)
    with contextlib.suppress(RuntimeError):  # with no folder to write to, each process compiles
        loop.enable_caching()
    with contextlib.suppress(Exception):  # a damaged file may raise anything; other errors come again below
        return loop.compile(signature)
    if not loop.signatures:
        loop.recompile()  # with nothing compiled, this only empties the cache
    with contextlib.suppress(OSError):  # compiled, but the disk is full
        loop.compile(signature)
    return loop.compile(signature)
