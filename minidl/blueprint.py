"""Layers, losses, optimizers and their settings as JSON, and back. Reading imports and runs nothing new."""

import inspect
import math
from typing import Any

import numpy as np

from minidl.settings import Configurable, constructor_signature

MAX_DEPTH = 100  # of nested JSON values; a container of layers takes three
MAX_OBJECTS = 10_000


class Encoder:
    """Turns values into JSON. Arrays go into `tensors`, and an object met twice is written once.

    A `plain` encoder refuses layers and other objects.
    """

    def __init__(self, tensors: dict[str, np.ndarray], *, plain: bool = False) -> None:
        self.tensors, self.plain = tensors, plain
        self.numbers: dict[int, int] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """`value` as JSON. `where` names it in an error."""
        if depth > MAX_DEPTH or len(self.numbers) > MAX_OBJECTS:
            raise ValueError(
                f"The model is nested too deeply, or has over {MAX_OBJECTS:,} layers, to be saved."
            )

        def inner(item: Any) -> Any:
            return self.encode(item, where, depth + 1)

        match value:
            case np.generic():
                return inner(value.item())
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [inner(item) for item in value]
            case tuple():
                return {"tuple": [inner(item) for item in value]}
            case dict():
                return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
            case np.dtype():
                return value.name
            case np.ndarray() if value.dtype.kind in "biuf":
                name = f"arrays.{len(self.tensors)}"
                self.tensors[name] = value
                return {"array": name}
            case Configurable() if not self.plain:
                return self._object(value, depth + 2)
        raise ValueError(
            f"{where} is {value!r}, which a model file cannot hold. It holds numbers, text, arrays, "
            "layers, and lists, tuples and dicts of those. Take a name instead, or use pickle."
        )

    def _object(self, value: Configurable, depth: int) -> dict[str, Any]:
        if id(value) in self.numbers:
            return {"same": self.numbers[id(value)]}
        self.numbers[id(value)] = number = len(self.numbers)
        settings = {}
        for name, setting in value.saved_settings().items():
            if callable(setting) and name.endswith("_init"):
                setting = "zeros" if value.built_in else None  # an initializer has done its work
            settings[name] = self.encode(setting, f"The argument {name!r} of {type(value).__name__}", depth)
        return {"class": value.class_id(), "id": number, "settings": settings}


class Decoder:
    """Reads what `Encoder` wrote. Only subclasses of `Configurable` that are already defined can be made."""

    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors
        self.objects: dict[int, Configurable] = {}
        self.sizes: dict[int, int] = {}
        self.count = 0

    def decode(self, value: Any, depth: int = 0) -> Any:
        """The value that this JSON stands for."""
        if depth > MAX_DEPTH or self.count > MAX_OBJECTS:
            raise ValueError(
                f"it is nested more than {MAX_DEPTH} levels deep or has over {MAX_OBJECTS:,} layers"
            )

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
            case {"dict": list(items)}:
                return {inner(key): inner(item) for key, item in items}
            case {"array": str(name)}:
                return self.tensors[name]
            case {"same": int(number)}:
                self.count += self.sizes[number]  # or a few lines could stand for billions of layers
                return self.objects[number]
            case {"class": str(name), "id": int(number), "settings": dict(settings)}:
                cls, counted = _find_class(name), self.count
                self.count += 1
                given = {key: self.decode(item, depth + 2) for key, item in settings.items()}
                if unknown := given.keys() - constructor_signature(cls).parameters.keys():
                    raise ValueError(f"{cls.__name__} has no arguments {sorted(unknown)}")
                call = inspect.BoundArguments(constructor_signature(cls), given)
                self.objects[number], self.sizes[number] = (
                    cls(*call.args, **call.kwargs),
                    self.count - counted,
                )
                return self.objects[number]
        raise ValueError(f"it holds a value that minidl does not write: {str(value)[:80]}")


def _find_class(class_id: str) -> type[Configurable]:
    if class_id in Configurable.registry:
        return Configurable.registry[class_id]
    # A class may have moved, as from a notebook to a module. The latest of that name is taken.
    module, _, name = class_id.rpartition(":")
    for cls in reversed(Configurable.registry.values()):
        if module and cls.__name__ == name and not cls.built_in:
            return cls
    raise ValueError(
        f"it uses the class {name}, which is not defined here. Define or import {name} before load"
    )
