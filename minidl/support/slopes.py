"""Comparing a claimed gradient with finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

STEP = 1e-6
MOST_ENTRIES = 100  # of each array are checked one by one; a random direction covers the rest


@dataclass
class Slopes:
    """Finite differences of the sum of `terms()`, as an array that it reads is moved."""

    name: str
    terms: Callable[[], np.ndarray]
    rng: Any  # a dataclass would import the generators just to read their name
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
