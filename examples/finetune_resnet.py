"""Teach a pretrained ResNet-18 your own classes, from a folder of pictures with one subfolder for each class.

The saved model and the ONNX file take (n, height, width, 3) RGB pixels from 0 to 255, and give each class's
probability. The classes' names, in that order, go into a JSON file beside them and into the ONNX file's metadata.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
from common import positive, score
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import minidl as md
from minidl.onnx import export

PRETRAINED = "timm/resnet18.a1_in1k"
MEAN, SPREAD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # of ImageNet's red, green and blue
ENDINGS = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"}


def conv(filters: int, size: int, stride: int = 1) -> list[md.Layer]:
    return [md.Conv2D(filters, size, stride=stride, padding=size // 2), md.BatchNorm()]


def block(filters: int, stride: int = 1) -> list[md.Layer]:
    shortcut = conv(filters, 1, stride) if stride > 1 else None
    return [md.Residual([*conv(filters, 3, stride), md.ReLU(), *conv(filters, 3)], shortcut=shortcut), md.ReLU()]


def resnet18(size: int = 224) -> md.Sequential:
    return md.Sequential([
        md.Standardize(),
        *conv(64, 7, stride=2), md.ReLU(), md.MaxPool2D(3, stride=2, padding=1),
        *block(64), *block(64),
        *block(128, stride=2), *block(128),
        *block(256, stride=2), *block(256),
        *block(512, stride=2), *block(512),
        md.GlobalAvgPool2D(), md.Dense(1000),
    ], input_shape=(size, size, 3))  # fmt: skip


def read_weights(source: str) -> list[np.ndarray]:
    """The weights in a folder or on the Hugging Face Hub, from PyTorch's names and layouts into `resnet18`'s."""
    file = "model.safetensors"
    tensors = load_file(Path(source, file) if Path(source).is_dir() else hf_hub_download(source, file))
    pairs = [("conv1", "bn1")]
    for name in [f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)]:
        pairs += [(f"{name}.conv1", f"{name}.bn1"), (f"{name}.conv2", f"{name}.bn2")]
        if f"{name}.downsample.0.weight" in tensors:
            pairs.append((f"{name}.downsample.0", f"{name}.downsample.1"))
    if len(pairs) != sum(tensor.ndim == 4 for tensor in tensors.values()):
        raise ValueError(f"it does not have ResNet-18's {len(pairs)} convolutions")
    weights = [MEAN, SPREAD]
    for convolution, norm in pairs:
        kernel = tensors[f"{convolution}.weight"]
        weights += [kernel.transpose(2, 3, 1, 0), np.zeros(len(kernel))]  # BatchNorm's offset stands for the bias
        weights += [tensors[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]
    return [*weights, tensors["fc.weight"].T, tensors["fc.bias"]]


def find_pictures(folder: Path) -> dict[str, list[Path]]:
    """Each class's pictures, at any depth of its subfolder. Hidden files and folders do not count."""
    files = [path.relative_to(folder) for sub in sorted(folder.glob("*/")) for path in sorted(sub.rglob("*.*"))]
    classes: dict[str, list[Path]] = {}
    strays = []
    for file in files:
        if any(part.startswith((".", "__MACOSX")) for part in file.parts) or (folder / file).is_dir():
            continue
        (classes.setdefault(file.parts[0], []) if file.suffix.lower() in ENDINGS else strays).append(folder / file)
    if strays:
        print(f"Files left out, as they do not end like pictures: {len(strays):,}, such as {strays[0]}")
    if len(counts := {name: len(paths) for name, paths in classes.items()}) < 2 or min(counts.values()) < 2:
        raise SystemExit(f"error: {folder} needs 2 or more subfolders of 2 or more pictures each, but has {counts}.")
    return classes


def read_picture(path: Path, size: int = 224) -> np.ndarray:
    """The middle square of the upright picture, as `(size, size, 3)` bytes. What is transparent becomes white."""
    try:
        with Image.open(path) as file:
            file.draft(None, (2 * size, 2 * size))  # lets a large JPEG decode at a fraction of its size
            picture = ImageOps.exif_transpose(file)
        if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
            picture = Image.fromarray(np.asarray(picture, np.float32) / 257)
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SystemExit(f"error: {path} is damaged or is not a picture ({error}). Remove or replace it.") from None
    return np.asarray(ImageOps.fit(picture.convert("RGB"), (size, size)))


def save(model: md.Sequential, classes: list[str], path: Path) -> None:
    names, onnx_path, names_path = json.dumps(classes), path.with_suffix(".onnx"), path.with_suffix(".classes.json")
    model.save(path)
    names_path.write_text(names)
    export(model, onnx_path)
    exported = onnx.load(onnx_path)
    onnx.helper.set_model_props(exported, {"classes": names})
    onnx.save(exported, onnx_path)
    print(f"Saved {path}, {onnx_path} and {names_path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with one subfolder for each class")
    parser.add_argument("--weights", default=PRETRAINED, help="a name on the Hub, or a folder with model.safetensors")
    parser.add_argument("--size", type=positive, default=224, help="the side that pictures are brought to")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, default=Path("finetuned.safetensors"), help="the other files go beside it")
    flags = parser.parse_args()
    if not flags.pictures.is_dir():
        parser.error(f"{flags.pictures} is not a folder")
    if flags.save.suffix != ".safetensors" or not flags.save.parent.is_dir():
        parser.error(f"--save needs a name that ends in .safetensors, in a folder that exists, but is {flags.save}")

    classes = find_pictures(flags.pictures)
    paths = [path for group in classes.values() for path in group]
    y = np.repeat(np.arange(len(classes)), [len(group) for group in classes.values()])
    rng = np.random.default_rng(flags.seed)
    held_out = np.concatenate([rng.permutation(len(group)) % 5 == 0 for group in classes.values()])

    resnet = resnet18(flags.size)
    try:
        resnet.set_weights(read_weights(flags.weights))
    except Exception as error:  # the Hub, the network and safetensors each have errors of their own
        hint = "Pass --weights a folder with the model.safetensors of"
        raise SystemExit(f"error: cannot load {flags.weights}: {error!r}\n{hint} {PRETRAINED}.") from None

    # The body is frozen, so each picture goes through it once, and only its 512 features are kept.
    body = resnet[:-1]
    body.lr_scale = 0
    print(f"Reading {len(paths):,} pictures of {len(classes)} classes: {', '.join(classes)}")
    batches = (paths[start : start + 32] for start in range(0, len(paths), 32))
    features = body.predict(np.stack([read_picture(path, flags.size) for path in batch]) for batch in batches)

    head = md.Sequential([md.Dense(len(classes), weight_init="zeros"), md.Softmax()], seed=flags.seed)
    optimizer = md.AdamW(md.CosineDecay(0.01, epochs=100))
    x_train, y_train = features[~held_out], y[~held_out]
    head.fit(x_train, y_train, loss=md.CrossEntropy(), optimizer=optimizer, epochs=100, batch_size=32, verbose=False)
    print(f"Right on the held-out fifth: {score(head, features[held_out], y[held_out])}")

    model = md.Sequential([*body, *head], input_shape=body.input_shape, loss=md.CrossEntropy())
    save(model, list(classes), flags.save)
