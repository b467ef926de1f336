"""Exporting a model to ONNX, so that it can predict where there is no Python. Needs the `onnx` extra."""

import json
import os
from typing import Any

import numpy as np

from minidl import __version__, layers
from minidl.onnx import signature
from minidl.onnx.graph import Graph, onnx, tensor_type
from minidl.onnx.values import BATCH, Size
from minidl.onnx.writing import NOT_TRACEABLE, written
from minidl.sequential import Sequential
from minidl.support import instance, overrides
from minidl.support.files import write_atomically

__all__ = ["export"]

# Pinned, because the onnx package defaults to versions newer than most runtimes can read.
OPSET, IR_VERSION = 17, 8
MAX_BYTES = 2_000_000_000  # of weights: one protobuf message holds under 2 GiB


def export(model: Any, path: str | os.PathLike[str]) -> None:
    """Write what `model.predict` computes as an ONNX file (opset 17, IR version 8).

    The input is `"x"` and the output is `"y"`. The arrays of a dict are named by their keys, and those of a tuple
    `"x_0"`, `"x_1"` or `"y_0"`, `"y_1"`. Any batch size works, as does any length or image size that the model takes,
    and images keep their channels last. All are float32, also for a float64 model, because ONNX Runtime cannot
    convolve in float64. But an input that holds only indices for `Embedding` is int64. And where float32 would lose
    the digits that matter, as of Unix times, that end is float64: the input if a `Standardize` has a mean of over
    10,000 times its spread, and the output if a float64 model's last `Dense` has such a bias.

    A layer of your own must be `traceable`. Its `forward` is run as in `predict`, on stand-ins that add each operation
    to the file. If it needs a length as a plain number, as `np.arange(x.shape[1])` does, the file fixes that axis at
    the length that the model was built for, and a line on stderr says so.

    The metadata holds JSON lists: `"columns"`, the names in a DataFrame that the model was trained on, and
    `"classes"`, a `Classifier`'s labels in the order of its outputs.

    Args:
        model: A model that is built, or a fitted estimator from `minidl.sklearn`.
        path: The file to write. If that fails, an earlier file there stays whole.

    Raises:
        ValueError: The model is not built, or has over 2 GB of weights. Or a layer is not traceable, does something
            that has no ONNX form, depends on the batch size, or draws random numbers or changes when it predicts.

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
    _check(model)
    wide_start, wide_end, helper = signature.wide_start(model), signature.wide_end(model), onnx.helper
    inputs = signature.free_axes(model, model.input_shape)
    graph, outputs = written(model, inputs, [*wide_start, *wide_end], np.float64 if wide_start else np.float32)
    file = helper.make_model(
        _whole_graph(graph, inputs, signature.named(outputs, "y"), np.float64 if wide_end else np.float32),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidl",
        producer_version=__version__,
    )
    names = {"columns": model._minidl.seen.columns, "classes": classes}
    helper.set_model_props(file, {key: json.dumps(value, default=str) for key, value in names.items() if value})
    write_atomically(path, file.SerializeToString())


def _check(model: Sequential) -> None:
    if model.input_shape is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    if overrides(model, "predict"):
        raise ValueError(f"Cannot export {type(model).__name__}: it has a predict of its own. Do that work in forward.")
    named = [(name, part) for name, part in model.named_parts("model.") if isinstance(part, layers.Layer)]
    if opaque := [f"{type(layer).__name__} ({name})" for name, layer in named if not layer.traceable]:
        raise ValueError(f"Cannot export {', '.join(opaque)}: {NOT_TRACEABLE}.")
    if (size := 4 * sum(parameter.value.size for parameter in model.state())) > MAX_BYTES:
        raise ValueError(f"An ONNX file holds {MAX_BYTES:,} bytes of weights, but the model has {size:,}.")


def _whole_graph(graph: Graph, inputs: dict[str, Any], outputs: dict[str, Any], output_type: type) -> Any:
    """The graph with its two ends, in ONNX's own form."""
    if both := inputs.keys() & outputs.keys():
        raise ValueError(f"An ONNX file cannot have an input and an output of one name, but {min(both)!r} is both.")
    helper, takes, gives = onnx.helper, [], []
    nodes, constants = graph.needed_for(y.current_name() for y in outputs.values())
    for name, (shape, free) in inputs.items():
        sizes = [BATCH, *(free.get(axis, size) for axis, size in enumerate(shape, 1))]
        takes.append(helper.make_tensor_value_info(name, tensor_type(signature.input_type(graph, name)), sizes))
    labels = {size.name: label for label, size in graph.sizes.items()}
    for name, y in outputs.items():
        sizes = [labels.get(size.name) if isinstance(size, Size) else size for size in y.shape]
        gives.append(helper.make_tensor_value_info(name, tensor_type(output_type), sizes))
        nodes.append(helper.make_node("Cast", [y.name], [name], to=tensor_type(output_type)))
    return helper.make_graph(nodes, "minidl", takes, gives, constants)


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
