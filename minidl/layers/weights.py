"""A model's weights as a plain list of arrays, in Keras's order and layouts."""

from collections.abc import Iterable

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
    given = [validation.numeric_array(f"arrays[{i}]", np.asarray(a)[None])[0] for i, a in enumerate(arrays)]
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


def _weights(model: Chain) -> list[Parameter]:
    if not all(layer.built for layer in model.layers):
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    return [parameter for parameter in model.state() if parameter.is_weight]
