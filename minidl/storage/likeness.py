"""Seeing that a model made again from its description is the model that was described."""

import contextlib
import numbers
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minidl import initializers
from minidl.engine.plan import is_users
from minidl.engine.state import everything_in
from minidl.layers import Context, Parameter
from minidl.layers.scopes import Sandbox, current
from minidl.losses import measuring
from minidl.losses.objective import Objective, Pursuit
from minidl.losses.several import members_of
from minidl.storage.objects import is_plain, own_attributes
from minidl.storage.whole_model import owners_in
from minidl.support import is_ours, leaving_no_trace, trees

MAX_DEPTH = 40


def check_alike(model: Any, twin: Any) -> None:
    """Refuse a model whose own classes keep, or read, what its file would not bring back."""
    owners, twins = owners_in(model), owners_in(twin)
    settled = {id(each): each for each in (*owners.values(), *everything_in(model))}
    for path, owner in owners.items():
        for name, value in own_attributes(owner).items() if not is_ours(type(owner)) else ():
            if not is_plain(value) and not _is_alike(value, vars(twins[path]).get(name, ...), settled, MAX_DEPTH):
                raise ValueError(
                    f"The model was not saved, because {type(owner).__name__}.{name} would not be the same once it "
                    "was loaded. A file holds numbers, text, arrays, parameters, a model's own layers, and plain "
                    f"lists, tuples and dicts of those, but this is a {type(value).__name__}. "
                    "Convert it, or use pickle."
                )
        for name, value in _in_slots(owner).items():
            if not _is_alike(value, getattr(twins[path], name, ...), settled, MAX_DEPTH):
                raise ValueError(
                    f"The model was not saved, because {type(owner).__name__}.{name} would not be the same once it "
                    "was loaded. A file does not hold what is in __slots__: give the class none."
                )
    if users := [owner for owner in owners.values() if is_users(owner)]:
        read = _read_by(twin, users)
        for path, parameter in model.named_parts():
            if isinstance(parameter, Parameter) and parameter in read:
                raise ValueError(
                    f"The model was not saved, because your code reaches {path} through a global or a closure, and "
                    "in a loaded model would still read this one's. Pass its layer to the constructor of the layer "
                    "or loss that reads it, and keep it in an attribute."
                )


def _in_slots(owner: object) -> dict[str, Any]:
    state = object.__getstate__(owner)
    return {name: value for name, value in state[1].items() if name != "_minidl"} if isinstance(state, tuple) else {}


def _read_by(twin: Any, originals: list[Any]) -> Iterable[Parameter]:
    """The parameters that the twin reads when it runs on zeros."""
    scope = Sandbox(copies_weights=False)
    with leaving_no_trace(originals), current.set(scope), np.errstate(all="ignore"):
        for training in (False, True):
            ctx = Context(training, rng=0).fresh(twin)
            ctx.needs_backward = False
            with contextlib.suppress(Exception):  # it may need real rows
                zeros = trees.mapped(lambda shape: np.zeros((2, *shape), twin.dtype), twin.input_shape)
                outputs = trees.named("", twin.forward(zeros, ctx))
                for key, (loss, _) in members_of(twin.loss).items():
                    if isinstance(loss, Objective):
                        Pursuit(loss, twin).forward((zeros,), ctx)
                    else:
                        measuring.measure(loss, outputs[key], np.zeros_like(outputs[key]), None, None, None)
    return scope.values


def _is_alike(one: Any, other: Any, settled: dict[int, Any], depth: int) -> bool:
    """Whether two objects hold the same, as far as can be seen. Those that are `settled` need no look."""
    if one is other or not depth or other is initializers.zeros:
        return True
    if other is ...:
        return False
    if id(one) in settled or isinstance(one, np.random.Generator | np.random.RandomState):
        return True
    if isinstance(one, np.ndarray | np.generic | numbers.Number | str | bytes):
        return np.array_equal(np.asarray(one), other, equal_nan=np.asarray(one).dtype.kind == "f")
    if isinstance(one, np.dtype) or one is np.float32 or one is np.float64:  # which a file holds by name
        return np.dtype(one) == other
    settled = settled | {id(one): one}  # in case it holds itself
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        keys = (one.keys() | other.keys()) - {"_minidl"}
        pairs = [(one.get(key), other.get(key)) for key in keys]
    elif isinstance(one, list | tuple) and isinstance(other, list | tuple):
        pairs = [(len(one), len(other)), *zip(one, other, strict=False)]
    else:
        pairs = [(type(one).__name__, type(other).__name__), (_contents(one), _contents(other))]
    return all(_is_alike(this, that, settled, depth - 1) for this, that in pairs)


def _contents(value: Any) -> Any:
    """What pickle would keep of an object, or the like for those that it cannot keep."""
    if isinstance(value, Parameter):
        return value.stored
    if isinstance(value, types.FunctionType):
        return id(value.__code__), value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, type):
        return value.__qualname__
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # such as a file or a lock
        return None
    if isinstance(reduced, str):
        return reduced
    return [*reduced[1:3], *[items and [*items] for items in reduced[3:5]]]
