"""Redraws MNIST digits as the pictures that people take of their own handwriting."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageFilter

PHOTO_FAULTS = ("grey paper", "off centre", "thin pen", "shadow", "exif rotation")
WAYS = {
    **{fault: {fault} for fault in PHOTO_FAULTS},
    "combined": set(PHOTO_FAULTS),
    "transparent": {"transparent"},
    "transparent combined": {"transparent", "off centre", "thin pen"},
    "chalk": {"chalk", "off centre", "shadow"},
    "tight crop": {"tight crop", "grey paper"},
    "desk": {"desk", "specks", "grey paper", "thin pen"},
    "ruled": {"ruled", "grey paper", "off centre", "shadow"},
    "squared": {"ruled", "squared", "thin pen"},
}
# The turn that a camera leaves in the pixels, by the EXIF orientation that undoes it.
TURNS = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def photograph(digit, faults, rng, size=(240, 180)):
    """Return the bytes of a JPEG (a PNG if transparent) of a `(28, 28, 1)` digit with the given faults."""
    ink = draw(digit, faults, rng, size)
    file = io.BytesIO()
    if "transparent" in faults:
        pixels = np.zeros((*ink.shape, 4), np.uint8)
        pixels[..., 3] = 255 * ink
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return file.getvalue()

    paper, pen = (rng.uniform(130, 200), rng.uniform(20, 70)) if "grey paper" in faults else (245, 20)
    if "chalk" in faults:
        paper, pen = rng.uniform(30, 70), rng.uniform(180, 240)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in ink.shape), indexing="ij", sparse=True)
    if "ruled" in faults:
        lean, spacing, darkness = rng.uniform(-0.1, 0.1), rng.uniform(0.2, 0.4), rng.uniform(0.15, 0.5)
        for across in [y + lean * x, x - lean * y][: 1 + ("squared" in faults)]:
            ink = np.maximum(ink, darkness * (1.2 - abs(across % spacing - spacing / 2) * min(size) / 2).clip(0, 1))
    light = paper + (pen - paper) * ink
    if "desk" in faults:
        light = np.where(abs(x + rng.uniform(-0.05, 0.05) * y) > 0.85, 60, light)
    if "shadow" in faults:
        angle = rng.uniform(0, 2 * np.pi)
        beyond_edge = x * np.cos(angle) + y * np.sin(angle) - rng.uniform(-0.5, 0.5)
        shade = (1 + np.tanh(beyond_edge / rng.uniform(0.03, 0.4))) / 2
        light = light * (1 - rng.uniform(0.3, 0.6) * shade) * (1 - 0.1 * (x**2 + y**2))
    light = light + rng.normal(0, 3, light.shape)
    picture = Image.fromarray((light[..., None] * [1, 0.97, 0.9]).clip(0, 255).astype(np.uint8))

    exif = Image.Exif()
    if "exif rotation" in faults:
        exif[ExifTags.Base.Orientation] = orientation = int(rng.choice(list(TURNS)))
        picture = picture.transpose(TURNS[orientation])
    picture.save(file, "JPEG", quality=80, exif=exif)
    return file.getvalue()


def draw(digit, faults, rng, size):
    """Return how much ink, from 0 to 1, covers each pixel of the page."""
    strokes = Image.fromarray((digit[..., 0] * 255).round().astype(np.uint8))
    strokes = strokes.resize((112, 112), Image.Resampling.BICUBIC)
    if "thin pen" in faults:
        line = Image.fromarray(centre_line(np.asarray(strokes) > 100)).convert("L")
        strokes = line.filter(ImageFilter.GaussianBlur(0.7)).point(lambda value: min(255, 2 * value))
    side = int(min(size) * rng.uniform(*((0.35, 0.6) if "off centre" in faults else (0.7, 1))))
    room = np.subtract(size, side)
    corner = rng.integers(0, room + 1) if "off centre" in faults else room // 2
    page = Image.new("L", size)
    page.paste(strokes.resize((side, side), Image.Resampling.BICUBIC), tuple(corner.tolist()))
    if "specks" in faults:
        for left, top in (rng.choice([0.15, 0.85], (2, 2)) * size).astype(int).tolist():
            page.paste(255, (left, top, left + 3, top + 3))
    if "tight crop" in faults:
        page = page.crop(page.point(lambda value: value > 30).getbbox())
    return np.asarray(page) / 255


def centre_line(mask):
    """Peel strokes down to one pixel without breaking them (Zhang and Suen's thinning)."""
    mask = np.pad(mask, 1)
    inner = mask[1:-1, 1:-1]
    clockwise = [(0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0)]
    while True:
        before = inner.sum()
        for turn in (0, 4):
            ring = np.array([mask[i : i + len(inner), j : j + len(inner)] for i, j in clockwise])
            north, east, south, west = np.roll(ring, turn, axis=0)[::2]
            neighbours = ring.sum(axis=0, dtype=np.uint8)
            runs = (ring & ~np.roll(ring, 1, axis=0)).sum(axis=0, dtype=np.uint8)
            inner &= (neighbours < 3) | (neighbours > 6) | (runs != 1) | (east & south & (north | west))
        if inner.sum() == before:
            return inner
