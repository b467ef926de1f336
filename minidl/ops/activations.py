"""The functions that activations are made of, for arrays and for whatever stands in for them."""

import functools
import math

import numpy as np

from minidl.ops.forms import checking, derivatives, primitive
from minidl.ops.sums import max_across, sum_across

#: erf(x) = tanh(x * p(x * x)), to float32's precision, for the polynomial p with these coefficients, highest first.
_ERF = 1.41852076e-7, -5.6684724e-6, 8.76373032e-5, -6.19784581e-4, -1.91830912e-4, 0.102769056, 1.12837927


def _floats(x: np.ndarray) -> np.ndarray:
    x = x if hasattr(x, "dtype") else np.asarray(x)
    return x if x.dtype.kind == "f" else x * 1.0


@np.errstate(over="ignore")  # 1 / (1 + inf) is the right answer, 0
def sigmoid(x: np.ndarray) -> np.ndarray:
    """$1 / (1 + e^{-x})$ for each element.

    Examples:
        >>> from minidl import ops
        >>> ops.sigmoid([-1000, 0, 1000]).tolist()
        [0.0, 0.5, 1.0]
    """
    if with_rules := getattr(type(x), "with_rules", None):  # a box, whose own derivatives of exp would overflow
        return with_rules(sigmoid, lambda g, y, x: g * y * (1 - y))(x)
    return 1 / (1 + np.exp(-_floats(x)))


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    r"""$e^{x_i} / \sum_j e^{x_j}$ along an axis. A score of `-np.inf` gets 0.

    Examples:
        >>> from minidl import ops
        >>> ops.softmax([[1000, 0], [3, 3]]).tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    powers = np.exp(_below_zero(x, axis))
    return (powers / sum_across(powers)).swapaxes(axis, -1)


def log_softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """The logarithm of `softmax`, which stays finite where that rounds to 0.

    Examples:
        >>> from minidl import ops
        >>> ops.log_softmax([1000, 0]).tolist()
        [0.0, -1000.0]
    """
    scores = _below_zero(x, axis)
    return (scores - np.log(sum_across(np.exp(scores)))).swapaxes(axis, -1)


def _below_zero(x: np.ndarray, axis: int) -> np.ndarray:
    """Scores with that axis last and with the same softmax, none of whose powers can overflow."""
    scores = _floats(x).swapaxes(axis, -1)
    return scores - max_across(scores)


@checking(lambda x: (np.asarray(_floats(x)),))
@derivatives(lambda g, y, x: g * (2 / math.sqrt(math.pi)) * np.exp(-x * x))
@primitive
def erf(x: np.ndarray, /) -> np.ndarray:
    r"""$\frac{2}{\sqrt\pi} \int_0^x e^{-t^2} dt$ for each element.

    In float32 it is a short formula that is right to a few units in the last place. In float64 it is `math.erf`.

    Examples:
        >>> from minidl import ops
        >>> ops.erf([-10, 0, 1]).round(6).tolist()
        [-1.0, 0.0, 0.842701]
    """
    if x.dtype.itemsize > 4:
        return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
    near = x.clip(-4.5, 4.5)  # it is -1 or 1 beyond
    square = near * near
    return np.tanh(near * functools.reduce(lambda total, each: total * square + each, _ERF))
