"""How a layer's parameters start out.

An initializer is one of these functions, its name, or any `f(shape, rng)` that returns an array.
*Fan in* and *fan out* are the numbers of inputs and outputs that one weight array connects.

Examples:
    >>> from minidl import Dense
    >>> layer = Dense(30, weight_init="he_normal", bias_init=lambda shape, rng: rng.uniform(size=shape))
"""

import math
from collections.abc import Callable

import numpy as np

from minidl.support import Shape

Initializer = str | Callable[[Shape, "np.random.Generator"], np.ndarray]


def zeros(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """All 0."""
    return np.zeros(shape)


def ones(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """All 1."""
    return np.ones(shape)


def normal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Normal with mean 0 and variance 1."""
    return rng.standard_normal(shape)


def small_normal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Normal with mean 0 and standard deviation 0.02. The default for embeddings."""
    return rng.normal(0, 0.02, shape)


def glorot_uniform(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    r"""Uniform within $\pm\sqrt{6 / (\text{fan in} + \text{fan out})}$. The default for weights."""
    fan_in, fan_out = math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
    limit = math.sqrt(6 / (fan_in + fan_out))
    return rng.uniform(-limit, limit, shape)


def he_normal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    r"""Normal with variance $2 / \text{fan in}$, which suits deep ReLU networks."""
    return rng.normal(0, math.sqrt(2 / math.prod(shape[:-1])), shape)


def lecun_normal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    r"""Normal with variance $1 / \text{fan in}$."""
    return rng.normal(0, math.sqrt(1 / math.prod(shape[:-1])), shape)


def orthogonal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A random matrix with orthonormal rows, or columns if those are fewer. The default for recurrent weights."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())  # or the factorisation's own choice of signs would bias it
    return (q if rows > columns else q.T).reshape(shape)


_BY_NAME = {
    f.__name__: f for f in (zeros, ones, normal, small_normal, glorot_uniform, he_normal, lecun_normal, orthogonal)
}


def checked(init: Initializer) -> Initializer:
    """`init`, provided that it is an initializer."""
    if not (callable(init) or (isinstance(init, str) and init in _BY_NAME)):
        raise ValueError(f"An initializer is f(shape, rng) or one of {', '.join(_BY_NAME)}, not {init!r}.")
    return init


def draw(init: Initializer, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A new array of this shape from `init`."""
    values = np.asarray((_BY_NAME[init] if isinstance(init, str) else init)(shape, rng))
    if values.shape != shape:
        raise ValueError(f"The initializer was asked for shape {shape} but returned {values.shape}.")
    return values
