"""The playground's points in the plane, all within the square from -1 to 1."""

import numpy as np

COUNT = 600


def points(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Places `(n, 2)` and their classes `(n,)`, the same at every call."""
    rng = np.random.default_rng(0)
    along = rng.random(COUNT)
    match name:
        case "blobs":
            y = np.arange(COUNT) % 4
            radius, turns, noise = 0.55, y / 4 + 0.1, 0.14
        case "circles":
            y = np.arange(COUNT) % 2
            radius, turns, noise = 0.35 + 0.4 * y, along, 0.06
        case "spiral":
            y = np.arange(COUNT) % 3
            radius, turns, noise = 0.08 + 0.82 * along, y / 3 + along, 0.025
    angle = 2 * np.pi * turns
    x = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]) + rng.normal(0, noise, (COUNT, 2))
    return x.clip(-0.98, 0.98).astype(np.float32), y
