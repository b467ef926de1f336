"""The model file: one safetensors file with a JSON description, a format version and a digest."""

import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minidl.storage.likeness import check_alike
from minidl.storage.objects import Tensors
from minidl.storage.whole_model import describe, describe_additions, rebuild
from minidl.support.files import NotHereError, write_atomically

if TYPE_CHECKING:
    from minidl.sequential import Sequential

FORMAT_VERSION = 3
MAX_HEADER_BYTES = 16 << 20


def save(model: Sequential, path: str | os.PathLike[str]) -> None:
    """Write a model to `path`."""
    write_atomically(path, to_bytes(*checked_description(model)))


def checked_description(model: Sequential) -> tuple[str, Tensors]:
    """The model as JSON and arrays, provided that `load` could make it again from them."""
    description, tensors = describe(model)
    try:
        text = json.dumps(description, allow_nan=False)
        twin = rebuild(json.loads(text), dict(tensors))
    except Exception as error:
        raise ValueError(f"The model was not saved, because its file would not load: {error}") from error
    check_alike(model, twin)
    if additions := describe_additions(model, twin, tensors):
        text = json.dumps(description | {"additions": additions})
    return text, tensors


def load(path: str | os.PathLike[str]) -> Sequential:
    """Open a file."""
    path = Path(path).expanduser()
    try:
        text, tensors = read(path)
        return rebuild(json.loads(text), tensors)
    except OSError:
        raise
    except ValueError as error:
        same_kind = NotHereError if isinstance(error, NotHereError) else ValueError
        raise same_kind(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except Exception as error:  # a wrong type or a missing entry, anywhere in the description
        raise ValueError(f"Cannot load {path}: it is damaged, or does not fit its classes ({error!r}).") from error


def to_bytes(text: str, tensors: Tensors) -> bytes:
    """The content of a file with this description and these arrays."""
    import safetensors.numpy

    tensors = {name: np.asarray(a, a.dtype.newbyteorder("<"), order="C") for name, a in tensors.items()}
    metadata = {"format": "minidl", "version": str(FORMAT_VERSION), "model": text}
    content = safetensors.numpy.save(tensors, metadata | {"digest": _digest(text, tensors)})
    if _header_bytes(content) > MAX_HEADER_BYTES:
        raise ValueError(f"A model file holds up to {MAX_HEADER_BYTES >> 20} MiB of settings: use arrays.")
    return content


def read(path: Path) -> tuple[str, Tensors]:
    """A file's description and arrays, provided that they are whole."""
    import safetensors

    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" or _header_bytes(start) > MAX_HEADER_BYTES:
        if start.startswith((b"\x80", b"PK")):
            raise ValueError("it is a pickle or a zip archive, which could run code")
        raise ValueError(f"it is not a model file, or its header is over {MAX_HEADER_BYTES >> 20} MiB")
    try:
        with safetensors.safe_open(path, "numpy") as contents:
            metadata = contents.metadata() or {}
            _check_format(metadata)
            tensors = {name: contents.get_tensor(name) for name in contents.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is damaged or cut short ({error})") from error
    if _digest(metadata["model"], tensors) != metadata["digest"]:
        raise ValueError("it is damaged: its contents do not match their digest")
    if metadata["version"] == "1":  # its Standardize kept no remainder
        for layer in [name.removesuffix("rows_seen") for name in tensors if name.endswith(".rows_seen")]:
            if layer + "spread" in tensors:
                tensors[layer + "remainder"] = np.zeros_like(tensors[layer + "spread"])
    return metadata["model"], tensors


def _check_format(metadata: dict[str, str]) -> None:
    if metadata.get("format") != "minidl":
        raise ValueError("it is a safetensors file, but not one that minidl wrote")
    if metadata["version"] not in map(str, range(1, FORMAT_VERSION + 1)):
        raise NotHereError(
            f"it has format version {metadata['version'][:20]}, and this minidl reads up to "
            f"{FORMAT_VERSION}. Upgrade to a newer minidl"
        )


def _header_bytes(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


def _digest(text: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
