"""Exporting a model to ONNX, so that it can predict where there is no Python. Needs the `onnx` extra."""

import json
import os
from typing import Any

import numpy as np

from minidl import __version__, layers
from minidl.onnx import signature
from minidl.onnx.converters import converter, write
from minidl.onnx.graph import Graph, Value, onnx, tensor_type
from minidl.sequential import Sequential
from minidl.support import instance
from minidl.support.files import write_atomically

__all__ = ["export"]

# Pinned, because the onnx package defaults to versions newer than most runtimes can read.
OPSET, IR_VERSION = 17, 8
MAX_BYTES = 2_000_000_000  # of weights: one protobuf message holds under 2 GiB


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """Write what `model.predict` computes as an ONNX file (opset 17, IR version 8).

    The input is `"x"` and the output is `"y"`. Any batch size works, as does any length or image size that the
    model takes, and images keep their channels last. Both are float32, also for a float64 model, because ONNX
    Runtime cannot convolve in float64. But an input that holds only indices for `Embedding` is int64. And where
    float32 would lose the digits that matter, as of Unix times, that end is float64: the input if a `Standardize`
    has a mean of over 10,000 times its spread, and the output if a float64 model's last `Dense` has such a bias.

    The metadata holds JSON lists: `"columns"`, the names in a DataFrame that the model was trained on, and
    `"classes"`, a `Classifier`'s labels in the order of its outputs.

    Args:
        model: A model that is built, of built-in layers, or a fitted estimator from `minidl.sklearn`.
        path: The file to write. If that fails, an earlier file there stays whole.

    Raises:
        ValueError: The model is not built, has a layer of your own, or has over 2 GB of weights.

    Examples:
        >>> import numpy as np
        >>> from onnx.reference import ReferenceEvaluator  # or onnxruntime.InferenceSession, which is far quicker
        >>> from minidl import Dense, Sequential, Softmax
        >>> from minidl.onnx import export
        >>> export(Sequential([Dense(3), Softmax()], input_shape=(4,)), "model.onnx")
        >>> session = ReferenceEvaluator("model.onnx")
        >>> session.run(["y"], {"x": np.ones((7, 4), np.float32)})[0].shape
        (7, 3)
    """
    model, classes = _unwrapped(model)
    shape = model.input_shape
    if shape is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    parts = [("the model", model), *model.named_parts("model.")]
    named = [(name, part) for name, part in parts if isinstance(part, layers.Layer)]
    if unknown := [f"{type(layer).__name__} ({name})" for name, layer in named if not converter(layer)]:
        raise ValueError(
            f"Cannot export {', '.join(unknown)}: only the built-in layers' own forward passes have an ONNX "
            "form. Use built-in layers instead, or export a slice of the model that has no others."
        )
    if (size := 4 * sum(parameter.value.size for parameter in model.state())) > MAX_BYTES:
        raise ValueError(f"An ONNX file holds {MAX_BYTES:,} bytes of weights, but the model has {size:,}.")

    wide_start, wide_end, helper = signature.wide_start(model), signature.wide_end(model), onnx.helper
    graph = Graph([*wide_start, *wide_end])
    float_type = np.float64 if wide_start else np.float32
    input_type = np.int64 if signature.takes_only_indices(model) else float_type
    output = write(graph, model, Value(graph, "x", input_type), shape)
    output = output.astype(np.float64 if wide_end else np.float32)
    graph.nodes.append(helper.make_node("Identity", [output.name], ["y"]))
    takes, gives = signature.free_shapes(model, shape)
    x = helper.make_tensor_value_info("x", tensor_type(input_type), ["batch", *takes])
    y = helper.make_tensor_value_info("y", tensor_type(output.dtype), ["batch", *gives])
    file = helper.make_model(
        helper.make_graph(graph.nodes, "minidl", [x], [y], list(graph.constants.values())),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidl",
        producer_version=__version__,
    )
    names = {"columns": model._minidl.seen.columns, "classes": classes}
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
