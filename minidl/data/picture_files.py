"""Opening a picture file as a viewer shows it: upright, and with 8 bits to a channel."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from minidl.support.extras import require

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
LONGEST_EXIF = 1 << 16  # bytes, in a JPEG


def open_picture(path: Path, mode: str, side: int) -> Any:
    """A Pillow image in this mode. A large JPEG is decoded at a fraction of its size, but at least `side` pixels."""
    pillow = require("PIL.Image", "pillow")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of damaged EXIF, which `_upright` copes with
        try:
            picture = pillow.open(file, formats=FORMATS)
            picture.draft(None, (side, side))
            picture = _upright(picture)
            if picture.mode == "LAB":  # which converts to nothing else
                picture = picture.convert("RGB")
            if picture.mode.startswith(("I", "F")):  # 16 or 32 bits, which `convert` would clip
                picture = pillow.fromarray(_as_bytes(np.asarray(picture, np.float32)))
            return picture.convert(mode)
        except pillow.UnidentifiedImageError:
            raise ValueError(f"{path} is not a picture in {', '.join(FORMATS)}. Save it as JPEG or PNG.") from None
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{path} is damaged or too large: {error}") from None


def _upright(picture: Any) -> Any:
    picture = picture.copy()  # which reads its EXIF afresh
    if "exif" in picture.info:  # Pillow drops a list of tags that is cut short, but skips tags that are zeros
        picture.info["exif"] += bytes(LONGEST_EXIF)
    # Pillow turns the pixels before it rewrites the EXIF, so one that is damaged past the orientation still counts.
    with contextlib.suppress(Exception):
        require("PIL.ImageOps", "pillow").exif_transpose(picture, in_place=True)
    return picture


def _as_bytes(grey: np.ndarray) -> np.ndarray:
    """Such files do not say what white is. It is a usual value if the picture comes near one, or else its brightest."""
    if not np.isfinite(grey).all():
        raise ValueError("some pixels are NaN or infinite")
    grey = grey - min(grey.min(), 0)
    brightest = grey.max() or 1
    white = next((usual for usual in (1, 255, 65535) if usual / 4 < brightest <= usual), brightest)
    return np.rint(grey / white * 255).astype(np.uint8)
