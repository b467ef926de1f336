"""The model file: one safetensors file with a JSON description, a format version and a digest."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from minidl import metrics
from minidl.blueprint import Decoder, Encoder
from minidl.files import write_atomically
from minidl.history import History
from minidl.intake import Seen
from minidl.layers.base import Layer, Parameter, size_guard, substituted
from minidl.losses import Loss
from minidl.optimizers import Optimizer
from minidl.packing import Memory
from minidl.plan import output_sizes
from minidl.sequential import Sequential
from minidl.settings import instance, real, whole

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 64 << 20
MAX_ROW_VALUES = 1 << 26  # in the input or in any layer's output
Tensors = dict[str, np.ndarray]


def save(model: Sequential, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`."""
    import safetensors.numpy

    if model.input_shape is None:
        raise ValueError("The model has no weights to save yet. Give it input_shape=, or call fit first.")
    if max(math.prod(model.input_shape), *output_sizes([model], model.input_shape)) > MAX_ROW_VALUES:
        raise ValueError(f"A model file cannot declare more than {MAX_ROW_VALUES:,} values in one row.")
    tensors: Tensors = {}
    text = json.dumps(_describe(model, tensors), allow_nan=False)
    if len(json.dumps(text)) + 200 * len(tensors) > MAX_HEADER_BYTES:
        raise ValueError(f"The model's settings and history take over {MAX_HEADER_BYTES >> 20} MiB as JSON.")
    tensors = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), order="C") for name, array in tensors.items()
    }
    metadata = {
        "format": "minidl",
        "version": str(FORMAT_VERSION),
        "model": text,
        "digest": _digest(text, tensors),
    }
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load(path: str | os.PathLike[str]) -> Sequential:
    """Open a file that `Sequential.save` wrote. The model predicts, and trains on, exactly as it would have.

    Nothing that the file names is imported or run. Classes of your own must be defined first.

    Raises:
        ValueError: If the file is damaged, is not a minidl model, or is from a newer format.

    Examples:
        >>> from minidl import Dense, Sequential, load
        >>> Sequential([Dense(2)], input_shape=(3,)).save("model.safetensors")
        >>> load("model.safetensors")
        Sequential([Dense(units=2)])
    """
    import safetensors

    path = Path(path).expanduser()
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:] != b"{" or int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
            pickled = start.startswith((b"\x80", b"PK"))
            raise ValueError(
                "it is a pickle or a zip archive, which could run code"
                if pickled
                else "it is not a model file"
            )
        with safetensors.safe_open(path, "numpy") as contents:
            metadata = contents.metadata() or {}
            if metadata.get("format") != "minidl":
                raise ValueError("it is a safetensors file, but not one that minidl wrote")
            if metadata["version"] != str(FORMAT_VERSION):
                raise ValueError(
                    f"it has format version {metadata['version'][:20]}, and this minidl reads up to "
                    f"{FORMAT_VERSION}. Upgrade to a newer minidl"
                )
            tensors = {name: contents.get_tensor(name) for name in contents.keys()}  # noqa: SIM118
        if _digest(metadata["model"], tensors) != metadata["digest"]:
            raise ValueError("it is damaged: its contents do not match their digest")
        return _rebuild(json.loads(metadata["model"]), tensors)
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise ValueError(f"Cannot load {path}: it is damaged or cut short ({error!r}).") from error


def _digest(text: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _paths(model: Layer, kind: type) -> dict[Any, str]:
    """Each part of this kind, with the path at which it first appears."""
    paths: dict[Any, str] = {}
    for path, part in [("", model), *model.named_parts()]:
        if isinstance(part, kind):
            paths.setdefault(part, path)
    return paths


def _own_attributes(owner: Layer | Optimizer | Loss, encoder: Encoder) -> dict[str, Any]:
    """The numbers, text and arrays that a user's class keeps beside its parameters, such as a fixed mask."""
    found = {}
    if not owner.built_in:
        parts = {path.split(".")[0] for path, _ in owner.parts()} if isinstance(owner, Layer) else set()
        for name in sorted(vars(owner).keys() - parts - _FRAMEWORK_ATTRIBUTES):
            with contextlib.suppress(ValueError):  # anything else is for __init__ and build to make again
                found[name] = Encoder(encoder.tensors, plain=True).encode(vars(owner)[name], name)
    return found


_FRAMEWORK_ATTRIBUTES = {
    "_arguments",
    "built",
    "dtype",
    "lr_scale",
    "memory",
    "packs",
    "_packed",
    "history",
    "metrics",
}


def _describe(model: Sequential, tensors: Tensors) -> dict[str, Any]:
    encoder, paths, optimizer = Encoder(tensors), _paths(model, Parameter), model.optimizer
    tensors.update({path: parameter.value for parameter, path in paths.items()})
    memories = {
        paths[p]: memory for p, memory in (optimizer.memory if optimizer else {}).items() if p in paths
    }
    for path, memory in memories.items():
        tensors.update({f"optimizer.{slot}.{path}": array for slot, array in enumerate(memory.arrays)})
    return {
        "model": encoder.encode(model, "The model"),
        "input_shape": model.input_shape,
        "dtype": model.dtype.name,
        "layers": {
            path: {"lr_scale": float(layer.lr_scale), "attributes": _own_attributes(layer, encoder)}
            for layer, path in _paths(model, Layer).items()
        },
        "tied": {path: paths[p] for path, p in model.named_parts() if p in paths and paths[p] != path},
        "loss": encoder.encode(model.loss, "The loss"),
        "loss_attributes": _own_attributes(model.loss, encoder) if model.loss else {},
        "optimizer": encoder.encode(optimizer, "The optimizer"),
        "optimizer_state": optimizer
        and {
            "steps": optimizer.steps,
            "position": optimizer.position,
            "steps_per_epoch": optimizer.steps_per_epoch,
            "memory": {path: {"steps": m.steps, "slots": len(m.arrays)} for path, m in memories.items()},
            "attributes": _own_attributes(optimizer, encoder),
        },
        "rng": model.rng.bit_generator.state,
        "metrics": [name for name, metric in model.metrics.items() if metrics.BY_NAME.get(name) is metric],
        "history": {name: encoder.encode(values, "The history") for name, values in model.history.items()},
        "seen": dataclasses.asdict(model.seen),
    }


def _guard(values_in_file: int) -> Callable[[str, int], None]:
    """Refuses, before any memory is taken, sizes that the file cannot back up."""
    left = values_in_file

    def guard(kind: str, size: int) -> None:
        nonlocal left
        left -= size if kind == "parameter" else 0
        if left < 0 or (kind == "output" and size > MAX_ROW_VALUES):
            raise ValueError(f"it declares a layer that is too large, with {size:,} values in one {kind}")

    return guard


def _rebuild(described: dict[str, Any], tensors: Tensors) -> Sequential:
    decoder = Decoder(tensors)
    model = _build(described, decoder)
    for layer, path in _paths(model, Layer).items():
        layer.lr_scale = real("lr_scale", described["layers"][path]["lr_scale"])
        _restore_attributes(layer, described["layers"][path]["attributes"], decoder)
    parameters = {path: parameter for parameter, path in _paths(model, Parameter).items()}
    if unused := [
        name for name in tensors if name not in parameters and not name.startswith(("optimizer.", "arrays."))
    ]:
        raise ValueError(f"it has weights that the layers have no place for: {unused[:5]}")
    for path, parameter in parameters.items():
        parameter.value = _tensor(tensors, path, parameter)
    if described["loss"] is not None:
        model.loss = loss = instance("loss", decoder.decode(described["loss"]), Loss)
        _restore_attributes(loss, described["loss_attributes"], decoder)
    if described["optimizer"] is not None:
        model.optimizer = optimizer = instance("optimizer", decoder.decode(described["optimizer"]), Optimizer)
        state = described["optimizer_state"]
        _restore_attributes(optimizer, state["attributes"], decoder)
        optimizer.steps, optimizer.position = (
            whole("steps", state["steps"], 0),
            real("position", state["position"]),
        )
        if state["steps_per_epoch"] is not None:
            optimizer.steps_per_epoch = whole("steps_per_epoch", state["steps_per_epoch"])
        for path, memory in state["memory"].items():
            arrays = [
                _tensor(tensors, f"optimizer.{slot}.{path}", parameters[path])
                for slot in range(memory["slots"])
            ]
            optimizer.memory[parameters[path]] = Memory(arrays, whole("steps", memory["steps"], 0))
    model.rng.bit_generator.state = described["rng"]
    model.metrics = metrics.named(described["metrics"])
    model.history = History(
        {name: [*map(float, decoder.decode(row))] for name, row in described["history"].items()}
    )
    model.seen = Seen.from_json(described["seen"])
    return model


def _build(described: dict[str, Any], decoder: Decoder) -> Sequential:
    shape = tuple(whole("input_shape", size) for size in described["input_shape"])
    sizes = [decoder.tensors[first].size for first in described["tied"].values()]
    guard = _guard(sum(array.size for array in decoder.tensors.values()) + sum(sizes[:100]))
    guard("output", math.prod(shape))
    token = size_guard.set(guard)
    try:
        model = instance("The model", decoder.decode(described["model"]), Sequential)
        model.dtype = np.dtype({"float32": np.float32, "float64": np.float64}[described["dtype"]])
        model.build_for(shape)
    finally:
        size_guard.reset(token)
    parts = dict(model.named_parts())
    ties = {
        parts[path]: parts[first]
        for path, first in described["tied"].items()
        if parts[path] is not parts[first]
    }
    return substituted(model, ties | {parameter: parameter for parameter in ties.values()}) if ties else model


def _tensor(tensors: Tensors, name: str, like: Parameter) -> np.ndarray:
    found, wanted = tensors.get(name), like.value
    if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        has = "missing" if found is None else f"{found.dtype} of shape {found.shape}"
        raise ValueError(f"{name} should be {wanted.dtype} of shape {wanted.shape}, but it is {has}")
    return np.require(found, requirements=["C", "W", "A"])


def _restore_attributes(
    owner: Layer | Optimizer | Loss, attributes: dict[str, Any], decoder: Decoder
) -> None:
    if not owner.built_in:
        vars(owner).update({name: decoder.decode(value) for name, value in attributes.items()})
