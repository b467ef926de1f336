"""A whole model as JSON and arrays, and back."""

from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import metrics
from minidl.engine.data import Seen
from minidl.engine.intake import set_seen
from minidl.engine.state import TrainingState
from minidl.layers import Layer, Parameter
from minidl.layers.parts import find_parts, replace_parts
from minidl.losses import Loss
from minidl.losses.base import parameters_of
from minidl.losses.several import members_of
from minidl.optimizers import Optimizer, Schedule
from minidl.optimizers.packing import Memory
from minidl.storage import limits
from minidl.storage.objects import Decoder, Encoder, Tensors, is_plain, model_class
from minidl.support import instance, is_ours, overrides, real, size_guard, trees, warn, whole

if TYPE_CHECKING:
    from minidl.sequential import Sequential

Json = dict[str, Any]
Memories = dict[Parameter, Memory]


def describe(model: Sequential) -> tuple[Json, Tensors]:
    """All that the model needs in order to predict and to train on."""
    if model.input_shape is None:
        raise ValueError("The model has no weights to save yet. Give it input_shape=, or call fit first.")
    limits.check_layers(model)
    layers, slots = _layers(model), _slots(model)
    state = TrainingState.of(model, slots.values())
    paths = {parameter: path for path, parameter in reversed(slots.items())}  # where each first appears
    tensors = {path: np.asarray(state.values[parameter], model.dtype) for parameter, path in paths.items()}
    tied = {path: paths[parameter] for path, parameter in slots.items() if paths[parameter] != path}
    encoder = Encoder(tensors)
    return {
        "model": encoder.encode(model, "The model"),
        "input_shape": _described_shape(model.input_shape),
        "held": {name: _described_shape(held.input_shape) for name, held in _held_by_loss(model).items()},
        "dtype": model.dtype.name,
        "tied": tied,
        "slices": [path for path, layer in layers.items() if layer._minidl.passes_scale_on],
        "thawed": {path: is_so for path, layer in layers.items() if (is_so := layer._minidl.is_thawed) is not None},
        "trainable": {path: bool(parameter.trainable) for parameter, path in paths.items()},
        "loss": model.loss and encoder.encode_whole(model.loss, "The loss"),
        "losses": {key: encoder.attributes(loss) for key, (loss, _) in members_of(model.loss).items() if key},
        "layers": {
            path: {"lr_scale": float(layer.lr_scale), "attributes": encoder.attributes(layer)}
            for path, layer in layers.items()
        },
        "optimizer": state.optimizer and _describe_optimizer(state.optimizer, state.memory, paths, encoder),
        "rng": state.generator,
        "metrics": [
            name for name, metric in model.metrics.items() if metrics.BY_NAME.get(name.rpartition(":")[2]) is metric
        ],
        "history": {name: encoder.encode(np.array(row, float), name) for name, row in model.history.items()},
        "seen": model._minidl.seen._asdict(),
    }, tensors


def describe_additions(model: Sequential, rebuilt: Sequential, tensors: Tensors) -> Json:
    """The attributes that built-in objects were given later, such as class names: those that `rebuilt` lacks."""
    additions: Json = {}
    encoder, twins = Encoder(tensors), owners_in(rebuilt)
    for path, owner in owners_in(model).items():
        for name, value in vars(owner).items() if is_ours(type(owner)) else ():
            if _is_free(twins[path], name) and is_plain(value):
                additions.setdefault(path, {})[name] = encoder.encode(value, name)
            elif _is_free(twins[path], name):
                warn(
                    f"{type(owner).__name__}.{name} is not saved: a model file holds numbers, text, arrays, and lists, "
                    f"tuples and dicts of those, but it is a {type(value).__name__}. Convert it, or use pickle."
                )
    return additions


def rebuild(described: Json, tensors: Tensors) -> Sequential:
    """What `describe` gave these for. The arrays are taken out of `tensors`."""
    stored = sum(array.size for array in tensors.values())
    token = size_guard.set(limits.guard(stored + limits.tied_values(described["tied"], tensors)))
    try:
        return _rebuild(described, Decoder(tensors))
    finally:
        size_guard.reset(token)


def _rebuild(described: Json, decoder: Decoder) -> Sequential:
    model = _build(described, decoder)
    loss, optimizer = described["loss"], described["optimizer"]
    model.loss = None if loss is None else instance("loss", decoder.decode_whole(loss), Loss)
    for key, attributes in described.get("losses", {}).items():
        decoder.restore_attributes(members_of(model.loss)[key][0], attributes)
    for name, shape in described.get("held", {}).items():
        held = dict(find_parts(model.loss, (Layer,)))[name]
        vars(held)["dtype"] = model.dtype
        held.build_for(_shape_from(shape))
    layers = _layers(model)
    if odd := layers.keys() ^ described["layers"].keys():
        raise ValueError(f"its layers differ from those that its classes make, at {sorted(odd)[:5]}")
    for path, layer in layers.items():
        vars(layer)["lr_scale"] = real("lr_scale", described["layers"][path]["lr_scale"])  # with no effect on others
        layer._minidl.is_thawed = {None: None, True: True, False: False}[described.get("thawed", {}).get(path)]
        decoder.restore_attributes(layer, described["layers"][path]["attributes"])
    for path in described.get("slices", ()):
        layers[path]._minidl.passes_scale_on = True
    _tie(model, described["tied"])
    parameters = {path: each for path, each in _slots(model).items() if path not in described["tied"]}
    for path, parameter in [*parameters.items()]:
        if path.startswith("loss.") and path not in described.get("trainable", ()):
            del parameters[path]  # before 0.3.0 a loss's parameters never learned, and were not saved
        parameter.conform(model.dtype)
        parameter.trainable = bool(described.get("trainable", {}).get(path, parameter.trainable))
    values = {parameter: _array_like(parameter, path, decoder.tensors) for path, parameter in parameters.items()}
    optimizer, memory = (None, {}) if optimizer is None else _rebuild_optimizer(optimizer, parameters, decoder)
    TrainingState(values, described["rng"], optimizer, memory).restore(model)
    model.history.clear()
    model.history.update({name: [*map(float, decoder.decode(row))] for name, row in described["history"].items()})
    model.metrics = {name: metrics.BY_NAME[name.rpartition(":")[2]] for name in described["metrics"]}
    set_seen(model, Seen.from_json(described["seen"]))
    model.note_scales()
    owners = owners_in(model)
    for path, additions in described.get("additions", {}).items():
        for name, value in additions.items():
            if not _is_free(owners[path], name):
                raise ValueError(f"it would replace the {name} of {type(owners[path]).__name__}")
            vars(owners[path])[name] = decoder.decode(value)
    if decoder.tensors:
        raise ValueError(f"it has arrays that the model has no place for: {sorted(decoder.tensors)[:5]}")
    return model


def _build(described: Json, decoder: Decoder) -> Sequential:
    """The layers, built, with blank weights."""
    shape = _shape_from(described["input_shape"])
    model = instance("The model", decoder.decode(described["model"]), model_class())
    limits.check_layers(model)
    vars(model)["dtype"] = np.dtype({"float32": np.float32, "float64": np.float64}[described["dtype"]])
    model.build_for(shape)
    return model


def _described_shape(shape: Any) -> Any:
    """A list of sizes for one array, and for a tuple or a dict, its members under the name of its kind."""
    if not trees.is_tree(shape):
        return shape
    members = {key: _described_shape(member) for key, member in trees.members_of(shape)}
    return {"dict": members} if type(shape) is dict else {"tuple": [*members.values()]}


def _shape_from(described: Any, depth: int = 0) -> Any:
    match described:
        case {"dict": dict(members)} if members and depth < limits.MAX_NESTING:
            shape: Any = {key: _shape_from(member, depth + 1) for key, member in members.items()}
        case {"tuple": [_, *_] as members} if depth < limits.MAX_NESTING:
            shape = tuple(_shape_from(member, depth + 1) for member in members)
        case _:
            shape = tuple(whole("input_shape", size) for size in described)
    limits.check_row((trees.size(shape),) if trees.is_tree(shape) else shape)
    return shape


def _held_by_loss(model: Sequential) -> dict[str, Any]:
    """The other models that the loss holds, such as a teacher."""
    parts = find_parts(model.loss, (model_class(),)) if model.loss else ()
    own = {id(layer) for layer in model.walk()}
    return {
        name: each
        for name, each in parts
        if id(each) not in own and each.input_shape is not None and each.dtype == model.dtype
    }


def _tie(model: Sequential, tied: dict[str, str]) -> None:
    slots = _slots(model)
    if any(slots[path].stored.shape != slots[first].stored.shape for path, first in tied.items()):
        raise ValueError("it ties parameters of different shapes")
    replacements = {id(slots[path]): slots[first] for path, first in tied.items()}
    for owner in owners_in(model).values() if tied else ():
        replace_parts(owner, replacements)


def _describe_optimizer(optimizer: Optimizer, kept: Memories, paths: dict[Parameter, str], encoder: Encoder) -> Json:
    memories = {paths[each]: memory for each, memory in kept.items()}
    for path, memory in memories.items():
        encoder.tensors.update({f"optimizer.{slot}.{path}": a for slot, a in enumerate(memory.arrays)})
    return encoder.encode_whole(optimizer, "The optimizer") | {
        "lr": encoder.encode_whole(optimizer.lr, "The learning rate"),
        "steps": optimizer.steps,
        "position": optimizer.position_for(paths, optimizer.steps_per_epoch),
        "steps_per_epoch": optimizer.steps_per_epoch,
        "memory": {path: {"steps": m.steps, "slots": len(m.arrays)} for path, m in memories.items()},
    }


def _rebuild_optimizer(state: Json, parameters: dict[str, Parameter], decoder: Decoder) -> tuple[Optimizer, Memories]:
    optimizer: Optimizer = instance("optimizer", decoder.decode_whole(state), Optimizer)
    optimizer.lr = decoder.decode_whole(state["lr"])
    optimizer.steps = _count(state["steps"])
    optimizer._minidl.position = real("position", state["position"], below=2**53)
    if state["steps_per_epoch"] is not None:
        optimizer.steps_per_epoch = _count(state["steps_per_epoch"], least=1)
    if isinstance(optimizer.lr, Schedule) and not overrides(optimizer.lr, "__init__", "length"):
        _count(optimizer.lr.length(1))
    memories = {}
    for path, memory in state["memory"].items():
        names = (f"optimizer.{slot}.{path}" for slot in range(memory["slots"]))
        arrays = [_array_like(parameters[path], name, decoder.tensors) for name in names]
        memories[parameters[path]] = Memory(arrays, _count(memory["steps"]))
    return optimizer, memories


def _layers(model: Sequential) -> dict[str, Layer]:
    """Each layer once, under the path at which it first appears."""
    found: dict[int, tuple[str, Layer]] = {}  # by id, since a dataclass has no hash
    parts = [("", model), *model.named_parts()]
    for name, other in _held_by_loss(model).items():
        parts += [(f"loss.{name}", other), *other.named_parts(f"loss.{name}.")]
    for path, part in parts:
        if isinstance(part, Layer):
            found.setdefault(id(part), (path, part))
    return dict(found.values())


def owners_in(model: Sequential) -> dict[str, Any]:
    """All that a user may have set attributes on."""
    owners = _layers(model) | {"the loss": model.loss, "the optimizer": model.optimizer}
    owners |= {"the loss" + key: loss for key, (loss, _) in members_of(model.loss).items()}
    return {path: owner for path, owner in owners.items() if owner is not None}


def _is_free(owner: object, name: str) -> bool:
    """Whether an attribute of this name would take the place of nothing."""
    return not name.startswith("_") and name not in vars(owner) and getattr(type(owner), name, None) is None


def _slots(model: Sequential) -> dict[str, Parameter]:
    """The own parameters of each layer and of the loss, by path. One that they share is there under several."""
    of_layers = {
        f"{path}.{name}".removeprefix("."): part
        for path, layer in _layers(model).items()
        for name, part in layer.parts()
        if isinstance(part, Parameter)
    }
    return of_layers | {f"loss.{name}": parameter for name, parameter in parameters_of(model.loss).items()}


def _array_like(parameter: Parameter, name: str, tensors: Tensors) -> np.ndarray:
    found, wanted = tensors.pop(name, None), parameter.stored
    if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        has = "missing" if found is None else f"{found.dtype} of shape {found.shape}"
        raise ValueError(f"{name} should be {wanted.dtype} of shape {wanted.shape}, but it is {has}")
    return np.require(found, requirements=["C", "W", "A"])


def _count(value: Any, least: int = 0) -> int:
    return int(real("A count of steps", whole("A count of steps", value, least), below=2**53))
