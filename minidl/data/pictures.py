"""Preparing a picture of a handwritten digit the way MNIST's digits were prepared."""

import os
from pathlib import Path

import numpy as np

from minidl.extras import require

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
WORKING_SIZE = 640  # larger pictures are shrunk to this many pixels first
ZOOM = 6  # strokes are redrawn at this multiple of MNIST's resolution
STROKE_WIDTH = 2.4  # in MNIST's pixels; thinner pens are widened to it
MIN_CONTRAST = 0.04  # between ink and paper, where black on white is 1


def read_digit(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a photo, scan or drawing of one digit as a float32 `(28, 28, 1)` image in MNIST's style.

    The picture is turned upright, and its paper and shadows are removed. The digit is made light on dark,
    thickened if the pen was thin, fitted into 20×20 pixels, and centred by mass in 28×28. A picture that
    is already in that style is left as it is. Fill the picture with plain paper: ruled lines read as ink.

    Args:
        path: A JPEG, PNG, WebP, GIF, BMP, TIFF or PPM file. Reading it needs Pillow (the `image` extra).

    Raises:
        ValueError: The file is not a picture, is damaged or blank, or is past Pillow's size limit
            (179 million pixels by default).

    Examples:
        >>> from PIL import Image, ImageDraw
        >>> from minidl.data import read_digit
        >>> paper = Image.new("RGB", (400, 300), "lightgrey")
        >>> ImageDraw.Draw(paper).line([(40, 50), (120, 50), (70, 190)], fill="navy", width=4)
        >>> paper.save("seven.jpg")
        >>> read_digit("seven.jpg").shape
        (28, 28, 1)
    """
    grey = _read_grey(Path(path).expanduser())
    if _is_prepared(grey):
        return grey[..., None]
    if max(grey.shape) > 100:
        grey = _smooth(grey)
    ink = _find_ink(grey, surroundings=True)
    # In a close crop, what lies along the edge is ink too. A closely cropped 1 is nothing but that.
    fills_picture = ink.any() and max(_crop(ink).shape) > 0.8 * max(grey.shape)
    if fills_picture or (not ink.any() and grey.shape[0] > 2.5 * grey.shape[1]):
        ink = _find_ink(grey, surroundings=False)
    if not ink.any():
        raise ValueError(f"{path} looks blank. Write one clear digit on plain paper, with a margin around it.")
    strokes = _thicken(_fit(_crop(ink), 20 * ZOOM))
    return _centre(_fit(strokes / strokes.max(), 20))[..., None]


def _read_grey(path: Path) -> np.ndarray:
    """The upright picture's brightness, from 0 to 1."""
    pillow, operations = require("PIL.Image", "pillow"), require("PIL.ImageOps", "pillow")
    with path.open("rb") as file:
        try:
            picture = pillow.open(file, formats=FORMATS)
            picture.draft("L", (WORKING_SIZE, WORKING_SIZE))  # lets a JPEG decode at a fraction of its size
            picture = operations.exif_transpose(picture)
            if picture.mode[0] in "IF":  # 16 or 32 bits, with no agreed value for white
                grey = np.asarray(picture, np.float32)
                return _shrink(grey / (grey.max() or 1))
            grey, alpha = (_shrink(np.asarray(band)) / 255 for band in picture.convert("LA").split())
        except pillow.UnidentifiedImageError:
            raise ValueError(f"{path} is not a picture in {', '.join(FORMATS)}. Save it as JPEG or PNG.") from None
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{path} is damaged or too large: {error}") from None
    visible = alpha > alpha.max() / 2
    if visible.all() or not visible.any():
        return grey * visible
    outline = visible[_bounds(visible)]
    is_sheet = outline.mean() > 0.9 and min(outline.shape) > 0.4 * max(outline.shape)
    # What is not transparent is either a sheet with the digit on it, or the strokes themselves.
    return np.where(alpha == alpha.max(), grey, np.median(grey[visible])) if is_sheet else alpha


def _is_prepared(grey: np.ndarray) -> bool:
    if grey.shape != (28, 28) or np.median(grey) > 0 or grey.max() < 0.9:
        return False
    return max(grey[_bounds(grey > 0)].shape) <= 20 and bool(abs(_centre_of_mass(grey) - 14).max() <= 1)


def _find_ink(grey: np.ndarray, *, surroundings: bool) -> np.ndarray:
    """How much ink, from 0 to 1, is on each pixel.

    Spreading the light pixels and shrinking them back erases dark strokes but keeps the edges of shadows,
    which leaves the bare paper. With `surroundings`, what runs along the picture's edge (a desk) stays too.
    """
    reach = max(grey.shape) // (8 if surroundings else 3) + 1
    margin = reach if surroundings else 0
    inside = slice(margin, -margin or None)
    readings = []
    for image, rarity in [(grey, 1.0), (-grey, 2.0)]:  # dark ink, then light ink, which must win clearly
        paper = -_spread(-_spread(np.pad(image, margin, mode="edge"), reach), reach)[inside, inside]
        ink = paper - image
        # Read the wrong way round, the digit's outline stays on the paper, or a close crop's edge is all ink.
        edge_ink = ink[[0, -1]].sum() + ink[:, [0, -1]].sum()
        doubt = rarity * (_slope(paper) ** 2).sum() if surroundings else edge_ink
        readings.append((doubt, ink, paper))
    _, ink, paper = min(readings, key=lambda reading: reading[0])

    cleanest, bare = np.quantile(ink, [0.02, 0.25] if surroundings else [0.02, 0.1])
    ink, grain = ink - bare, bare - cleanest
    sharp_enough = np.clip(6 * np.median(_slope(grey)), 0.005, MIN_CONTRAST)  # sharper than the grain
    # Where the paper itself steps, as at a desk's edge, slivers that are fainter than the step are not strokes.
    certain = np.where(ink > _spread(paper, 4) + _spread(-paper, 4), ink, 0)
    if certain.max() < max(MIN_CONTRAST, 7 * grain) or _sharpness(ink) < sharp_enough:
        return np.zeros_like(ink)
    noise = min(5 * grain, ink.max() / 2)
    # Measuring against the strongest ink nearby evens out a digit that is partly in shadow.
    strength = np.maximum(0.8 * _spread(ink, reach // 6 + 1), max(0.4 * ink.max(), 1.3 * noise))
    floor = np.maximum(0.3 * strength, noise)
    return ((ink - floor) / (strength - floor)).clip(0, 1).astype(np.float32)


def _sharpness(ink: np.ndarray) -> float:
    """A stroke has a sharp edge on both sides, which a patch of light or shade does not."""
    steps = (np.diff(ink, axis=axis) for axis in (0, 1))
    return max(min(step.max(initial=0), -step.min(initial=0)) for step in steps)


def _crop(ink: np.ndarray) -> np.ndarray:
    """Cut out the digit: start in the thick of the ink and take in nearby strokes, but not distant specks."""
    marks = np.argwhere(ink > 0.4)
    low = high = marks[abs(marks - np.median(marks, axis=0)).sum(axis=1).argmin()]
    count = 0
    while True:
        gap = max(max(ink.shape) / 16, (high - low).max() / 6)
        near = marks[((marks >= low - gap) & (marks <= high + gap)).all(axis=1)]
        if len(near) == count:
            return ink[low[0] : high[0] + 1, low[1] : high[1] + 1]
        low, high, count = near.min(axis=0), near.max(axis=0), len(near)


def _thicken(ink: np.ndarray) -> np.ndarray:
    """Widen strokes to MNIST's. A stroke's width is its area over half the length of its outline."""
    outline = _slope(np.pad(ink, 2)).sum()
    reach = round(max(0.0, STROKE_WIDTH * ZOOM - 2 * float(ink.sum() / outline)) / 2.5)
    return _spread(np.pad(ink, reach), reach)


def _centre(digit: np.ndarray) -> np.ndarray:
    corner = np.round(14 - _centre_of_mass(digit)).astype(int).clip(0, 28 - np.array(digit.shape))
    return np.pad(digit, [(start, 28 - start - size) for start, size in zip(corner, digit.shape, strict=True)])


def _centre_of_mass(image: np.ndarray) -> np.ndarray:
    return (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()


def _bounds(mask: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(places.min(), places.max() + 1) for places in mask.nonzero())


def _spread(image: np.ndarray, reach: int) -> np.ndarray:
    """The largest value within `reach` pixels of each pixel, by windows that double in length."""
    for _ in range(2):  # down the columns, then along the rows
        image, window = np.pad(image, [(reach, reach), (0, 0)], mode="edge"), 1
        while shift := min(window, 2 * reach + 1 - window):
            image, window = np.maximum(image[:-shift], image[shift:]), window + shift
        image = image.T
    return image


def _slope(image: np.ndarray) -> np.ndarray:
    return np.hypot(np.diff(image, axis=0, prepend=image[:1]), np.diff(image, axis=1, prepend=image[:, :1]))


def _smooth(image: np.ndarray) -> np.ndarray:
    """Blur by one pixel, which calms a camera's grain more than it fades a stroke."""
    image = np.pad(image, 1, mode="edge")
    for _ in range(2):
        image = (image[:-2] + 2 * image[1:-1] + image[2:]).T / 4
    return image


def _shrink(image: np.ndarray) -> np.ndarray:
    return _fit(image, min(max(image.shape), WORKING_SIZE))


def _fit(image: np.ndarray, longest_side: int) -> np.ndarray:
    pillow = require("PIL.Image", "pillow")
    height, width = (max(1, round(side * longest_side / max(image.shape))) for side in image.shape)
    resized = pillow.fromarray(image).resize((width, height), pillow.Resampling.HAMMING)
    return np.array(resized, np.float32)
