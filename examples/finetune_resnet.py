"""Teach a pretrained ResNet-18 your own classes, from a folder of pictures with one subfolder for each class.

A fifth of each class is held out, to score on. If the folder is already split, as in train/cat and val/cat, it
trains on the one part and scores on the other.

The saved model and the ONNX file take (n, height, width, 3) RGB pixels from 0 to 255, and give each class's
probability. The classes' names, in that order, go into a JSON file beside them and into the ONNX file's metadata.
Prepare a new picture for them with `read_picture`.

Linked folders, pictures with no extension, and float or 32-bit TIFFs are read. Other files, such as HEIC, are counted
and left out.
"""

import argparse
import json
import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import onnx
from common import positive, score
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import minidl as md
from minidl.data.picture_files import FORMATS, open_picture
from minidl.onnx import export

PRETRAINED = "timm/resnet18.a1_in1k"
MEAN, SPREAD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # of ImageNet's red, green and blue
TRAINING = re.compile(r"(\w+_)?train(ing)?([ _-]?(set|data|images))?", re.IGNORECASE)
HELD_OUT = re.compile(r"(\w+_)?(val|valid|validation|eval|dev|test|testing)([ _-]?(set|data|images))?", re.IGNORECASE)

type Classes = dict[str, list[Path]]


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


def visible(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "__MACOSX"))]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def files_in(folder: Path, entered: set[Path]) -> Iterator[Path]:
    """The files at any depth. Links are followed, but never into a folder that was entered before."""
    entered.add(folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in entered:
            yield from files_in(path, entered)


def is_picture(path: Path) -> bool:
    """By its ending, so that a damaged picture is not passed over, or else by its content."""
    if Image.registered_extensions().get(path.suffix.lower()) in FORMATS:
        return True
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except OSError, ValueError, Image.DecompressionBombError:
        return False


def find_pictures(folder: Path) -> Classes:
    """The pictures in each subfolder that has any."""
    classes, strays = {}, []
    for subfolder in subfolders(folder):
        for path in files_in(subfolder, entered={folder.resolve(), *folder.resolve().parents}):
            (classes.setdefault(subfolder.name, []) if is_picture(path) else strays).append(path)
    if strays:
        print(f"Files left out, as they are not pictures that it can read: {len(strays):,}, such as {strays[0]}")
    return classes


def find_parts(folder: Path) -> tuple[Path, list[Path]]:
    """The folder to train on, and those to score on if it comes already split."""
    inside = subfolders(folder)
    training = [path for path in inside if TRAINING.fullmatch(path.name)]
    held_out = [path for path in inside if HELD_OUT.fullmatch(path.name)]
    if training and (held_out or training == inside):  # beside "bus" and "car", "train" is a class
        return training[0], held_out
    return folder, []


def split(folder: Path, seed: int) -> tuple[Classes, dict[str, Classes]]:
    """The pictures to train on, and each set to score on by its name."""
    training_folder, others = find_parts(folder)
    training = find_pictures(training_folder)
    counts = {name: len(paths) for name, paths in training.items()}
    if len(counts) < 2 or min(counts.values()) < 2:
        wanted = "2 or more subfolders of 2 or more pictures each"
        raise SystemExit(f"error: {training_folder} needs {wanted}, but has {counts}.")
    scored = {}
    for other in others:
        classes = find_pictures(other)
        if classes.keys().isdisjoint(training):
            print(f"{other} is left out, as it has no subfolder of pictures for any of the classes.")
        elif unknown := sorted(classes.keys() - training.keys()):
            raise SystemExit(f"error: {other} has the classes {unknown}, which {training_folder} lacks.")
        else:
            scored[str(other)] = classes
    if scored:
        return training, scored
    rng, rest, fifth = np.random.default_rng(seed), {}, {}
    for name, paths in training.items():
        for path, place in zip(paths, rng.permutation(len(paths)), strict=True):
            (rest if place % 5 else fifth).setdefault(name, []).append(path)
    return rest, {"the held-out fifth": fifth}


def read_picture(path: Path, size: int = 224) -> np.ndarray:
    """The middle square of the upright picture, as `(size, size, 3)` bytes. What is transparent becomes white."""
    try:
        picture = open_picture(path, "RGBA", 2 * size)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return np.asarray(ImageOps.fit(picture.convert("RGB"), (size, size)))


def features(body: md.Sequential, pictures: Classes, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """What the body makes of each picture, and the number of its class."""
    paths = [path for group in pictures.values() for path in group]
    labels = [names.index(name) for name, group in pictures.items() for _ in group]
    size = body.input_shape[0]
    batches = (np.stack([read_picture(path, size) for path in batch]) for batch in batched(paths, 32, strict=False))
    return body.predict(batches), np.array(labels)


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
    parser.add_argument("pictures", type=Path, help="a folder with one subfolder for each class, or train and val")
    parser.add_argument("--weights", default=PRETRAINED, help="a name on the Hub, or a folder with model.safetensors")
    parser.add_argument("--size", type=positive, default=224, help="the side that pictures are brought to")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, default=Path("finetuned.safetensors"), help="the other files go beside it")
    flags = parser.parse_args()
    if not flags.pictures.is_dir():
        parser.error(f"{flags.pictures} is not a folder")
    if flags.save.suffix != ".safetensors" or not flags.save.parent.is_dir():
        parser.error(f"--save needs a name that ends in .safetensors, in a folder that exists, but is {flags.save}")

    training, scored = split(flags.pictures, flags.seed)
    names = list(training)

    resnet = resnet18(flags.size)
    try:
        resnet.set_weights(read_weights(flags.weights))
    except Exception as error:  # the Hub, the network and safetensors each have errors of their own
        hint = "Pass --weights a folder with the model.safetensors of"
        raise SystemExit(f"error: cannot load {flags.weights}: {error!r}\n{hint} {PRETRAINED}.") from None

    # The body is frozen, so each picture goes through it once, and only its 512 features are kept.
    body = resnet[:-1]
    body.lr_scale = 0
    print(f"Training on {sum(map(len, training.values())):,} pictures of {len(names)} classes: {', '.join(names)}")
    x, y = features(body, training, names)

    head = md.Sequential([md.Dense(len(names), weight_init="zeros"), md.Softmax()], seed=flags.seed)
    optimizer = md.AdamW(md.CosineDecay(0.01, epochs=100))
    head.fit(x, y, loss=md.CrossEntropy(), optimizer=optimizer, epochs=100, batch_size=32, verbose=False)
    for part, pictures in scored.items():
        print(f"Right on {part}: {score(head, *features(body, pictures, names))}")

    model = md.Sequential([*body, *head], input_shape=body.input_shape, loss=md.CrossEntropy())
    save(model, names, flags.save)
