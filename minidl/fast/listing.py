"""A finished tape as text. It is read back from the words that are replayed, so nothing is kept for its sake."""

import ctypes
import itertools

import numpy as np

from minidl.fast.kernels import elementwise, loops, machine
from minidl.fast.kernels.compiling import Floats, Int
from minidl.fast.kernels.pointers import SLOT_BITS


class Listing:
    """The text of these rows of words. `scalars` has the value at the address of each constant that is one number."""

    def __init__(self, code: np.ndarray, scalars: dict[int, float]) -> None:
        self.rows = code.tolist()
        self.names = {address: f"{value:.7g}" for address, value in scalars.items()}
        self.numbers = itertools.count()

    def __str__(self) -> str:
        lines = []
        for number, (_, stage) in enumerate(itertools.groupby(self.rows, lambda row: row[machine.STAGE_END])):
            for lane, (_, part) in enumerate(itertools.groupby(stage, lambda row: row[machine.PART_END])):
                rows = list(part)
                lines.append(f"stage {number}, " + (f"lane {lane}" if rows[0][machine.PARTS] else "shared by threads"))
                lines += [f"  {line}" for row in rows for line in self.call(row)]
        return "\n".join(lines)

    def call(self, row: list[int]) -> list[str]:
        if row[machine.KERNEL] == machine.STEER:
            first, _, count, back = row[machine.ARGUMENTS :][:4]
            slots = f"array{first - machine.FIRST_ARRAY} to array{first + count - 1 - machine.FIRST_ARRAY}"
            return [f"repeat the last {back} calls, moving {slots}" if back else f"enter, setting {slots}"]
        kernel = machine.KERNELS[row[machine.KERNEL]]
        kinds = machine.parameters(kernel)
        words = dict(zip(kinds, row[machine.ARGUMENTS :], strict=False))
        if kernel is elementwise.formula:
            operands = (ctypes.c_int64 * words["count"]).from_address(words["words"])
            return [f"formula {words['rows']} x {words['width']}", *self.steps(loops.loop_at(words["loop"]), operands)]
        arrays = [name for name in kinds if kinds[name] is Floats and name != "scratch"]
        sizes = [name for name in kinds if kinds[name] is Int and name.split("_")[0] not in arrays]
        shown = [f"{name}={self.place(words[name])}" for name in arrays]
        shown += [f"{name.removeprefix('size_')}={words[name]}" for name in sizes]
        return [" ".join([kernel.__name__, *shown])]

    def steps(self, loop: loops.Loop, operands: ctypes.Array) -> list[str]:
        lines, values = [], {}
        for number, (name, *given) in enumerate(loop.steps):
            if name == "load":
                values[number] = self.place(operands[given[0]])
            elif name == "store" or name in loops.REDUCTIONS:
                lines.append(f"  {self.place(operands[given[0]])} = {name}({values[given[2]]})")
            else:
                values[number] = f"t{number}"
                lines.append(f"  t{number} = {name}({', '.join(values[step] for step in given)})")
        return lines

    def place(self, word: int) -> str:
        """The reverse of `Place.word`. Fixed addresses, such as those of parameters, are numbered as they come."""
        if word % 2 == 0:
            if word not in self.names:
                self.names[word] = f"fixed{next(self.numbers)}"
            return self.names[word]
        start, slot = word >> SLOT_BITS, word % 2**SLOT_BITS >> 1
        name = {machine.SCRATCH: "scratch", machine.ARENA: "arena"}.get(slot, f"array{slot - machine.FIRST_ARRAY}")
        return f"{name}[{start // 4}]"
