"""Preparing a picture of a handwritten digit the way MNIST's digits were prepared."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from minidl.data.picture_files import open_picture
from minidl.support.extras import require

WORKING_SIZE = 640  # larger pictures are shrunk to this many pixels first
SMALL = 100  # a picture of at most this many pixels a side is too coarse to show grain or ruled lines
ZOOM = 6  # strokes are redrawn at this multiple of MNIST's resolution
STROKE_WIDTH = 2.4  # in MNIST's pixels; thinner pens are widened to it
MIN_CONTRAST = 0.04  # between ink and paper, where black on white is 1


def read_digit(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a photo, scan or drawing of one digit as a float32 `(28, 28, 1)` image in MNIST's style.

    The picture is turned upright, and its paper, ruled lines and shadows are removed. The digit is made light
    on dark, thickened if the pen was thin, fitted into 20×20 pixels, and centred by mass in 28×28. A picture
    that is already in that style is left as it is.

    Args:
        path: A JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM file. Reading it needs Pillow (the `image` extra).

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
    is_drawing = (grey[[0, 0, -1, -1], [0, -1, 0, -1]] == np.median(grey)).all()  # one flat colour, and no desk
    if max(grey.shape) > SMALL:
        grey = _smooth(grey)
    ink = _find_ink(grey, surroundings=not is_drawing)
    # In a close crop, what lies along the edge is ink too. A closely cropped 1 is nothing but that.
    fills_picture = ink.any() and max(_crop(ink).shape) > 0.8 * max(grey.shape)
    if fills_picture or (not ink.any() and grey.shape[0] > 2.5 * grey.shape[1]):
        ink = closer if (closer := _find_ink(grey, surroundings=False)).any() else ink
    if not ink.any():
        raise ValueError(f"{path} looks blank. Write one clear digit on paper, with a margin around it.")
    strokes = _thicken(_fit(_crop(ink), 20 * ZOOM))
    return _centre(_fit(strokes / strokes.max(), 20))[..., None]


def _read_grey(path: Path) -> np.ndarray:
    """The upright picture's brightness, from 0 to 1."""
    grey, alpha = (_shrink(np.asarray(band)) / 255 for band in open_picture(path, "LA", WORKING_SIZE).split())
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
        # Read the wrong way round, the digit's outline stays on the paper, and what is between ruled lines is ink.
        doubt = rarity * (_slope(np.log(abs(paper) + 0.2)) ** 2).sum() * (np.median(ink) + 0.01)
        if not surroundings:  # or a close crop's edge is all ink
            doubt = ink[[0, -1]].sum() + ink[:, [0, -1]].sum()
        readings.append((doubt, ink, paper))
    _, ink, paper = min(readings, key=lambda reading: reading[0])

    cleanest, bare = np.quantile(ink, [0.02, 0.25] if surroundings else [0.02, 0.1])
    ink, grain = ink - bare, bare - cleanest
    sharpness = _sharpness(ink)
    if max(grey.shape) > SMALL and min(grey.shape) > SMALL / 2:
        ink = _unruled(ink, abs(paper) + 0.05, grain)
    sharp_enough = np.clip(6 * np.median(_slope(grey)), 0.005, MIN_CONTRAST)  # sharper than the grain
    # Where the paper itself steps, as at a desk's edge, slivers that are fainter than the step are not strokes.
    certain = np.where(ink > _spread(paper, 4) + _spread(-paper, 4), ink, 0)
    if certain.max() < max(MIN_CONTRAST, 7 * grain) or sharpness < sharp_enough:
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


def _unruled(ink: np.ndarray, light: np.ndarray, grain: float) -> np.ndarray:
    """Without the lines of ruled or squared paper, but with the strokes that cross them."""
    reach = max(ink.shape) // 100 + 3
    thin = ink - _spread(-_spread(-ink, reach), reach)  # neither patches of shade nor broad strokes
    marks = np.where(thin > max(4 * grain, 0.05 * ink.max()), ink / light, 0)  # lines fade in shadow as the paper does
    ruling = _spread(np.maximum(_ruling(marks), _ruling(marks.T).T), 2)
    if not ruling.any():
        return ink
    strokes = np.where(ink > 1.2 * ruling * light + 4 * grain, ink, 0)
    bridged = np.where(ruling > 0, np.minimum(ink, -_spread(-_spread(strokes, reach), reach)), ink)
    # Scraps of lines that fade out or leave the picture are no darker than the others, and far from what is.
    is_pen = np.pad((strokes > 1.3 * ruling.max() * light)[3:-3, 3:-3], 3)
    return bridged * _spread(is_pen, 2 * reach)


def _ruling(marks: np.ndarray) -> np.ndarray:
    """How dark, at each pixel, the straight lines are that cross the picture from left to right."""
    height, width = marks.shape
    ruling, columns = np.zeros_like(marks), np.linspace(0, width - 1, 24).astype(int)
    samples = _spread(marks, 1)[:, columns]
    if samples.any(axis=0).mean() < 0.6:
        return ruling
    # Try each height at the middle with each rise of up to 1 in 4. A line may leave by the top or the bottom.
    middle, rise = np.mgrid[:height, -(width // 8) * 2 : width // 4 + 1 : 2].reshape(2, -1, 1)
    rows = np.rint(middle + rise * (columns / width - 0.5)).astype(int)
    inside = (rows >= 0) & (rows < height)
    along = samples[rows.clip(0, height - 1), range(len(columns))] * inside
    lines = np.flatnonzero((along > 0).sum(axis=1) >= 0.75 * inside.sum(axis=1))
    darkness = np.sort(along[lines])[range(len(lines)), -(inside[lines].sum(axis=1) // 2)]  # the median
    if lines.size:  # grain and shade make faint lines everywhere
        clear = darkness > 0.5 * np.quantile(darkness, 0.98)
        lines, darkness = lines[clear], darkness[clear]
    # A stroke may cross the picture too, but it is as dark as the pen, and no digit has four side by side.
    is_many = (np.diff(middle[lines, 0]) > 3).sum() >= 3
    if is_many:  # so that a 1 written along a line stays
        darkness = np.minimum(darkness, 1.2 * np.quantile(darkness, 0.75))
    if is_many or darkness.max(initial=0) < 0.6 * marks.max():
        paths = np.rint(middle[lines] + rise[lines] * (np.arange(width) / width - 0.5)).astype(int)
        np.maximum.at(ruling, (paths.clip(0, height - 1), np.arange(width)), darkness[:, None])
    return ruling


def _crop(ink: np.ndarray) -> np.ndarray:
    """Cut out the digit: its largest piece and those that belong to it, but not distant specks.

    A piece belongs if it is close, or no further away than a few times its own length.
    """
    pieces = sorted(_pieces(np.argwhere(ink > 0.4), gap=max(1, max(ink.shape) / 16)), key=len, reverse=True)
    lows, highs = (np.array([end(piece, axis=0) for piece in pieces]) for end in (np.min, np.max))
    lengths, kept = (highs - lows + 1).max(axis=1), np.arange(len(pieces)) == 0
    while True:
        low, high = lows[kept].min(axis=0), highs[kept].max(axis=0)
        gaps = np.maximum(lows - high, low - highs).max(axis=1)
        near = gaps <= np.maximum(4 * lengths + 1, (high - low).max() / 6)
        if (near == kept).all():
            return ink[low[0] : high[0] + 1, low[1] : high[1] + 1]
        kept = near


def _pieces(marks: np.ndarray, gap: float) -> Iterator[np.ndarray]:
    """Group the places of inked pixels, by growing a box until nothing is within `gap` of it."""
    while len(marks):
        piece = marks[:1]
        while True:
            near = ((marks >= piece.min(axis=0) - gap) & (marks <= piece.max(axis=0) + gap)).all(axis=1)
            if near.sum() == len(piece):
                break
            piece = marks[near]
        yield piece
        marks = marks[~near]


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
