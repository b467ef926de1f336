"""The kernels check no index, so an array that they would misread must stop here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_READ, _WRITTEN = 0x101, 0x501  # NumPy's flags: C-ordered and aligned; and also writable


class Needs(NamedTuple):
    """What a tape asks of the arrays that it is given."""

    #: For each, its dtype, how many values a step uses, and whether it is written to.
    arrays: list[tuple[np.dtype, int, bool]]
    #: The positions of an array of row numbers and of the array that has those rows, and a row's length.
    picks: Iterable[tuple[int, int, int]]

    def check(self, arrays: Sequence[np.ndarray], steps: int, strides: Sequence[int]) -> None:
        """Raise a `ValueError` unless these will do for this many steps."""
        if len(arrays) != len(self.arrays) or (strides and len(strides) != len(arrays)):
            raise ValueError(f"The tape takes {len(self.arrays)} arrays, but got {len(arrays)} with strides {strides}.")
        for i, (dtype, size, is_written) in enumerate(self.arrays):
            array, flags = arrays[i], _WRITTEN if is_written else _READ
            if not isinstance(array, np.ndarray):
                raise misfit(array, dtype, size, is_written)
            if strides and (stride := strides[i]):  # one that moves has a row for each step
                if not array.ndim or array.strides[0] != stride or len(array) < steps or stride % 4:
                    raise ValueError(
                        f"An array of shape {array.shape} does not have {steps} rows {stride} bytes apart."
                    )
                array = array[:1]
            if array.dtype != dtype or array.size < size or array.flags.num & flags != flags:
                raise misfit(array, dtype, size, is_written)
        for numbers, source, length in self.picks:
            rows, unsigned = arrays[source].size // length, arrays[numbers].view(np.uint32)
            if unsigned.item(unsigned.argmax()) >= rows or (strides and strides[source]):
                raise ValueError(f"Row numbers must be from 0 to {rows - 1}, in an array that does not move.")


def misfit(array: object, dtype: np.dtype, size: int, is_written: bool) -> ValueError:
    """The error for an array that a kernel cannot be given."""
    wanted = f"{'a writable' if is_written else 'an'} aligned, C-ordered {dtype} array of {size} values"
    got = f"a {type(array).__name__}"
    if isinstance(array, np.ndarray):
        flags = {"read-only": not array.flags.writeable, "unaligned": not array.flags.aligned}
        got = ", ".join(
            [f"{array.dtype} of shape {array.shape}", f"strides {array.strides}", *filter(flags.get, flags)]
        )
    return ValueError(f"The kernels need {wanted}, but got {got}. Pass np.array(values, np.{dtype}, order='C').")
