"""A model's weights as a plain list of arrays: layer by layer, each in Keras's order and layouts."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers.containers import Chain
from minidl.layers.normalization import BatchNorm, Standardize
from minidl.layers.parameter import Parameter
from minidl.support import validation


def read(model: Chain) -> list[np.ndarray]:
    """Copies of the weights."""
    return [parameter.read() for parameter in _weights(model)]


def write(model: Chain, arrays: Iterable[ArrayLike]) -> None:
    """Copy in weights, provided that all are right."""
    parameters = _weights(model)
    if isinstance(arrays, Mapping):
        raise ValueError(
            f"set_weights takes a list of arrays, but this is a dict with the keys {list(arrays)[:9]}. "
            "Pass its values, in the order and the layouts of get_weights()."
        )
    given = [_numbers(f"arrays[{i}]", each) for i, each in enumerate(arrays)]
    shapes, expected = [array.shape for array in given], [each.value.shape for each in parameters]
    if shapes != expected:
        raise ValueError(
            f"The model's weights have shapes {expected}, but the arrays have {shapes}. "
            "Dense is (inputs, units) and Conv2D is (kh, kw, channels, filters)."
        )
    for i, array in enumerate(given):
        validation.finite_range(f"arrays[{i}]", np.atleast_1d(array), model.dtype)
    # An array that is one of the model's own could be overwritten before it is read.
    given = [a.copy() if any(np.may_share_memory(a, each.value) for each in parameters) else a for a in given]
    for parameter, array in zip(parameters, given, strict=True):
        parameter.write(array)
    for layer in model.walk():
        if isinstance(layer, BatchNorm | Standardize):
            layer.weights_were_set()


def _numbers(name: str, values: ArrayLike) -> np.ndarray:
    if getattr(values, "ndim", None) == 0 or np.isscalar(values):  # a weight may be one number, which has no rows
        return validation.numeric_array(name, [values])[0]
    return validation.numeric_array(name, values)


def _weights(model: Chain) -> list[Parameter]:
    if not all(layer.built for layer in model.layers):
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    return [parameter for parameter in model.state() if parameter.is_weight]
