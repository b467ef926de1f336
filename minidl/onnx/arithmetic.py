"""NumPy's ufuncs, reductions and products on a graph's values."""

import functools
import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.composites import axes_of
from minidl.autodiff.following import Array, Unsupported
from minidl.autodiff.functions import log_sum_exp
from minidl.onnx.graph import BOOL, INT, active
from minidl.onnx.values import Size, Value, example_of, factors_of, is_same

_OPERATORS = """subtract:Sub negative:Neg positive:Identity absolute:Abs fabs:Abs sign:Sign minimum:Min exp:Exp
    log:Log sqrt:Sqrt reciprocal:Reciprocal sin:Sin cos:Cos tan:Tan arcsin:Asin arccos:Acos arctan:Atan sinh:Sinh
    cosh:Cosh tanh:Tanh arcsinh:Asinh arccosh:Acosh arctanh:Atanh rint:Round isnan:IsNaN isinf:IsInf less:Less
    less_equal:LessOrEqual greater:Greater greater_equal:GreaterOrEqual equal:Equal multiply:Mul"""
_LOGIC = {np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not"}
_BITWISE = {np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not"}


def broadcast_shape(*shapes: Any) -> list[Any]:
    """`np.broadcast_shapes`. Of two free sizes, either may turn out to be 1."""
    result: list[Any] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_same(size, 1) or is_same(size, known := result[axis]):
                continue
            if isinstance(size, Size) and isinstance(known, Size):
                result[axis] = np.maximum(known, size)
            elif isinstance(known, Size) or is_same(known, 1):
                result[axis] = size
    return result


def common(*arrays: Any) -> list[Array]:
    """The arrays as values of the dtype that NumPy would give them together."""
    graph = active.get()
    dtype = np.result_type(*[graph.value(each).dtype if np.ndim(each) else _weak(each) for each in arrays])
    return [graph.value(each, dtype) for each in arrays]


def _weak(scalar: Any) -> Any:
    return scalar.example if isinstance(scalar, Size) else getattr(scalar, "dtype", scalar)


def _operator(kind: str, *inputs: Array) -> Array:
    return active.get().op(kind, *inputs, shape=broadcast_shape(*[each.shape for each in inputs]))


def _elementwise(ufunc: np.ufunc, form: Callable[..., Array] | str) -> Callable[..., Array]:
    """The rule of a ufunc, given its operator or a formula, which gets values of the dtypes that NumPy computes in."""

    def rule(*inputs: Any) -> Array:
        graph = active.get()
        inputs = tuple(map(graph.size, inputs))
        kinds = [each.dtype if isinstance(each, Value) else np.asarray(each).dtype for each in inputs]
        is_of_sizes = not any(type(each) is Value or np.ndim(each) for each in inputs)
        if is_of_sizes:
            kinds = [INT if kind == BOOL and ufunc not in _BITWISE else kind for kind in kinds]  # as in Python
        *dtypes, result_dtype = ufunc.resolve_dtypes((*kinds, None))
        if ufunc in _BITWISE and result_dtype != BOOL:
            raise Unsupported("whole numbers")
        is_logic = ufunc in _LOGIC or ufunc in _BITWISE  # ONNX does nothing else with booleans
        values = [
            graph.value(each, BOOL if is_logic else INT if dtype == BOOL else dtype)
            for each, dtype in zip(inputs, dtypes, strict=True)
        ]
        values = [Value(graph, each.current_name(), each.dtype, each.shape) for each in values]
        result = _operator(form, *values) if isinstance(form, str) else form(*values)
        if isinstance(form, str) and form.startswith(("Is", "Less", "Greater", "Equal")):
            result.dtype = BOOL
        result = graph.value(result, result_dtype)
        return _as_size(result, ufunc, inputs, dtypes) if is_of_sizes else result

    return rule


def _as_size(result: Array, ufunc: np.ufunc, inputs: Any, dtypes: Any) -> Size:
    example = ufunc(*[np.array(example_of(each), dtype) for each, dtype in zip(inputs, dtypes, strict=True)]).item()
    axes = frozenset().union(*[each.axes for each in inputs if isinstance(each, Size)])
    factors = factors_of(*inputs) if ufunc is np.multiply and result.dtype == INT else ()
    return Size(result.graph, result.name, result.dtype, (), example=example, axes=axes, factors=factors)


def _add(a: Array, b: Array) -> Array:
    graph = active.get()
    if (
        (product := graph.source(a.name, "MatMul"))
        and a.ndim == 2
        and a.dtype.kind == "f"
        and b.ndim == 1
        and is_same(b.shape[0], a.shape[1])
    ):
        return graph.op("Gemm", *[Value(graph, name, a.dtype, a.shape) for name in product.inputs], b)
    return _operator("Add", a, b)


def _is_number(name: str, number: float) -> bool:
    array = active.get().constants.get(name) if name.startswith("constant") else None
    return array is not None and array.ndim == 0 and bool(array == number)


def _divide(a: Array, b: Array) -> Array:
    """A sigmoid or a softmax, written in the usual way, becomes the one operator that runtimes are quick at."""
    graph = active.get()
    if (total := graph.source(b.name, "Add")) and _is_number(a.name, 1) and _is_number(total.inputs[0], 1):
        power = graph.source(total.inputs[1], "Exp")
        if negated := power and graph.source(power.inputs[0], "Neg"):
            return graph.op("Sigmoid", Value(graph, negated.inputs[0], b.dtype, b.shape))
    if (power := graph.source(a.name, "Exp")) and a.ndim and (lowered := graph.source(power.inputs[0], "Sub")):
        scores, last = Value(graph, lowered.inputs[0], a.dtype, a.shape), a.ndim - 1
        total, top = graph.source(b.name, "ReduceSum"), graph.source(lowered.inputs[1], "ReduceMax")
        is_by_total = total and total[1:3] == ((a.name, graph.integers([last]).name), (("keepdims", 1),))
        if is_by_total and top and top[1:3] == ((scores.name,), (("axes", (last,)), ("keepdims", 1))):
            return graph.op("Softmax", scores)
    return _operator("Div", a, b)


def _maximum(a: Array, b: Array) -> Array:
    return _operator("Relu", a) if a.dtype.kind == "f" and _is_number(b.name, 0) else _operator("Max", a, b)


def _remainder(a: Any, b: Any) -> Any:
    shape, is_float = broadcast_shape(a.shape, b.shape), a.dtype.kind == "f"
    rest: Any = active.get().op("Mod", a, b, shape=shape, fmod=int(is_float))
    return np.where(rest * np.sign(b) < 0, rest + b, rest) if is_float else rest  # fmod has the sign of a


def _floor_divide(a: Any, b: Any) -> Any:
    quotient = _operator("Div", a - a % b, b)
    return np.rint(quotient) if a.dtype.kind == "f" else quotient


def _log1p(x: Array) -> Array:
    """Near 0, the logarithm of the rounded sum is scaled back by what the rounding did."""
    rounded = 1 + x - 1
    return np.where(rounded == 0, x, np.log(1 + x) * np.where(x < 1, x / rounded, 1))


def _arctan2(y: Array, x: Array) -> Array:
    angle = np.where(y == 0, 0, np.arctan(y / abs(x)))
    return np.where(x < 0, np.where(y < 0, -math.pi, math.pi) - angle, angle)


def _if_floats(kind: str) -> Callable[[Array], Array]:
    return lambda x: _operator(kind if x.dtype.kind == "f" else "Identity", x)


_FORMS: dict[Any, Any] = {
    **{getattr(np, name): kind for name, kind in (pair.split(":") for pair in _OPERATORS.split())},
    **_LOGIC,
    **_BITWISE,
    np.add: _add,
    np.divide: _divide,
    np.maximum: _maximum,
    np.remainder: _remainder,
    np.floor_divide: _floor_divide,
    np.power: lambda a, b: a * a if _is_number(b.name, 2) else _operator("Pow", a, b),
    np.floor: _if_floats("Floor"),
    np.ceil: _if_floats("Ceil"),
    np.trunc: lambda x: np.sign(x) * np.floor(abs(x)),
    np.not_equal: lambda a, b: ~(a == b),
    np.isfinite: lambda x: abs(x) < np.inf,
    np.square: lambda x: x * x,
    np.cbrt: lambda x: np.sign(x) * abs(x) ** (1 / 3),
    np.hypot: lambda a, b: np.sqrt(a * a + b * b),
    np.exp2: lambda x: 2.0**x,
    np.expm1: lambda x: np.tanh(x / 2) * (np.exp(x) + 1),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.log1p: _log1p,
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -abs(a - b)))),
    np.arctan2: _arctan2,
}


def _where(test: Any, a: Any, b: Any) -> Array:
    graph, (a, b) = active.get(), common(a, b)
    if a.dtype == BOOL:
        return _where(test, a.astype(INT), b.astype(INT)).astype(BOOL)
    test = graph.value(test, BOOL)
    return graph.op("Where", test, a, b, shape=broadcast_shape(test.shape, a.shape, b.shape), dtype=a.dtype)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = x.copy() if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _reduction(kind: str) -> Callable[..., Array]:
    def reduce(x: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        graph, axes = active.get(), axes_of(x, axis)
        shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]
        is_extreme = kind in ("ReduceMax", "ReduceMin")
        dtype = x.dtype if is_extreme or x.dtype.kind == "f" else float if kind == "ReduceMean" else INT
        numbers = graph.value(x, INT if dtype == BOOL else dtype)
        if not axes:
            return x.astype(dtype)
        if kind == "ReduceSum":  # the one whose axes are an input
            return graph.op(kind, numbers, graph.integers(axes), shape=shape, keepdims=int(keepdims))
        return graph.op(kind, numbers, shape=shape, axes=axes, keepdims=int(keepdims)).astype(dtype)

    return reduce


def _place_of(kind: str) -> Callable[..., Array]:
    def find(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
        axes = axes_of(x, axis)
        shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keepdims or i not in axes]
        numbers = (x.reshape(-1) if axis is None else x).astype(x.dtype if x.dtype != BOOL else float)
        kept = [1 if i == axes[0] else size for i, size in enumerate(numbers.shape)]
        return active.get().op(kind, numbers, shape=kept, dtype=INT, axis=axes[0]).reshape(shape)

    return find


def _cumsum(x: Any, axis: int | None = None) -> Array:
    x = (x.reshape(-1) if axis is None else x).astype(x.dtype if x.dtype.kind == "f" else INT)
    return active.get().op("CumSum", x, np.array(axis or 0))


def _sort(
    x: Array, axis: int = -1, kind: Any = None, *, stable: Any = None, descending: Any = False, output: int = 0
) -> Array:
    if axis is None:
        return _sort(x.reshape(-1), descending=descending, output=output)
    graph = active.get()
    count = graph.integers([x.shape[axis]])
    dtype = INT if output else x.dtype
    return graph.outputs(2, "TopK", x, count, shape=None, dtype=dtype, axis=axis, largest=int(bool(descending)))[output]


def _matmul(a: Array, b: Array) -> Array:
    a, b = common(a, b)
    if b.ndim == 1:
        return _matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return _matmul(a[None], b)[..., 0, :]
    if a.dtype == BOOL:
        return _matmul(a * 1.0, b) > 0
    shape = [*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return active.get().op("MatMul", a, b, shape=shape)


def _einsum(formula: Any, *arrays: Array, optimize: Any = False) -> Array:
    left, arrow, result = str(formula).replace(" ", "").partition("->")
    if not arrow:
        raise Unsupported("no -> in its formula")
    values, terms = common(*arrays), left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in formula)
    extra = [x.ndim - len(term.replace("...", "")) for x, term in zip(values, terms, strict=True)]
    counted = zip([*terms, result], [*extra, max(extra)], strict=True)
    *terms, result = [term.replace("...", spare[:count][::-1]) for term, count in counted]
    sizes: dict[str, Any] = {}
    for x, term in zip(values, terms, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            (sizes[letter],) = broadcast_shape([sizes.get(letter, 1)], [size])
    spread = [np.broadcast_to(x, [sizes[letter] for letter in term]) for x, term in zip(values, terms, strict=True)]
    y = active.get().op("Einsum", *spread, shape=map(sizes.get, result), equation=f"{','.join(terms)}->{result}")
    return y.viewing(values[0]) if len(values) == 1 else y


RULES: dict[Any, Callable[..., Any]] = {
    **{ufunc: _elementwise(ufunc, form) for ufunc, form in _FORMS.items()},
    np.where: _where,
    np.clip: _clip,
    **dict.fromkeys([np.round, np.around], lambda x, decimals=0: np.rint(x * 10.0**decimals) / 10.0**decimals),
    np.sum: _reduction("ReduceSum"),
    np.mean: _reduction("ReduceMean"),
    np.prod: _reduction("ReduceProd"),
    **dict.fromkeys([np.max, np.amax], _reduction("ReduceMax")),
    **dict.fromkeys([np.min, np.amin], _reduction("ReduceMin")),
    np.any: lambda x, axis=None, *, keepdims=False: (x != 0).sum(axis, keepdims=keepdims) > 0,
    np.all: lambda x, axis=None, *, keepdims=False: (x == 0).sum(axis, keepdims=keepdims) == 0,
    np.count_nonzero: lambda x, axis=None, *, keepdims=False: (x != 0).sum(axis, keepdims=keepdims),
    np.argmax: _place_of("ArgMax"),
    np.argmin: _place_of("ArgMin"),
    np.cumsum: _cumsum,
    np.logaddexp.reduce: log_sum_exp,
    np.sort: _sort,
    np.argsort: functools.partial(_sort, output=1),
    np.matmul: _matmul,
    np.einsum: _einsum,
    "erf": lambda x: active.get().op("Erf", x * 1.0 if x.dtype.kind != "f" else x),
}
