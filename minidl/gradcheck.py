"""Proving a `backward` against finite differences."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers import Context, Layer
from minidl.losses import Loss
from minidl.support import validation
from minidl.support.copies import substituted

STEP = 1e-6
MOST_ENTRIES = 100  # of each array are checked one by one; a random direction covers the rest
NUDGE = 0.02


def check_gradients(
    subject: Layer | Loss, x: ArrayLike, targets: ArrayLike | None = None, *, training: bool = True, seed: int = 0
) -> None:
    r"""Check a layer's or a loss's gradients against $(f(x + h) - f(x - h)) / 2h$ in float64.

    A layer is checked on a copy, with a random upstream gradient, for its input and for each parameter. That
    is done twice: as given, and with all values nudged, since weights of 0 or 1 hide mistakes and a kink,
    such as ReLU's at 0, has no one slope. The check also fails if the layer changes its input or the upstream
    gradient, overwrites `.grad` rather than adding to it, or keeps on `self` what belongs on `ctx`.

    Errors below about `1e-5` of the gradient, or `1e-8` of the outputs (taken as at least 1), pass.

    Args:
        subject: A layer, a whole model, or a loss.
        x: A small batch of inputs, or of outputs for a loss.
        targets: The targets, for a loss.
        training: Whether the layer runs as in training. Its random draws are the same in each run.
        seed: For the weights of a layer that is not built, the upstream gradient and the entries sampled.

    Raises:
        AssertionError: Naming the parameter, the index and both values.
        ValueError: If there is no finite slope to compare with, as at a true-class probability of 0.

    Examples:
        >>> from minidl import Dense, Huber, check_gradients
        >>> check_gradients(Dense(3), [[0.5, -1.0]])
        >>> check_gradients(Huber(), [[0.3], [4.0]], [0, 1])
    """
    rng, x = np.random.default_rng(seed), np.array(validation.numeric_array("x", x), np.float64, order="C")
    validation.finite_range("x", x)
    if isinstance(subject, Layer) and targets is None:
        layer = copy.deepcopy(subject)
        for each in layer.walk():
            vars(each)["dtype"] = None
        layer.prepare(x.shape[1:], rng, np.float64)
        _check_layer(layer, x, training, rng, nudged=False)
        for array in [x] * (not layer.takes_indices) + [parameter.value for parameter in layer.parameters()]:
            array += NUDGE * rng.random(array.shape) * np.where(array == 0, 1, -array)  # [0, 1] stays [0, 1]
        _check_layer(layer, x, training, rng, nudged=True)
    elif isinstance(subject, Loss) and targets is not None:
        with _unchanged(x, f"{subject!r} changed its outputs"):
            grad = np.array(subject(x, targets)[1])
        slopes = _Slopes(repr(subject), lambda: np.array(subject(x, targets)[0]), rng, judges_kinks=True)
        slopes.compare("the gradient of outputs", x, grad)
    else:
        raise ValueError("Write check_gradients(layer, x) or check_gradients(loss, outputs, targets).")


def _check_layer(layer: Layer, x: np.ndarray, training: bool, rng: np.random.Generator, nudged: bool) -> None:
    name, seed, parameters = type(layer).__name__, int(rng.integers(2**32)), layer.parameters()

    def forward() -> tuple[Layer, Context, np.ndarray]:
        # Each run gets its own copy of all but the parameters, so none sees the statistics of another.
        twin = substituted(layer, {parameter: parameter for parameter in parameters})
        ctx = Context(training, seed).child(0, twin)
        return twin, ctx, twin.forward(x, ctx)

    def gradients(needs_input_grad: bool = True, interrupted: bool = False) -> list[Any]:
        twin, ctx, _ = forward()
        if interrupted:
            twin.forward(x[::-1].copy(), Context(training, seed + 1).child(0, twin))
        ctx.needs_input_grad = needs_input_grad
        for parameter in parameters:
            parameter.grad = np.ones_like(parameter.value)  # so that `=` in place of `+=` shows
        with (
            _unchanged(x, f"{name}.backward changed its input"),
            _unchanged(upstream, f"{name}.backward changed the incoming gradient"),
        ):
            x_grad = copy.copy(twin.backward(upstream, ctx))
        return [x_grad, *(parameter.grad - 1 for parameter in parameters)]

    with _unchanged(x, f"{name}.forward changed its input"):
        y = np.array(forward()[2])
    if y.dtype != np.float64:
        raise AssertionError(f"{name}.forward turned float64 into {y.dtype}. Keep the input's dtype.")
    if not np.allclose(y, forward()[2], rtol=1e-13, atol=0, equal_nan=True):
        raise AssertionError(f"{name}.forward differs from run to run. Draw random numbers from ctx.rng.")
    upstream = rng.standard_normal(y.shape)
    x_grad, *grads = gradients()

    slopes = _Slopes(name + nudged * ", with values nudged", lambda: forward()[2] * upstream, rng, nudged)
    if not layer.takes_indices:
        slopes.compare("the gradient of input", x, x_grad)
    paths = {part: path for path, part in reversed(list(layer.named_parts()))}
    for parameter, grad in zip(parameters, grads, strict=True):
        slopes.compare(f"what backward adds (+=) to the gradient of {paths[parameter]}", parameter.value, grad)

    if not _alike(grads, gradients(needs_input_grad=False)[1:]):
        raise AssertionError(f"{name}.backward must add to each .grad even if ctx.needs_input_grad is False.")
    if not _alike([x_grad, *grads], gradients(interrupted=True)):
        raise AssertionError(
            f"{name}.backward is wrong if another forward comes between, as when a layer is used twice. "
            "Keep what backward needs on ctx, not on self."
        )


def _alike(these: list[Any], those: list[Any]) -> bool:
    return all(a is b or np.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in zip(these, those, strict=True))


@contextlib.contextmanager
def _unchanged(array: np.ndarray, complaint: str) -> Iterator[None]:
    before = array.copy()
    yield
    if not np.array_equal(array, before):
        raise AssertionError(f"{complaint}. Make a new array instead.")


@dataclass
class _Slopes:
    """Finite differences of the sum of `terms()`, as an array that it reads is moved."""

    name: str
    terms: Callable[[], np.ndarray]
    rng: np.random.Generator
    #: Whether the gradient at a kink must lie between the two sides. Where many kinks meet it need not.
    judges_kinks: bool

    def __post_init__(self) -> None:
        self.here = self.terms()
        if not np.isfinite(self.here).all():
            raise ValueError(f"{self.name}: the result is not finite. Check it at other values.")
        self.rounding = 1e-14 * max(1.0, float(np.linalg.norm(self.here)))

    def compare(self, what: str, array: np.ndarray, grad: Any) -> None:
        """Raise unless `grad` is the gradient of `array`."""
        label = f"{self.name}: {what}"
        if (shape := getattr(grad, "shape", None)) != array.shape:
            raise AssertionError(f"{label} should have shape {array.shape}, but has {shape}.")
        # Half the sample is where the gradient is not 0, which in an embedding is hardly anywhere.
        order, half = self.rng.permutation(array.size), MOST_ENTRIES // 2
        rest = order[half:]
        rest = rest[np.argsort(grad.ravel()[rest] == 0, kind="stable")]
        for flat in sorted({*order[:half], *rest[:half], *np.flatnonzero(~np.isfinite(grad))[:1]}):
            index = tuple(int(i) for i in np.unravel_index(flat, array.shape))
            size = abs(array[index])
            steps = [STEP * max(1, size), STEP / 100 * max(1, size)] + [STEP * size] * int(0 < size < 1e-3)
            self._compare_along(f"{label}{list(index)}", array, index, 1.0, float(grad[index]), steps)
        directions = {
            "along a random direction": self.rng.standard_normal(array.shape),
            "with all values scaled together, so that ties stay tied,": array.copy(),
        }
        for how, direction in directions.items():
            with np.errstate(all="ignore"):
                claimed = float(np.sum(grad * direction))
            self._compare_along(f"{label} {how}", array, ..., direction, claimed, [STEP])

    def _compare_along(
        self, label: str, array: np.ndarray, where: Any, direction: Any, claimed: float, steps: list[float]
    ) -> None:
        estimates = []
        for step in steps:  # a shorter step may stop short of a kink, a sharp bend or the domain's edge
            sides = [*self._one_side(array, where, direction, -step), *self._one_side(array, where, direction, step)]
            if not sides:
                continue
            slope, gap = sum(sides) / len(sides), max(sides) - min(sides)
            allowed = 1e-5 * abs(slope) + self.rounding / step
            if abs(claimed - slope) <= allowed:
                return
            estimates.append(slope)
            if len(sides) == 2 and gap <= allowed:
                break  # smooth, and so plainly wrong
        else:
            if where is ... or not (self.judges_kinks or np.isnan(claimed)):
                return
            if len(estimates) < 2 or abs(estimates[-1]) > 10 * abs(estimates[-2]) + allowed:
                raise ValueError(f"{label} has no finite slope at {array[where]:g}. Check it at other values.")
            if abs(claimed - slope) <= allowed + gap / 2:
                return
        raise AssertionError(f"{label} is {claimed:.9g}, but finite differences give {estimates[-1]:.9g}.")

    def _one_side(self, array: np.ndarray, where: Any, direction: Any, step: float) -> list[float]:
        """The slope to one side, or nothing if that leaves the domain, as a probability below 0 does."""
        before = array[where].copy()
        array[where] = before + step * direction
        try:
            with np.errstate(all="ignore"):
                slope = float(np.sum(self.terms() - self.here) / step)
        except ValueError:
            return []
        finally:
            array[where] = before
        return [slope] if np.isfinite(slope) else []
