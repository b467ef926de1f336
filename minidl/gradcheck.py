"""Proving a `backward` against finite differences."""

import copy
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from minidl import validation
from minidl.layers import Context, Layer
from minidl.losses import Loss

STEP = 1e-6
MOST_ENTRIES = 300  # of each array; larger ones are sampled


def check_gradients(
    subject: Layer | Loss,
    x: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    training: bool = True,
    seed: int = 0,
) -> None:
    r"""Check a layer's or a loss's gradients against $(f(x + h) - f(x - h)) / 2h$ in float64.

    A layer is checked on a copy, with a random upstream gradient, for its input and for each parameter. The
    check also fails if it changes its input or the upstream gradient, or overwrites `.grad` rather than
    adding to it. At a kink, such as ReLU's at 0, any slope between the two sides passes.

    Args:
        subject: A layer, a whole model, or a loss.
        x: A small batch of inputs, or of outputs for a loss.
        targets: The targets, for a loss.
        training: Whether the layer runs as in training. Its random draws are the same in each run.
        seed: For the weights of a layer that is not built, the upstream gradient and the entries sampled.

    Raises:
        AssertionError: Naming the parameter, the index and both values.

    Examples:
        >>> from minidl import Dense, Huber, check_gradients
        >>> check_gradients(Dense(3), [[0.5, -1.0]])
        >>> check_gradients(Huber(), [[0.3], [4.0]], [0, 1])
    """
    rng, x = np.random.default_rng(seed), np.array(validation.numeric_array("x", x), np.float64, order="C")
    if isinstance(subject, Layer):
        _check_layer(_in_float64(subject, x, rng), x, training, rng)
    elif isinstance(subject, Loss) and targets is not None:
        grad = _leaving_unchanged(f"{subject!r} changed its outputs", x, lambda: subject(x, targets)[1])
        _compare(f"{subject!r}: the gradient of outputs", x, grad, lambda: subject(x, targets)[0], rng)
    else:
        raise ValueError("Write check_gradients(layer, x) or check_gradients(loss, outputs, targets).")


def _in_float64(layer: Layer, x: np.ndarray, rng: np.random.Generator) -> Layer:
    layer = copy.deepcopy(layer)
    for each in layer.walk():
        each.dtype = None
    layer.prepare(x.shape[1:], rng, np.float64)
    return layer


def _check_layer(layer: Layer, x: np.ndarray, training: bool, rng: np.random.Generator) -> None:
    name, seed = type(layer).__name__, int(rng.integers(2**32))
    statistics = {parameter: parameter.value.copy() for parameter in layer.state() if not parameter.trainable}

    def context() -> Context:
        for parameter, value in statistics.items():
            parameter.value[...] = value
        return Context(training, seed).child(0, layer)

    ctx = context()
    y = _leaving_unchanged(f"{name}.forward changed its input", x, lambda: layer.forward(x, ctx))
    upstream = rng.standard_normal(np.shape(y))
    for parameter in layer.parameters():
        parameter.grad[...] = 1  # so that `=` in place of `+=` shows

    def backward() -> np.ndarray:
        return _leaving_unchanged(
            f"{name}.backward changed its input", x, lambda: layer.backward(upstream, ctx)
        )

    def objective() -> float:
        return float(np.sum(layer.forward(x, context()) * upstream))

    x_grad = _leaving_unchanged(f"{name}.backward changed the incoming gradient", upstream, backward)
    if not layer.takes_indices:
        _compare(f"{name}: the gradient of input", x, x_grad, objective, rng)
    paths = {part: path for path, part in reversed(list(layer.named_parts()))}
    for parameter in layer.parameters():
        label = f"{name}: what backward adds (+=) to the gradient of {paths[parameter]}"
        _compare(label, parameter.value, parameter.grad - 1, objective, rng)


def _leaving_unchanged(complaint: str, array: np.ndarray, call: Callable[[], np.ndarray]) -> np.ndarray:
    before, result = array.copy(), call()
    if not np.array_equal(array, before):
        raise AssertionError(f"{complaint}. Make a new array instead.")
    return result if result is None else np.array(result)


def _compare(
    label: str, array: np.ndarray, grad: np.ndarray, objective: Callable[[], float], rng: np.random.Generator
) -> None:
    if grad is None or grad.shape != array.shape:
        raise AssertionError(
            f"{label} should have shape {array.shape}, but has {getattr(grad, 'shape', None)}."
        )
    here = objective()
    for flat in np.sort(rng.permutation(array.size)[:MOST_ENTRIES]):
        index = tuple(int(i) for i in np.unravel_index(flat, array.shape))
        value, slopes = array[index], []
        step = STEP * max(1, abs(value))
        for signed in (-step, step):
            array[index] = value + signed
            slopes.append((objective() - here) / signed)
        array[index] = value
        numerical = sum(slopes) / 2
        # Rounding, and the gap between the two one-sided slopes, are all that may part them.
        allowed = 1e-5 * abs(numerical) + 1e-8 * max(1, abs(here)) + abs(slopes[1] - slopes[0]) / 2
        if not abs(grad[index] - numerical) <= allowed:
            raise AssertionError(
                f"{label}{list(index)} is {grad[index]:.9g}, but finite differences give {numerical:.9g}."
            )
