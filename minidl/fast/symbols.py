"""Stand-ins for arrays. Ordinary NumPy code runs on them, and what it does is written onto a tape."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minidl.fast import elementwise, moves, products
from minidl.fast.elementwise import OPERATIONS
from minidl.fast.machine import ABSOLUTE, SCRATCH
from minidl.fast.memory import Buffer, Place, offsets
from minidl.fast.vectors import LANES
from minidl.support.arguments import Shape

if TYPE_CHECKING:
    from minidl.fast.tape import Tape

CACHE_VALUES = 100_000  # how much of a product's right operand to work on at a time
LONG_PRODUCT = 1 << 18  # a longer sum is made in pieces, as float32 would lose its last terms

#: The functions that the kernel lacks, in terms of those that it has.
DERIVED: dict[str, Callable[..., Any]] = {
    "negative": lambda x: x * -1,
    "sign": lambda x: (x > 0) - np.greater(0, x),
    # What rounding 1 + x loses is added back, to first order.
    "log1p": lambda x: np.log(rounded := 1 + x) + (x - (rounded - 1)) / rounded,
}


class PerStep(NDArrayOperatorsMixin):
    """A scalar that changes from step to step, such as the rate. It is worked out ahead, in float64."""

    def __init__(self, evaluate: Callable[[Any], np.ndarray]) -> None:
        self.evaluate = evaluate

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, Symbol) for each in inputs):
            return NotImplemented
        return PerStep(lambda steps: ufunc(*[x.evaluate(steps) if isinstance(x, PerStep) else x for x in inputs]))


@dataclass(eq=False)
class Symbol(NDArrayOperatorsMixin):
    """A float32 array that will exist when the tape is replayed. Strides count values, not bytes."""

    tape: Tape
    place: Place
    shape: Shape
    strides: Shape = ()
    dtype = np.dtype(np.float32)

    def __post_init__(self) -> None:
        self.size, self.ndim = math.prod(self.shape), len(self.shape)
        plain = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))
        self.strides = self.strides or plain
        self.is_plain = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, plain, strict=True))

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Symbol:
        return Symbol(self.tape, self.place, self.shape[::-1], self.strides[::-1])

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Symbol:
        slices = index if isinstance(index, tuple) else (index,)
        ranges = [range(size)[part] for size, part in zip(self.shape, slices, strict=False)]
        skipped = sum(part.start * stride for part, stride in zip(ranges, self.strides, strict=False))
        shape = (*map(len, ranges), *self.shape[len(ranges) :])
        return Symbol(self.tape, Place(self.place.buffer, self.place.offset + skipped), shape, self.strides)

    def __setitem__(self, everything: Any, value: Any) -> None:
        self.tape.operate("add", self, [value, 0])

    def astype(self, dtype: Any) -> Symbol:
        return self  # comparisons already give float32

    def reshape(self, *shape: int | Shape) -> Symbol:
        sizes = np.empty(self.shape, []).reshape(*shape).shape  # type: ignore[arg-type]  # takes no memory
        return Symbol(self.tape, self.plain().place, sizes)

    def plain(self) -> Symbol:
        """These values in C order: this symbol itself, or a copy."""
        if self.is_plain:
            return self
        result = self.tape.new(self.shape)
        if self.ndim == 2 and self.T.is_plain:
            rows, columns = self.T.shape
            self.tape.call(products.transpose, self.size // 2, out=result, x=self, rows=rows, columns=columns)
        else:
            self.copy_to(result)
        return result

    def copy_to(self, target: Symbol) -> None:
        """Copy into a symbol of the same shape, in the longest runs that both have."""
        outer, length = self.ndim, 1
        while outer and (self.shape[outer - 1] == 1 or self.strides[outer - 1] == target.strides[outer - 1] == length):
            outer, length = outer - 1, length * self.shape[outer - 1]
        out_starts, x_starts = (offsets(self.shape[:outer], each.strides[:outer]) for each in (target, self))
        self.tape.call(
            moves.copy, self.size // 4 + 4 * len(x_starts),
            out=target, out_starts=out_starts, x=self, x_starts=x_starts, x_unit=1, runs=len(x_starts), length=length,
        )  # fmt: skip

    def _by_row(self, kernel: Any, axis: int, keepdims: bool) -> Symbol:
        assert axis == -1
        result = self.tape.new(self.shape[:-1] + (1,) * keepdims)
        self.tape.call(kernel, self.size, out=result, x=self.plain(), rows=result.size, width=self.shape[-1])
        return result

    def max(self, axis: int, keepdims: bool = False) -> Symbol:
        return self._by_row(elementwise.row_maxima, axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Symbol:
        return self.sum(axis, keepdims) / self.shape[axis]

    def sum(self, axis: Any = None, keepdims: bool = False) -> Symbol:
        """Over the last axis, over all the others, or over everything."""
        if isinstance(axis, int):
            return self._by_row(elementwise.row_sums, axis, keepdims)
        width = 1 if axis is None else self.shape[-1]
        rows = self.size // width
        # A product with ones. Narrow rows are first summed several abreast, to fill the vectors.
        fit = max(1, products.FLAT_VECTORS * LANES // width) if rows > 256 else 1
        abreast = math.gcd(rows, 2 ** int(math.log2(fit)))
        total = self
        for count in (rows // abreast, abreast) if 1 < abreast < rows else (rows,):
            total = replace(self.tape.constant(1), shape=(1, count), strides=(0, 0)) @ total.reshape(count, -1)
        return total.reshape(width)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        name = ufunc.__name__
        if name == "matmul":
            return matmul(*inputs)
        if name in DERIVED:
            return DERIVED[name](*inputs)
        if name not in OPERATIONS or method != "__call__":
            return NotImplemented
        result = out[0] if out else self.tape.new(np.broadcast_shapes(*(getattr(x, "shape", ()) for x in inputs)))
        self.tape.operate(name, result, inputs)
        return result


def matmul(a: Symbol, b: Symbol) -> Symbol:
    """`a @ b`. The kernel needs the rows of `b` contiguous, which may take a transposition."""
    (rows, depth), width = a.shape, b.shape[1]
    if depth != len(b):
        raise ValueError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    if not b.is_plain and rows * (depth + width) < b.size:
        return matmul(b.T, a.T.plain()).T.plain()  # two small transpositions instead of a large one
    b, out = b.plain(), a.tape.new((rows, width))
    layout = products.ALONG_K if a.strides[1] == 1 else products.ALONG_M if a.strides[0] == 1 else products.SCATTERED
    product(out, a, offsets((rows,), a.strides[:1]), offsets((depth,), a.strides[1:]), b, width, layout=layout)
    return out


def product(
    out: Symbol, a: Symbol, a_rows: np.ndarray, a_columns: np.ndarray, b: Symbol, width: int, **given: Any
) -> None:
    """Record `products.product`. Arguments that are not given are those of plain matrices."""
    rows, depth, whole_width = len(a_rows), len(a_columns), width * given.get("segments", 1)
    if depth > LONG_PRODUCT and "start" not in given:
        b_rows, firsts = given.pop("b_rows", offsets((depth,), (whole_width,))), range(0, depth, LONG_PRODUCT)
        pieces = out.tape.new((len(firsts), out.size))
        for i, first in enumerate(firsts):
            some, skipped = slice(first, first + LONG_PRODUCT), int(a_columns[first])
            rest = replace(a, place=Place(a.place.buffer, a.place.offset + skipped))
            product(pieces[i : i + 1], rest, a_rows, a_columns[some] - skipped, b, width, **given, b_rows=b_rows[some])
        out[...] = pieces.sum(axis=(0,)).reshape(out.shape)
        return
    # For a few rows, checking the weights would take as long as the product. Training keeps them finite.
    is_trusted = b.place.buffer.slot == ABSOLUTE and rows < 128
    blocks = -(-depth // min(max(CACHE_VALUES // whole_width, 64), products.MOST_DEPTH))
    arguments = {
        "out_rows": offsets((rows,), (whole_width,)),
        "start": out.tape.zeros(whole_width),
        "start_moves": 0,
        "layout": products.SCATTERED,
        "b_rows": offsets((depth,), (whole_width,)),
        "b_checked": 0 if is_trusted else b.size,
        "segments": 1,
        "out_segment": width,
        "b_segment": width,
        "depth_block": -(-depth // (blocks * LANES)) * LANES,
        "row_unit": products.TALL if rows >= min(width, 64) or width < 2 * LANES else 0,
        "tallest": products.TALL,
        "every_k": offsets((depth + 1,), (1,)),
        "scratch": Place(Buffer(slot=SCRATCH)),
    }
    cycles = max(rows, 4) * (depth + 4) * -(-whole_width // LANES) // 2
    out.tape.call(
        products.product, cycles,
        **arguments | given, out=out, a=a, a_rows=a_rows, a_columns=a_columns, b=b, rows=rows, depth=depth, width=width,
    )  # fmt: skip
