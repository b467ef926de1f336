"""Exporting a model to ONNX, so that it can predict where there is no Python. Needs the `onnx` extra."""

import itertools
import json
import os
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import __version__, layers
from minidl.sequential import Sequential
from minidl.support.arguments import Shape, instance
from minidl.support.configurable import is_ours, overrides
from minidl.support.extras import require
from minidl.support.files import write_atomically

onnx = require("onnx", "onnx")

__all__ = ["export"]

# Pinned, because the onnx package defaults to versions newer than most runtimes can read.
OPSET, IR_VERSION = 17, 8
MAX_BYTES = 2_000_000_000  # of weights: one protobuf message holds under 2 GiB
#: A value over this many times its own spread has few digits left in float32.
_FAR = 1e4
#: The methods that decide a layer's output. A subclass that replaces one is no longer the layer we know.
_COMPUTING_METHODS = ("forward", "predict", "normalize", "padded", "margins")


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """Write what `model.predict` computes as an ONNX file (opset 17, IR version 8).

    The input `"x"` is `(batch, *model.input_shape)` and the output is `"y"`. Any batch size works, and images
    keep their channels last. Both are float32, also for a float64 model, because ONNX Runtime cannot convolve
    in float64. But a model that starts with `Embedding` takes int64, and where float32 would lose the digits
    that matter, as of Unix times, that end is float64: the input if a `Standardize` has a mean of over 10,000
    times its spread, and the output if a float64 model's last `Dense` has such a bias.

    The metadata holds JSON lists: `"columns"`, the names in a DataFrame that the model was trained on, and
    `"classes"`, a `Classifier`'s labels in the order of its outputs.

    Args:
        model: A model that is built, of built-in layers, or a fitted estimator from `minidl.sklearn`.
        path: The file to write. If that fails, an earlier file there stays whole.

    Raises:
        ValueError: The model is not built, has a layer of your own, or has over 2 GB of weights.

    Examples:
        >>> import numpy as np, onnxruntime
        >>> from minidl import Dense, Sequential, Softmax
        >>> from minidl.onnx import export
        >>> export(Sequential([Dense(3), Softmax()], input_shape=(4,)), "model.onnx")
        >>> session = onnxruntime.InferenceSession("model.onnx")
        >>> session.run(["y"], {"x": np.ones((7, 4), np.float32)})[0].shape
        (7, 3)
    """
    model, classes = _unwrapped(model)
    shape = model.input_shape
    if shape is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    named = [("the model", model), *model.named_parts("model.")]
    if unknown := [
        f"{type(part).__name__} ({name})"
        for name, part in named
        if isinstance(part, layers.Layer) and not _converter(part)
    ]:
        raise ValueError(
            f"Cannot export {', '.join(unknown)}: only the built-in layers' own forward passes have an ONNX "
            "form. Use built-in layers instead, or export a slice of the model that has no others."
        )
    if (size := 4 * sum(parameter.value.size for parameter in model.state())) > MAX_BYTES:
        raise ValueError(f"An ONNX file holds {MAX_BYTES:,} bytes of weights, but the model has {size:,}.")

    graph, helper = _Graph(model), onnx.helper
    input_type = np.int64 if isinstance(next(iter(_leaves(model)), None), layers.Embedding) else graph.dtype
    graph.nodes.append(helper.make_node("Identity", [graph.layer(model, "x", shape)], ["y"]))
    x = helper.make_tensor_value_info("x", _tensor_type(input_type), ["batch", *shape])
    y = helper.make_tensor_value_info("y", _tensor_type(graph.dtype), ["batch", *model.output_shape(shape)])
    file = helper.make_model(
        helper.make_graph(graph.nodes, "minidl", [x], [y], list(graph.constants.values())),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidl",
        producer_version=__version__,
    )
    names = {"columns": model.seen.columns, "classes": classes}
    helper.set_model_props(file, {key: json.dumps(value, default=str) for key, value in names.items() if value})
    write_atomically(path, file.SerializeToString())


def _unwrapped(model: Any) -> tuple[Sequential, list[Any] | None]:
    """The network, and the labels of its outputs if it is a classifier's."""
    if not hasattr(model, "get_params"):
        return instance("model", model, Sequential), None
    if not hasattr(model, "model_"):
        raise ValueError(
            f"export takes a fitted Classifier or Regressor, but this {type(model).__name__} has no model_. "
            "Call fit first, or pass a search's best_estimator_. A pipeline's other steps cannot be exported."
        )
    return model.model_, model.classes_.tolist() if hasattr(model, "classes_") else None


def _leaves(model: Sequential) -> list[layers.Layer]:
    """The layers in the order that they run, looking inside nested models."""
    return [leaf for layer in model for leaf in (_leaves(layer) if isinstance(layer, Sequential) else [layer])]


def _is_far(centre: np.ndarray, spread: np.ndarray) -> bool:
    return bool(((spread > 0) & (np.abs(centre) > _FAR * spread)).any())


def _has_far_bias(layer: layers.Layer, earlier: list[layers.Layer]) -> bool:
    if not isinstance(layer, layers.Dense) or layer in earlier:
        return False
    return _is_far(layer.bias.value, np.linalg.norm(layer.weights.value, axis=0))


def _runs_in_float64(layer: layers.Layer) -> bool:
    return isinstance(layer, layers.Standardize | layers.Dense | layers.Flatten | layers.Reshape | layers.Dropout)


def _tensor_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class _Graph:
    """The nodes and constants so far. Each method returns the name of the value that it adds."""

    def __init__(self, model: Sequential) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[Hashable, Any] = {}
        leaves, is_wide = _leaves(model), model.dtype == np.float64
        # A float32 model keeps an input's digits only in its first layer, and runtimes lack float64 for many others.
        early = itertools.takewhile(_runs_in_float64, leaves if is_wide else leaves[:1])
        far = [
            each
            for each in early
            if isinstance(each, layers.Standardize) and _is_far(each.mean.value, each.spread.value)
        ]
        #: The layer after which float32 is enough, and the one from which it is not.
        self.narrows_after = far[-1] if far else None
        self.widens_at = last if is_wide and leaves and _has_far_bias(last := leaves[-1], leaves[:-1]) else None
        #: The type of the values at this point.
        self.dtype: type = np.float64 if far else np.float32

    def layer(self, layer: layers.Layer, x: str, shape: Shape) -> str:
        convert = _converter(layer)
        assert convert is not None
        y = convert(self, layer, self.cast(x, np.float64) if layer is self.widens_at else x, shape)
        return self.cast(y, np.float32) if layer is self.narrows_after else y

    def cast(self, x: str, dtype: type) -> str:
        """Compute in this type from here on."""
        self.dtype = dtype
        return self.op("Cast", x, to=_tensor_type(dtype))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def channels_first(self, kind: str, x: str, shape: Shape, *inputs: str, **attributes: Any) -> str:
        """An operator that wants channels on axis 1. Runtimes cancel the transposes between two such."""
        last = len(shape)
        if last == 1:
            return self.op(kind, x, *inputs, **attributes)
        y = self.op(kind, self.op("Transpose", x, perm=[0, last, *range(1, last)]), *inputs, **attributes)
        return self.op("Transpose", y, perm=[0, *range(2, last + 1), 1])

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, key: Hashable = None) -> str:
        name = f"constant_{len(self.constants)}"
        key = (key or name, self.dtype)
        if key not in self.constants:
            with np.errstate(over="ignore"):
                array = np.asarray(value, dtype or self.dtype)
            if not np.isfinite(array).all():
                raise ValueError(f"Weights must be finite in float32, but one is {np.abs(value).max():g}.")
            self.constants[key] = onnx.numpy_helper.from_array(array, name)
        return self.constants[key].name

    def weights(self, *parameters: layers.Parameter) -> list[str]:
        """Each parameter as a constant, stored once however many layers share it."""
        return [self.constant(parameter.value, key=parameter) for parameter in parameters]


_Converter = Callable[[_Graph, Any, str, Shape], str]


def _converter(layer: layers.Layer) -> _Converter | None:
    kind = next(base for base in type(layer).__mro__ if is_ours(base))
    return None if overrides(layer, *_COMPUTING_METHODS) else _CONVERTERS.get(kind)


def _chain(graph: _Graph, chain: Sequential | layers.Residual, x: str, shape: Shape) -> str:
    for layer in chain.layers:
        x, shape = graph.layer(layer, x, shape), layer.output_shape(shape)
    return x


def _residual(graph: _Graph, layer: layers.Residual, x: str, shape: Shape) -> str:
    return graph.op("Add", x, _chain(graph, layer, x, shape))


def _dense(graph: _Graph, layer: layers.Dense, x: str, shape: Shape) -> str:
    return graph.op("Gemm", x, *graph.weights(layer.weights, layer.bias))


def _window(layer: layers.windows.Windowed, shape: Shape) -> dict[str, Any]:
    (top, bottom), (left, right) = layer.margins(shape)
    return {"kernel_shape": layer.size, "strides": layer.stride, "pads": [top, left, bottom, right]}


def _conv(graph: _Graph, layer: layers.Conv2D, x: str, shape: Shape) -> str:
    kernels = graph.constant(layer.weights.value.transpose(3, 2, 0, 1), key=(layer.weights, "filters first"))
    return graph.channels_first("Conv", x, shape, kernels, *graph.weights(layer.bias), **_window(layer, shape))


def _pool(kind: str) -> _Converter:
    return lambda graph, layer, x, shape: graph.channels_first(kind, x, shape, **_window(layer, shape))


def _global_pool(graph: _Graph, layer: layers.GlobalAvgPool2D, x: str, shape: Shape) -> str:
    return graph.op("Flatten", graph.channels_first("GlobalAveragePool", x, shape))


def _reshape(graph: _Graph, layer: layers.Reshape, x: str, shape: Shape) -> str:
    return graph.op("Reshape", x, graph.constant([-1, *layer.output_shape(shape)], np.int64))


def _batch_norm(graph: _Graph, layer: layers.BatchNorm, x: str, shape: Shape) -> str:
    weights = graph.weights(layer.scale, layer.offset, layer.mean, layer.variance)
    return graph.channels_first("BatchNormalization", x, shape, *weights, epsilon=layer.eps)


def _layer_norm(graph: _Graph, layer: layers.LayerNorm, x: str, shape: Shape) -> str:
    return graph.op("LayerNormalization", x, *graph.weights(layer.scale, layer.offset), epsilon=layer.eps)


def _standardize(graph: _Graph, layer: layers.Standardize, x: str, shape: Shape) -> str:
    mean, remainder, spread = graph.weights(layer.mean, layer.remainder, layer.spread)
    return graph.op("Div", graph.op("Sub", graph.op("Sub", x, mean), remainder), spread)


def _embedding(graph: _Graph, layer: layers.Embedding, x: str, shape: Shape) -> str:
    indices = graph.op("Cast", x, to=onnx.TensorProto.INT64)
    # Gather would quietly read -1 as the last row. Past the end, it is an error, as it is in predict.
    negative = graph.op("Less", indices, graph.constant(0, np.int64))
    indices = graph.op("Where", negative, graph.constant(layer.count, np.int64), indices)
    return graph.op("Gather", *graph.weights(layer.weights), indices)


def _gelu(graph: _Graph, layer: layers.GELU, x: str, shape: Shape) -> str:
    op, constant = graph.op, graph.constant
    slope = op("Add", op("Mul", op("Mul", x, x), constant(layer.CUBIC)), constant(layer.LINEAR))
    gate = op("Mul", op("Add", op("Tanh", op("Mul", x, slope)), constant(1)), constant(0.5))
    return op("Mul", x, gate)


def _operator(kind: str) -> _Converter:
    return lambda graph, layer, x, shape: graph.op(kind, x)


_CONVERTERS: dict[type, _Converter] = {
    Sequential: _chain,
    layers.Residual: _residual,
    layers.Dense: _dense,
    layers.Conv2D: _conv,
    layers.MaxPool2D: _pool("MaxPool"),
    layers.AvgPool2D: _pool("AveragePool"),
    layers.GlobalAvgPool2D: _global_pool,
    layers.Flatten: _reshape,
    layers.Reshape: _reshape,
    layers.BatchNorm: _batch_norm,
    layers.LayerNorm: _layer_norm,
    layers.Standardize: _standardize,
    layers.Embedding: _embedding,
    layers.Dropout: _operator("Identity"),
    layers.RandomShift: _operator("Identity"),
    layers.Sigmoid: _operator("Sigmoid"),
    layers.Softmax: _operator("Softmax"),
    layers.Tanh: _operator("Tanh"),
    layers.ReLU: _operator("Relu"),
    layers.LeakyReLU: lambda graph, layer, x, shape: graph.op("LeakyRelu", x, alpha=layer.slope),
    layers.GELU: _gelu,
}
