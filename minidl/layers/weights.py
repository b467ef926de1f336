"""A model's weights as plain arrays, by name or in a list: layer by layer, each in Keras's order and layouts."""

import difflib
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers.base import Layer
from minidl.layers.containers import Chain
from minidl.layers.normalization import BatchNorm, Standardize
from minidl.layers.parameter import Parameter
from minidl.support import validation

_LAYOUTS = "Dense is (inputs, units) and Conv2D is (kh, kw, channels, filters)."


def read(model: Chain) -> list[np.ndarray]:
    """Copies of the weights."""
    return [parameter.read() for parameter in _weights(model)]


def read_named(model: Chain) -> dict[str, np.ndarray]:
    """Copies of the weights, each under the first of its paths."""
    first_paths = {parameter: path for path, parameter in reversed(_by_path(model).items())}
    return {first_paths[parameter]: parameter.read() for parameter in _weights(model)}


def write(model: Chain, arrays: Iterable[ArrayLike] | Mapping[str, ArrayLike]) -> None:
    """Copy in weights, provided that all are right."""
    given = _matched_by_name(model, arrays) if isinstance(arrays, Mapping) else _matched_in_order(model, arrays)
    for parameter, array in given.items():  # one of the model's own arrays could be overwritten before it is read
        if any(np.may_share_memory(array, each.value) for each in given):
            given[parameter] = array.copy()
    for parameter, array in given.items():
        parameter.write(array)
    for layer in model.walk():
        if isinstance(layer, BatchNorm | Standardize):
            layer.weights_were_set()


def _matched_in_order(model: Chain, arrays: Iterable[ArrayLike]) -> dict[Parameter, np.ndarray]:
    parameters = _weights(model)
    given = [_numbers(f"arrays[{i}]", each, model) for i, each in enumerate(arrays)]
    shapes, expected = [array.shape for array in given], [each.value.shape for each in parameters]
    if shapes != expected:
        raise ValueError(f"The model's weights have shapes {expected}, but the arrays have {shapes}. {_LAYOUTS}")
    return dict(zip(parameters, given, strict=True))


def _matched_by_name(model: Chain, arrays: Mapping[str, ArrayLike]) -> dict[Parameter, np.ndarray]:
    known, given = _by_path(model), dict[Parameter, np.ndarray]()
    for name, values in arrays.items():
        if name not in known:
            raise ValueError(
                f"The model has no weight named {name!r}. get_weights(named=True) has the names, "
                f"such as {difflib.get_close_matches(str(name), known, cutoff=0)}."
            )
        parameter, array = known[name], _numbers(name, values, model)
        if array.shape != parameter.value.shape:
            raise ValueError(f"{name} has shape {parameter.value.shape}, but its array has {array.shape}. {_LAYOUTS}")
        if given.setdefault(parameter, array) is not array and not np.array_equal(given[parameter], array):
            raise ValueError(f"{name} is a shared weight, and is given other values under another of its names.")
    return given


def _numbers(name: str, values: ArrayLike, model: Chain) -> np.ndarray:
    is_number = getattr(values, "ndim", None) == 0 or np.isscalar(values)  # such a weight has no rows
    array = validation.numeric_array(name, [values] if is_number else values)
    validation.finite_range(name, array, model.dtype)
    return array[0] if is_number else array


def _by_path(model: Chain) -> dict[str, Parameter]:
    """The weights under their paths, in the order of a model file. A shared one has several."""
    weights = set(_weights(model))
    layers = {"": model} | {f"{path}.": part for path, part in model.named_parts() if isinstance(part, Layer)}
    parts = {prefix + name: part for prefix, layer in layers.items() for name, part in layer.parts()}
    return {path: part for path, part in parts.items() if isinstance(part, Parameter) and part in weights}


def _weights(model: Chain) -> list[Parameter]:
    if not all(layer.built for layer in model.layers):
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    return [parameter for parameter in model.state() if parameter.is_weight]
