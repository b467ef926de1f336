"""Catching inputs that are valid, but on a scale that a model would learn little from or misread."""

import numpy as np

from minidl.support import warn
from minidl.support.validation import BLOCK_VALUES, Range


def check_digits_survive(x: np.ndarray) -> None:
    """Refuse a feature, such as a Unix time, whose values differ only in digits that float32 drops."""
    sample = x[:: 1 + x.size // BLOCK_VALUES].reshape(-1, x.shape[-1] if x.ndim > 1 else 1).astype(np.float64)
    lost, span = np.abs(sample - sample.astype(np.float32)).max(axis=0), np.ptp(sample, axis=0)
    for feature in np.flatnonzero((lost > span / 100) & (span > 1e-6 * lost) & (lost > 1e-3))[:1]:
        raise ValueError(
            f"Feature {feature} of x is about {sample[0, feature]:.3g} and varies by only {span[feature]:.3g}, which "
            'float32 cannot show. Start the model with Standardize(), subtract its mean, or use dtype="float64".'
        )


def warn_if_rescaled(given: Range, trained: Range, values: int) -> None:
    """Warn of inputs on quite another scale than the training data, such as pixels not divided by 255."""
    reach, trained_reach = max(-given[0], given[1]), max(-trained[0], trained[1])
    could_be_pixels = values > 100 and trained[0] >= 0 and trained[1] <= 255
    if reach > 20 * trained_reach > 0 or (0 < 200 * reach < trained_reach and could_be_pixels):
        warn(
            f"x ranges from {given[0]:g} to {given[1]:g}, but the model was trained on values from "
            f"{trained[0]:g} to {trained[1]:g}. Scale it as the training data was."
        )


def warn_if_unscaled_pixels(given: Range, row_values: int) -> None:
    """Warn of first training data that looks like pixels divided by 255 never, or twice."""
    if row_values >= 64 and given[0] >= 0 and any(0.8 * top < given[1] < 1.001 * top for top in (255, 1 / 255)):
        warn(
            f"x ranges from {given[0]:g} to {given[1]:g}, and networks learn badly far from a scale of 1. "
            "Divide pixels by 255, once, or start the model with Standardize()."
        )
