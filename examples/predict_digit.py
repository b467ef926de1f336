"""Read your own handwriting: a saved model and pictures of single digits in, digit and confidence out.

python examples/mnist_mlp.py --recipe tuned --save digits.safetensors
python examples/predict_digit.py digits.safetensors seven.jpg three.png --preview seen.png
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

from minidl import Sequential, load
from minidl.data import read_digit
from minidl.support.extras import require

PREVIEW_MARK = b"minidl preview"  # written into a preview, so that no other picture is ever replaced


def load_digit_model(path: Path) -> Sequential:
    """A saved model, provided that it takes MNIST's pixels and scores ten digits."""
    model = load(path)
    shape = model.input_shape
    if math.prod(shape) != 28 * 28 or model.output_shape(shape) != (10,):
        raise ValueError(f"{path} is not a model from 28×28 pixels to 10 digits. Train one with mnist_mlp.py.")
    return model


def probabilities(model: Sequential, image: np.ndarray) -> np.ndarray:
    """Each digit's share of the model's belief."""
    scores = model.predict(image.reshape(1, *model.input_shape))[0].astype(float)
    if getattr(model.loss, "from_logits", False):
        scores = np.exp(scores - scores.max())
        return scores / scores.sum()
    # Ten sigmoids are not scaled to sum to 1: if all are low, the network recognises nothing.
    scores = scores.clip(0, 1)
    return scores / max(scores.sum(), 1)


def save_preview(seen: list[tuple[np.ndarray, str]], path: Path) -> None:
    """Write one picture of every image as the network saw it, enlarged, above its answer."""
    from PIL import Image, ImageDraw, PngImagePlugin

    side, width, height = 168, 180, 216
    columns = min(len(seen), 6)
    sheet = Image.new("L", (columns * width, math.ceil(len(seen) / columns) * height), "white")
    for place, (image, caption) in enumerate(seen):
        tile = Image.new("L", (width, height), "white")
        pixels = Image.fromarray((image[..., 0] * 255).round().astype(np.uint8))
        tile.paste(pixels.resize((side, side), Image.Resampling.NEAREST), (6, 6))
        ImageDraw.Draw(tile).text((6, side + 10), caption, "black", font_size=14)
        sheet.paste(tile, (place % columns * width, place // columns * height))
    path.parent.mkdir(parents=True, exist_ok=True)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", PREVIEW_MARK)
    sheet.save(path, pnginfo=notes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="a file from an MNIST example's --save")
    parser.add_argument("pictures", type=Path, nargs="+", help="photos, scans or drawings, one digit in each")
    parser.add_argument("--preview", type=Path, metavar="FILE.png", help="write what the network saw")
    flags = parser.parse_args()
    if flags.preview and flags.preview.suffix.lower() != ".png":
        parser.error(f"--preview needs a name that ends in .png, not {flags.preview}")
    if flags.preview and flags.preview.exists() and PREVIEW_MARK not in flags.preview.read_bytes():
        parser.error(f"--preview would overwrite {flags.preview}, which is not an earlier preview")
    require("PIL", "pillow")
    model, seen = load_digit_model(flags.model), []
    for path in flags.pictures:
        try:
            image = read_digit(path)
        except (ValueError, OSError) as error:
            print(f"skipped: {error}", file=sys.stderr)
            continue
        shares = probabilities(model, image)
        answer = f"{shares.argmax()} ({shares.max():.1%} sure)"
        print(f"{path}: {answer}")
        seen.append((image, f"{answer}\n{path.name}"))
    if flags.preview and seen:
        save_preview(seen, flags.preview)
        print(f"Saved {flags.preview}")
    return 0 if len(seen) == len(flags.pictures) else 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a file name that the console cannot spell
    try:
        sys.exit(main())
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
