"""Objects that remember their constructor's arguments, and the checks on those arguments."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

Shape = tuple[int, ...]
Pair = tuple[int, int]
#: Settings under other frameworks' names, which would be accepted and then ignored.
_HABITS = {"learning_rate": "lr", "requires_grad": "trainable", "frozen": "trainable", "clipnorm": "clip_norm"}


class Configurable:
    """The base of layers, losses, optimizers and schedules: `type(a)(**a.settings())` makes another `a`."""

    #: Every subclass by its `class_id`. A model file can name these classes and no others.
    registry: ClassVar[dict[str, type["Configurable"]]] = {}
    #: Whether the class is one of minidl's own. A user's subclass of one is not.
    built_in: ClassVar[bool] = True
    #: What a user's constructor was given, and whether it kept that as it was under the same name.
    _arguments: dict[str, tuple[Any, bool]]

    def __init_subclass__(cls) -> None:
        cls.built_in = cls.__module__.startswith("minidl.")
        cls.registry.pop(cls.class_id(), None)  # a class defined again, as in a notebook, goes last
        cls.registry[cls.class_id()] = cls
        if "__init__" in vars(cls):
            cls.__init__ = _remembering(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def class_id(cls) -> str:
        """The name that a model file uses. Users' classes carry their module, so they replace no built-in."""
        return cls.__name__ if cls.built_in else f"{cls.__module__}:{cls.__name__}"

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        """A chance to explain a habit from another framework before Python refuses the call."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _HABITS and self.built_in:
            raise AttributeError(f"{type(self).__name__} has no setting {name}. Assign to {_HABITS[name]} instead.")
        if name in _own_arguments(type(self).__init__) and "_arguments" in vars(self):
            value = self._checked(name, value)
        object.__setattr__(self, name, value)

    def _checked(self, name: str, value: Any) -> Any:
        """A setting that is assigned later, as the constructor would have checked and kept it."""
        return getattr(type(self)(**self.settings() | {name: value}), name)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments by name, following later changes to attributes of the same name."""
        return {name: self._setting(name) for name in constructor_signature(type(self)).parameters}

    def _setting(self, name: str) -> Any:
        if name not in getattr(self, "_arguments", {}):
            return getattr(self, name)
        given, was_kept = self._arguments[name]
        now = getattr(self, name, given) if was_kept else given
        # Not a change of setting if, say, build has turned a starting value into a Parameter.
        return now if isinstance(now, (type(given), int, float, str, Configurable)) else given

    def saved_settings(self) -> dict[str, Any]:
        """The settings that a model file keeps."""
        return self.settings()

    def __repr__(self) -> str:
        parameters = constructor_signature(type(self)).parameters
        shown = {name: repr(value) for name, value in self.settings().items()}
        listed = (f"{name}={text}" for name, text in shown.items() if text != repr(parameters[name].default))
        return f"{type(self).__name__}({', '.join(listed)})"


constructor_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


@functools.cache
def _own_arguments(init: Callable[..., None]) -> frozenset[str]:
    """The arguments of a constructor that is minidl's, and so can be called again just to check them."""
    return frozenset(
        inspect.signature(init).parameters if getattr(init, "__module__", "").startswith("minidl.") else ()
    )


def _remembering(init: Callable[..., None]) -> Callable[..., None]:
    is_ours = init.__module__.startswith("minidl.")

    @functools.wraps(init)
    def wrapper(self: Configurable, *args: Any, **kwargs: Any) -> None:
        is_outermost = type(self).__init__ is wrapper  # not a call through super()
        if is_outermost and is_ours:
            self._check_positional(args)
        init(self, *args, **kwargs)
        # minidl's constructors keep each argument as an attribute. A user's may drop or transform it.
        if is_outermost and is_ours:
            self._arguments = {}
        elif is_outermost:
            given = constructor_signature(type(self)).bind(*args, **kwargs)
            given.apply_defaults()
            self._arguments = {
                name: (value, _same(getattr(self, name, ...), value)) for name, value in given.arguments.items()
            }

    return wrapper


def _same(kept: Any, given: Any) -> bool:
    return kept is given or (isinstance(kept, float | int) and isinstance(given, float | int) and kept == given)


def whole(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, provided that it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but it is {value!r}.")
    return int(value)


def real(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> float:
    """`value` as a Python float, which never widens float32, provided that `0 <= value < below`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below or (positive and value == 0):
        rule = ("above 0" if positive else "of at least 0") + (f" and below {below}" if below < math.inf else "")
        raise ValueError(f"{name} must be a finite number {rule}, but it is {value!r}.")
    return float(value)


def pair(name: str, value: Any) -> Pair:
    """A (height, width) pair from one whole number or two."""
    both = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return whole(name, both[0]), whole(name, both[1])


def instance(name: str, value: Any, kind: type) -> Any:
    """`value`, provided that it is a `kind`. The usual slip is the class without its brackets."""
    if isinstance(value, type) and issubclass(value, kind):
        raise ValueError(f"{name} is the class {value.__name__}, not an instance: write {value.__name__}().")
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a minidl.{kind.__name__}, but it is {value!r}.")
    return value
