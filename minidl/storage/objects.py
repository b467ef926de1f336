"""Layers, losses, optimizers and their settings as JSON, and back. Reading imports and runs nothing new."""

import inspect
import math
from typing import Any

import numpy as np

from minidl import initializers
from minidl.layers import Layer, Parameter
from minidl.support import Configurable, constructor_signature, is_ours
from minidl.support.files import NotHereError

MAX_DEPTH = 100  # of nested JSON values; a container of layers takes three
MAX_OBJECTS = 10_000
#: The public attributes of layers and of models that a file holds by other means.
OF_LAYERS, OF_MODELS = {"built", "dtype", "lr_scale"}, {"history", "metrics", "loss", "optimizer", "rng"}
Tensors = dict[str, np.ndarray]


class Encoder:
    """Turns values into JSON. Arrays go into `tensors`, and an object met twice is written once."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.numbers: dict[int, int] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """`value` as JSON. `where` names it in an error."""
        if depth > MAX_DEPTH:
            raise ValueError(f"{where} is nested too deeply for a model file.")

        def inner(item: Any) -> Any:
            return self.encode(item, where, depth + 1)

        match value:
            case np.number() | np.bool_():
                return inner(value.item())
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [inner(item) for item in value]
            case tuple():
                return {"tuple": [inner(item) for item in value]}
            case slice():
                return {"slice": [inner(item) for item in (value.start, value.stop, value.step)]}
            case dict():
                return {"dict": [[inner(key), inner(_lasting(key, item))] for key, item in value.items()]}
            case np.ndarray() if _is_text(value):
                letters = np.array(value, str)[..., None].copy().view(np.uint32)
                return {"text": inner(letters), "as_objects": value.dtype == object}
            case np.ndarray() if is_plain(np.asarray(value)):
                name = f"arrays.{len(self.tensors)}"
                self.tensors[name] = value
                return {"array": name}
            case Parameter():
                return {"parameter": inner(value.stored), "trainable": bool(value.trainable)}
            case Configurable():
                return self._object(value, depth + 2)
            case _ if value is initializers.zeros:
                return {"initializer": "zeros"}
            case _ if isinstance(value, np.dtype) or value is np.float32 or value is np.float64:
                return np.dtype(value).name
        raise ValueError(
            f"{where} is {value!r}, which a model file cannot hold. It holds numbers, text, arrays, "
            "layers, and lists, tuples and dicts of those. Take a name instead, or use pickle."
        )

    def attributes(self, owner: Configurable) -> dict[str, Any]:
        """The numbers, text and arrays that `owner` keeps beyond its settings, such as a fixed mask."""
        if is_ours(type(owner)) and id(owner) in self.numbers:
            return {}
        # The rest is for __init__ and build to make again.
        return {name: self.encode(value, name) for name, value in own_attributes(owner).items() if is_plain(value)}

    def encode_whole(self, value: Any, where: str) -> dict[str, Any]:
        """`value` together with its attributes."""
        encoded = self.encode(value, where)
        attributes = self.attributes(value) if isinstance(value, Configurable) else {}
        return {"value": encoded, "attributes": attributes}

    def _object(self, value: Configurable, depth: int) -> dict[str, Any]:
        if id(value) in self.numbers:
            return {"same": self.numbers[id(value)]}
        self.numbers[id(value)] = number = len(self.numbers)
        settings = {
            name: self.encode(_lasting(name, item), f"The argument {name!r} of {type(value).__name__}", depth)
            for name, item in value.saved_settings().items()
        }
        return {"class": value.class_id(), "id": number, "settings": settings}


class Decoder:
    """Reads what `Encoder` wrote. Only subclasses of `Configurable` that are already defined can be made."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.objects: dict[int, Configurable] = {}
        self.sizes: dict[int, int] = {}
        self.count = 0

    def decode(self, value: Any, depth: int = 0) -> Any:
        """The value that this JSON stands for. Each array is taken out of `tensors`, so none counts twice."""
        if depth > MAX_DEPTH:
            raise ValueError("it is nested too deeply")

        def inner(item: Any) -> Any:
            return self.decode(item, depth + 1)

        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [inner(item) for item in value]
            case {"float": "nan" | "inf" | "-inf" as text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(inner(item) for item in items)
            case {"slice": [start, stop, step]}:
                return slice(inner(start), inner(stop), inner(step))
            case {"dict": list(items)}:
                return {inner(key): inner(item) for key, item in items}
            case {"array": str(name)}:
                return self.tensors.pop(name)
            case {"text": letters, "as_objects": bool(as_objects)}:
                codes = np.ascontiguousarray(inner(letters), np.uint32)
                return codes.view(f"U{codes.shape[-1]}")[..., 0].astype(object if as_objects else str)
            case {"parameter": array, "trainable": bool(trainable)}:
                return Parameter(inner(array), trainable=trainable)
            case {"initializer": "zeros"}:
                return initializers.zeros
            case {"same": int(number)}:
                self._add(self.sizes[number])  # or a few lines could stand for billions of layers
                return self.objects[number]
            case {"class": str(name), "id": int(number), "settings": dict(settings)}:
                return self._object(_find_class(name), number, settings, depth + 2)
        raise ValueError(f"it holds a value that minidl does not write: {str(value)[:80]}")

    def restore_attributes(self, owner: Configurable, attributes: dict[str, Any]) -> None:
        """Undo `Encoder.attributes`."""
        if attributes and is_ours(type(owner)) and any(owner is made for made in self.objects.values()):
            raise ValueError(f"it gives {type(owner).__name__} attributes beyond its settings")
        for name, value in attributes.items():
            vars(owner)[name] = self.decode(value)

    def decode_whole(self, encoded: dict[str, Any]) -> Any:
        """Undo `Encoder.encode_whole`."""
        value = self.decode(encoded["value"])
        self.restore_attributes(value, encoded["attributes"])
        return value

    def _object(self, cls: type[Configurable], number: int, settings: dict[str, Any], depth: int) -> Any:
        signature, counted = constructor_signature(cls), self.count
        if unknown := settings.keys() - signature.parameters.keys():
            raise ValueError(f"{cls.__name__} has no arguments {sorted(unknown)}")
        self._add(1)
        given = {name: self.decode(item, depth) for name, item in settings.items()}
        call = inspect.BoundArguments(signature, given)
        self.objects[number], self.sizes[number] = cls(*call.args, **call.kwargs), self.count - counted
        return self.objects[number]

    def _add(self, objects: int) -> None:
        self.count += objects
        if self.count > MAX_OBJECTS:
            raise ValueError(f"it is too large, with over {MAX_OBJECTS:,} layers")


def model_class() -> Any:
    """`Sequential`, which lies in a room above this one."""
    return Configurable.registry["Sequential"]


def own_attributes(owner: object) -> dict[str, Any]:
    """All but minidl's."""
    others = {"_minidl"}
    others |= OF_LAYERS if isinstance(owner, Layer) else set()
    others |= OF_MODELS if isinstance(owner, model_class()) else set()
    return {name: value for name, value in vars(owner).items() if name not in others}


def _lasting(name: Any, value: Any) -> Any:
    """An initializer has done its work by the time of saving, so any other can stand in for it."""
    is_initializer = str(name).endswith(("init", "initializer")) and not isinstance(value, Configurable)
    return initializers.zeros if is_initializer and callable(value) else value


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `value` is only data, and would come back from a file as the type that it is."""
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return depth < MAX_DEPTH // 2 and all(is_plain(item, depth + 1) for item in items)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return (value.dtype.kind in "biuf" and value.dtype.itemsize <= 8) or _is_text(value)
    return value is None or type(value) in (bool, int, float, str)


def _is_text(array: Any) -> bool:
    return array.dtype.kind == "U" or (array.dtype == object and all(isinstance(item, str) for item in array.flat))


def _find_class(class_id: str) -> type[Configurable]:
    if class_id in Configurable.registry:
        return Configurable.registry[class_id]
    # A class may have moved, as from a notebook to a module. The latest of that name is taken.
    module, _, name = class_id.rpartition(":")
    for cls in reversed(Configurable.registry.values()):
        if module and cls.__name__ == name and not is_ours(cls):
            return cls
    raise NotHereError(f"it uses the class {name}, which is not defined here. Define or import {name} before load")
