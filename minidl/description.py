"""A whole model as JSON and arrays, and back. What `rebuild` would refuse as too large, `describe` does."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import metrics
from minidl.blueprint import Decoder, Encoder, Tensors
from minidl.history import History
from minidl.intake import Seen
from minidl.layers.base import Layer, Parameter, size_guard, substituted
from minidl.losses import Loss
from minidl.optimizers import Optimizer
from minidl.packing import Memory
from minidl.plan import output_sizes
from minidl.schedules import Schedule
from minidl.sequential import Sequential
from minidl.settings import Shape, instance, real, whole

MAX_LAYERS = 5_000
MAX_NESTING = 20
MAX_AXES = 32
MAX_VALUES = 1 << 24  # in a row of the input or of any layer's output
Json = dict[str, Any]


def describe(model: Sequential) -> tuple[Json, Tensors]:
    """All that `model` needs in order to predict and to train on."""
    if model.input_shape is None:
        raise ValueError("The model has no weights to save yet. Give it input_shape=, or call fit first.")
    _check_layers(model)
    _check_row(model.input_shape)
    _check_row((max(output_sizes([model], model.input_shape)),))
    layers, slots = _layers(model), _slots(model)
    paths = {parameter: path for path, parameter in reversed(slots.items())}  # where each first appears
    tensors = {path: np.asarray(parameter.value, model.dtype) for parameter, path in paths.items()}
    tied = {path: paths[parameter] for path, parameter in slots.items() if paths[parameter] != path}
    _tied_values(tied, tensors)
    encoder = Encoder(tensors)
    return {
        "model": encoder.encode(model, "The model"),
        "input_shape": model.input_shape,
        "dtype": model.dtype.name,
        "tied": tied,
        "slices": [path for path, layer in layers.items() if layer.passes_scale_on],
        "trainable": {path: bool(parameter.trainable) for parameter, path in paths.items()},
        "layers": {
            path: {"lr_scale": float(layer.lr_scale), "attributes": encoder.attributes(layer)}
            for path, layer in layers.items()
        },
        "loss": model.loss and encoder.encode_whole(model.loss, "The loss"),
        "optimizer": model.optimizer and _describe_optimizer(model.optimizer, paths, encoder),
        "rng": model.rng.bit_generator.state,
        "metrics": [name for name, metric in model.metrics.items() if metrics.BY_NAME.get(name) is metric],
        "history": {name: encoder.encode(np.array(row, float), name) for name, row in model.history.items()},
        "seen": dataclasses.asdict(model.seen),
    }, tensors


def rebuild(described: Json, tensors: Tensors) -> Sequential:
    """The model that `describe` gave these for. The arrays are taken out of `tensors`."""
    stored = sum(array.size for array in tensors.values())
    token = size_guard.set(_guard(stored + _tied_values(described["tied"], tensors)))
    try:
        return _rebuild(described, Decoder(tensors))
    finally:
        size_guard.reset(token)


def _rebuild(described: Json, decoder: Decoder) -> Sequential:
    model = _build(described, decoder)
    layers = _layers(model)
    if odd := layers.keys() ^ described["layers"].keys():
        raise ValueError(f"its layers differ from those that its classes make, at {sorted(odd)[:5]}")
    for path, layer in layers.items():
        layer.lr_scale = real("lr_scale", described["layers"][path]["lr_scale"])
        decoder.restore_attributes(layer, described["layers"][path]["attributes"])
    for path in described.get("slices", ()):
        layers[path].passes_scale_on = True
    parameters = {path: each for path, each in _slots(model).items() if path not in described["tied"]}
    for path, parameter in parameters.items():
        parameter.value = _array_like(parameter, path, decoder.tensors)
        parameter.trainable = bool(described.get("trainable", {}).get(path, parameter.trainable))
    loss, optimizer = described["loss"], described["optimizer"]
    model.loss = None if loss is None else instance("loss", decoder.decode_whole(loss), Loss)
    model.optimizer = None if optimizer is None else _rebuild_optimizer(optimizer, parameters, decoder)
    model.rng.bit_generator.state = described["rng"]
    model.metrics = metrics.named(described["metrics"])
    rows = {name: [*map(float, decoder.decode(row))] for name, row in described["history"].items()}
    model.history, model.seen = History(rows), Seen.from_json(described["seen"])
    model.note_scales()
    if decoder.tensors:
        raise ValueError(f"it has arrays that the model has no place for: {sorted(decoder.tensors)[:5]}")
    return model


def _build(described: Json, decoder: Decoder) -> Sequential:
    """The layers, built and tied, with blank weights."""
    shape = tuple(whole("input_shape", size) for size in described["input_shape"])
    _check_row(shape)
    model = instance("The model", decoder.decode(described["model"]), Sequential)
    _check_layers(model)
    vars(model)["dtype"] = np.dtype({"float32": np.float32, "float64": np.float64}[described["dtype"]])
    model.build_for(shape)
    if described["tied"]:
        slots = _slots(model)
        ties = {slots[path]: slots[first] for path, first in described["tied"].items()}
        if any(one.value.shape != other.value.shape for one, other in ties.items()):
            raise ValueError("it ties parameters of different shapes")
        kept = {parameter: parameter for parameter in slots.values()}
        model, decoder.objects = substituted((model, decoder.objects), kept | ties)
    return model


def _describe_optimizer(optimizer: Optimizer, paths: dict[Parameter, str], encoder: Encoder) -> Json:
    memories = {paths[each]: memory for each, memory in optimizer.memory.items() if each in paths}
    for path, memory in memories.items():
        encoder.tensors.update({f"optimizer.{slot}.{path}": a for slot, a in enumerate(memory.arrays)})
    return encoder.encode_whole(optimizer, "The optimizer") | {
        "lr": encoder.encode_whole(optimizer.lr, "The learning rate"),
        "steps": optimizer.steps,
        "position": optimizer.position_for(paths, optimizer.steps_per_epoch),
        "steps_per_epoch": optimizer.steps_per_epoch,
        "memory": {path: {"steps": m.steps, "slots": len(m.arrays)} for path, m in memories.items()},
    }


def _rebuild_optimizer(state: Json, parameters: dict[str, Parameter], decoder: Decoder) -> Optimizer:
    optimizer: Optimizer = instance("optimizer", decoder.decode_whole(state), Optimizer)
    optimizer.lr = decoder.decode_whole(state["lr"])
    optimizer.steps = _count(state["steps"])
    optimizer.position = real("position", state["position"], below=2**53)
    if state["steps_per_epoch"] is not None:
        optimizer.steps_per_epoch = _count(state["steps_per_epoch"], least=1)
    if isinstance(optimizer.lr, Schedule) and optimizer.lr.built_in:
        _count(optimizer.lr.length(1))
    for path, memory in state["memory"].items():
        names = (f"optimizer.{slot}.{path}" for slot in range(memory["slots"]))
        arrays = [_array_like(parameters[path], name, decoder.tensors) for name in names]
        optimizer.memory[parameters[path]] = Memory(arrays, _count(memory["steps"]))
    return optimizer


def _layers(model: Layer) -> dict[str, Layer]:
    """Each layer once, under the path at which it first appears."""
    found: dict[int, tuple[str, Layer]] = {}  # by id, since a dataclass has no hash
    for path, part in [("", model), *model.named_parts()]:
        if isinstance(part, Layer):
            found.setdefault(id(part), (path, part))
    return dict(found.values())


def _slots(model: Layer) -> dict[str, Parameter]:
    """Each layer's own parameters by path. A parameter that layers share is there under several."""
    return {
        f"{path}.{name}".removeprefix("."): part
        for path, layer in _layers(model).items()
        for name, part in layer.parts()
        if isinstance(part, Parameter)
    }


def _array_like(parameter: Parameter, name: str, tensors: Tensors) -> np.ndarray:
    found, wanted = tensors.pop(name, None), parameter.value
    if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        has = "missing" if found is None else f"{found.dtype} of shape {found.shape}"
        raise ValueError(f"{name} should be {wanted.dtype} of shape {wanted.shape}, but it is {has}")
    return np.require(found, requirements=["C", "W", "A"])


def _count(value: Any, least: int = 0) -> int:
    return int(real("A count of steps", whole("A count of steps", value, least), below=2**53))


def _check_layers(model: Layer) -> None:
    level, count = [model], 0
    for _ in range(MAX_NESTING + 1):
        level = [part for layer in level for _, part in layer.parts() if isinstance(part, Layer)]
        if (count := count + len(level)) > MAX_LAYERS:
            raise ValueError(f"The model is too large for a file, with over {MAX_LAYERS:,} layers.")
    if level:
        raise ValueError(f"The model is nested too deeply for a file, with over {MAX_NESTING} levels.")


def _check_row(shape: Shape) -> None:
    if len(shape) > MAX_AXES or math.prod(shape) > MAX_VALUES:
        raise ValueError(f"A row is too large for a file, with over {MAX_VALUES:,} values or {MAX_AXES} axes.")


def _tied_values(tied: dict[str, str], tensors: Tensors) -> int:
    """How many values the layers make while they are built, only to share another layer's instead."""
    count = sum(tensors[first].size for first in tied.values())
    if count > MAX_VALUES + sum(tensors[first].size for first in set(tied.values())):
        raise ValueError(f"The ties are too large for a file, with {count:,} values: share whole layers.")
    return count


def _guard(left: int) -> Callable[[str, int], None]:
    """Refuses, before any memory is taken, parameters that the file cannot fill, and huge outputs."""

    def guard(kind: str, size: int) -> None:
        nonlocal left
        if kind == "output":
            _check_row((size,))
        elif (left := left - size) < 0:
            raise ValueError("it declares layers that are too large for the weights that it holds")

    return guard
