"""An ONNX graph that is being written, and its values, on which arithmetic adds nodes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from minidl.layers import Layer, Parameter
from minidl.support import require

onnx = require("onnx", "onnx")

_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_COMPARISONS = {"less": "Less", "greater": "Greater", "greater_equal": "GreaterOrEqual", "equal": "Equal"}


def tensor_type(dtype: DTypeLike) -> int:
    """ONNX's number for a dtype."""
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(eq=False)
class Value(NDArrayOperatorsMixin):
    """An array in the graph. Comparisons give 0 or 1 in its own dtype, so the layers' own formulas run on it."""

    graph: Graph
    name: str
    dtype: type

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        if ufunc is np.floor_divide:
            return self.graph.op("Floor", inputs[0] / inputs[1])
        if ufunc.__name__ in _COMPARISONS:
            return self.graph.op(_COMPARISONS[ufunc.__name__], *inputs, dtype=np.bool_).astype(self.dtype)
        return self.graph.op(_ARITHMETIC[ufunc.__name__], *inputs)

    def astype(self, dtype: type) -> Value:
        return self if dtype == self.dtype else self.graph.op("Cast", self, dtype=dtype, to=tensor_type(dtype))

    def transpose(self, *axes: int) -> Value:
        return self.graph.op("Transpose", self, perm=axes)

    def reshape(self, *shape: int) -> Value:
        """A size of 0 keeps that axis as it is."""
        return self.graph.op("Reshape", self, self.graph.integers(shape))

    def at_least(self, floor: float) -> Value:
        return self.graph.op("Max", self, floor)

    def sum(self, axis: int) -> Value:
        return self.graph.op("ReduceSum", self, self.graph.integers([axis]), keepdims=0)

    def cumsum(self, axis: int) -> Value:
        return self.graph.op("CumSum", self, self.graph.integers(axis))

    def length(self, axis: int) -> Value:
        """The size of an axis when the graph runs, as a float."""
        shape = self.graph.op("Shape", self, dtype=np.int64)
        return self.graph.op("Gather", shape, self.graph.integers(axis)).astype(np.float32)

    def places(self) -> Value:
        """0, 1, 2 and so on for each step of a sequence."""
        return self.graph.op("Range", 0, self.length(1), 1)


class Graph:
    """The nodes and constants so far."""

    def __init__(self, wide_layers: list[Layer]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[Hashable, Any] = {}
        #: The layers that compute in float64.
        self.wide_layers = wide_layers
        #: As `ctx.real_steps`, for the layer that is being written.
        self.real_steps: Value | None = None

    def op(self, kind: str, *inputs: Any, dtype: type | None = None, **attributes: Any) -> Value:
        """An operator's output. Parameters, arrays and numbers become constants of the other inputs' dtype."""
        return self.outputs(1, kind, *inputs, dtype=dtype, **attributes)[0]

    def outputs(self, count: int, kind: str, *inputs: Any, dtype: type | None = None, **attributes: Any) -> list[Value]:
        """`op` for an operator with several outputs."""
        typed = (each.dtype for each in inputs if isinstance(each, Value) and each.dtype is not np.bool_)
        given = next(typed, np.float32)
        names = [(each if isinstance(each, Value) else self.constant(each, given)).name for each in inputs]
        name = f"{kind}_{len(self.nodes)}"
        results = [Value(self, f"{name}_{i}", dtype or given) for i in range(count)]
        self.nodes.append(onnx.helper.make_node(kind, names, [each.name for each in results], name, **attributes))
        return results

    def where(self, condition: Value, chosen: Any, other: Any) -> Value:
        """`np.where`."""
        return self.op("Where", condition.astype(np.bool_), chosen, other)

    def channels_first(self, kind: str, x: Value, rank: int, *inputs: Any, **attributes: Any) -> Value:
        """An operator that wants channels on axis 1, for rows of this rank. Runtimes cancel needless transposes."""
        if rank == 1:
            return self.op(kind, x, *inputs, **attributes)
        y = self.op(kind, x.transpose(0, rank, *range(1, rank)), *inputs, **attributes)
        return y.transpose(0, *range(2, rank + 1), 1)

    def integers(self, values: ArrayLike) -> Value:
        """A constant of int64."""
        return self.constant(values, np.int64)

    def constant(self, value: ArrayLike | Parameter, dtype: Any = np.float32, key: Hashable = None) -> Value:
        """A constant. A parameter, or whatever has the same `key`, is stored once however many layers share it."""
        name = f"constant_{len(self.constants)}"
        if isinstance(value, Parameter):
            return self.constant(value.value, dtype, key=value)
        key = (key or name, dtype)
        if key not in self.constants:
            with np.errstate(over="ignore"):
                array = np.asarray(value, dtype)
            if not np.isfinite(array).all():
                raise ValueError(f"Weights must be finite in float32, but one is {np.abs(value).max():g}.")
            self.constants[key] = onnx.numpy_helper.from_array(array, name)
        return Value(self, self.constants[key].name, dtype)
