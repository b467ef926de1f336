"""An ONNX graph that is being written."""

import hashlib
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from minidl.autodiff.following import Array
from minidl.layers import Parameter
from minidl.onnx.values import BATCH, Size, Value
from minidl.support import require

onnx = require("onnx", "onnx")

#: The graph to which a rule adds.
active: ContextVar[Graph] = ContextVar("active")
INT, BOOL = np.dtype(np.int64), np.dtype(bool)


def tensor_type(dtype: DTypeLike) -> int:
    """ONNX's number for a dtype."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Node(NamedTuple):
    kind: str
    inputs: tuple[str, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()
    outputs: int = 1


class Graph:
    """The nodes and constants so far.

    `len(x)` can only give a plain number, so `rows` is first a prime, whose multiples are then taken for
    multiples of the batch size. That reading is checked: given the `first` graph, one for any other number of rows
    reads the numbers at the same places in the same way, and must come out the same.
    """

    def __init__(self, rules: dict[Any, Any], rows: int, first: Graph | None = None) -> None:
        self.rules, self.rows = rules, rows
        self.names: dict[Node, str] = {}
        #: By the name of its first output, each node and the layer that added it.
        self.nodes: dict[str, tuple[Node, str]] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.weight_names: dict[tuple[Hashable, np.dtype], str] = {}
        #: The layer that is being written, and the dtype of its floats.
        self.place = "the model"
        self.float: np.dtype = np.dtype(np.float32)
        #: The free axes whose lengths the code needed as plain numbers, each with the layer that did.
        self.fixed: dict[str, str] = {}
        #: The first refusal, in case the code catches it.
        self.refusal: ValueError | None = None
        #: The values that were used as the numbers of a table's rows.
        self.indices: set[str] = set()
        self.sizes: dict[str, Size] = {}
        self.readings: list[bool] = []
        self.first_readings = iter(first.readings) if first else None

    def refuse(self, cause: str) -> NoReturn:
        self.refusal = self.refusal or ValueError(f"Cannot export {self.place}: {cause}.")
        raise self.refusal

    def lacks(self, operation: str) -> NoReturn:
        self.refuse(f"{operation} has no ONNX form")

    def fix(self, axes: Iterable[str]) -> None:
        self.fixed = dict.fromkeys(axes, self.place) | self.fixed

    def input(self, name: str, shape: Iterable[Any], free: dict[int, str], dtype: DTypeLike) -> Array:
        """An input with rows of this shape, of which the `free` axes have names. Its own type is chosen later."""
        given = Value(self, name, np.dtype(dtype), (self.rows, *shape))
        sizes = list(given.shape)
        for axis, label in ({0: BATCH} | free).items():
            sizes[axis] = self.sizes.setdefault(label, self.measured(given, axis, sizes[axis], frozenset([label])))
        return self.op("Cast", given, shape=sizes, to=tensor_type(dtype))

    def op(self, kind: str, *inputs: Any, shape: Any = None, dtype: Any = None, **attributes: Any) -> Array:
        """An operator's output, by default like its first input. None is an input that is left out."""
        return self.outputs(1, kind, *inputs, shape=shape, dtype=dtype, **attributes)[0]

    def outputs(
        self, count: int, kind: str, x: Any, *more: Any, shape: Any = None, dtype: Any = None, **settings: Any
    ) -> list[Array]:
        """`op` for an operator with several outputs. What has been computed already is used again."""
        x = self.value(x)
        inputs = ["" if each is None else self.value(each).current_name() for each in (x, *more)]
        attributes = [(key, tuple(each) if isinstance(each, list) else each) for key, each in settings.items()]
        node = Node(kind, tuple(inputs), tuple(attributes), count)
        name = self.names.setdefault(node, f"{kind}_{len(self.names)}")
        self.nodes.setdefault(name, (node, self.place))
        like = np.dtype(x.dtype if dtype is None else dtype), x.shape if shape is None else tuple(shape)
        return [Value(self, each, *like) for each in _output_names(name, count)]

    def source(self, name: str, kind: str) -> Node | None:
        """The node that gave this output, if it is of this kind."""
        return self.nodes[name][0] if name in self.nodes and self.nodes[name][0].kind == kind else None

    def measured(self, x: Array, axis: int, example: int, axes: frozenset[str]) -> Size:
        """The length of an axis, as it is found when the file runs."""
        length = self.op("Gather", self.op("Shape", x, dtype=INT), np.array(axis))
        return Size(self, length.name, INT, (), example=example, axes=axes)

    def size(self, number: Any) -> Any:
        """The number, or the multiple of the batch size that it stands for."""
        if isinstance(number, Value) or not isinstance(number, int | np.integer):
            return number
        times, rest = divmod(int(number), self.rows)
        if not self._reads(times != 0 and not rest) or rest:
            return number
        return self.sizes[BATCH] if times == 1 else self.sizes[BATCH] * np.array(times)

    def _reads(self, answer: bool) -> bool:
        self.readings.append(answer)
        return answer if self.first_readings is None else next(self.first_readings, False)

    def held_as(self, dtype: DTypeLike) -> np.dtype:
        """The dtype of the value that stands for an array of this one."""
        dtype = np.dtype(dtype)
        if dtype not in (bool, np.int32, np.int64, np.float32, np.float64):
            self.lacks(f"an array of {dtype}")
        return self.float if dtype.kind == "f" else dtype

    def value(self, x: Any, dtype: DTypeLike | None = None) -> Array:
        """Any array, number or parameter as a value, in this dtype if one is given."""
        x = self.weights(x, x.stored) if isinstance(x, Parameter) else self.size(x)
        if not isinstance(x, Value):
            return self._plain_array(np.asarray(x), self.held_as(np.asarray(x).dtype if dtype is None else dtype))
        if dtype is None or self.held_as(dtype) == x.dtype:
            return x
        return self.op("Cast", x, dtype=self.held_as(dtype), to=tensor_type(self.held_as(dtype)))

    def _plain_array(self, array: np.ndarray, dtype: np.dtype) -> Array:
        """One that was made for the batch, as by `np.zeros((len(x), 3))` or `np.arange(len(x))`, stays free."""
        shape = [*map(self.size, array.shape)]
        for axis in (axis for axis, size in enumerate(shape) if isinstance(size, Size)):
            is_repeated = np.array_equal(array.min(axis), array.max(axis))
            if self._reads(is_repeated) and is_repeated:
                return np.broadcast_to(self.value(array.take([0], axis), dtype), shape)
            if array.size == array.shape[axis] and (array.ravel() == np.arange(array.size)).all():
                return self.range(shape[axis]).reshape(shape).astype(dtype)
        return self.constant(array.astype(dtype))

    def constant(self, array: np.ndarray) -> Array:
        digest = hashlib.blake2b(f"{array.dtype}{array.shape}".encode() + array.tobytes(), digest_size=8).hexdigest()
        self.constants[f"constant_{digest}"] = array
        return Value(self, f"constant_{digest}", array.dtype, array.shape)

    def weights(self, key: Hashable, array: np.ndarray) -> Array:
        """A constant that is stored once for each `key`, however many layers share it."""
        name = self.weight_names.setdefault((key, self.float), f"weights_{len(self.weight_names)}")
        self.constants[name] = array
        return Value(self, name, self.float, array.shape)

    def integers(self, sizes: Iterable[Any]) -> Array:
        """Numbers and sizes as one vector."""
        sizes = list(sizes)
        if not any(isinstance(each, Value) for each in sizes):
            return self.constant(np.array(sizes, INT))
        parts = [
            self.op("Unsqueeze", self.value(each, INT), self.integers([0]))
            if isinstance(each, Value)
            else self.integers([each])
            for each in sizes
        ]
        return self.op("Concat", *parts, shape=[len(parts)], axis=0)

    def range(self, length: Any) -> Array:
        """`np.arange`."""
        return self.op("Range", np.array(0), length, np.array(1), shape=[length])

    def channels_first(self, kind: str, x: Array, *inputs: Any, shape: Any = None, **attributes: Any) -> Array:
        """An operator that wants channels on axis 1. Runtimes cancel needless transposes."""
        y = self.op(kind, np.moveaxis(x, -1, 1), *inputs, **attributes)
        return Value(self, np.moveaxis(y, 1, -1).name, x.dtype, tuple(shape or x.shape))

    def needed_for(self, names: Iterable[str]) -> tuple[list[Any], list[Any]]:
        """The nodes and the constants on which these values depend, in ONNX's own form."""
        needed, nodes = set(names), []
        for name, (node, place) in reversed(self.nodes.items()):
            if needed.intersection(outputs := _output_names(name, node.outputs)):
                needed.update(node.inputs)
                label = f"{name} in {place}"
                nodes.append(onnx.helper.make_node(node.kind, node.inputs, outputs, label, **dict(node.attributes)))
        dtypes = {name: dtype for (_, dtype), name in self.weight_names.items()}
        arrays = ((name, array) for name, array in self.constants.items() if name in needed)
        return nodes[::-1], [_tensor(name, array, dtypes.get(name)) for name, array in arrays]


def _output_names(name: str, count: int) -> list[str]:
    return [name, *(f"{name}_{i}" for i in range(1, count))]


def _tensor(name: str, array: np.ndarray, weights_dtype: np.dtype | None) -> Any:
    with np.errstate(over="ignore"):
        narrowed = np.asarray(array, weights_dtype)
    if weights_dtype is not None and not np.isfinite(narrowed).all():
        raise ValueError(f"Weights must be finite in float32, but one is {np.abs(array).max():g}.")
    return onnx.numpy_helper.from_array(narrowed, name)
