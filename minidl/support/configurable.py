"""Objects that remember their constructor's arguments, and what users' subclasses have changed."""

import annotationlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar

#: Settings under other frameworks' names, which would be accepted and then ignored.
_HABITS = {"learning_rate": "lr", "requires_grad": "trainable", "frozen": "trainable", "clipnorm": "clip_norm"}


#: Methods that a subclass may override and still compute what its parent does.
_NO_MATHEMATICS = {"build", "output_shape", "check_input", "check_targets", "class_weights", "fit", "summary"}


def is_ours(code: object) -> bool:
    """Whether minidl defined this class or function."""
    return str(getattr(code, "__module__", "")).startswith("minidl.")


def overrides(instance: object, *methods: str) -> bool:
    """Whether a user has put code of their own in place of any of these methods."""
    for name in methods:  # noqa: SIM110  (a generator would take thrice as long, on every call of a model)
        if not is_ours(getattr(instance, name, is_ours)):
            return True
    return False


def _keeps(cls: type, promise: str) -> bool:
    """Whether a promise was made about this class's mathematics, and not only about a parent's."""
    inherited = {name for base in filter(is_ours, cls.__mro__) for name in vars(base) if callable(getattr(base, name))}
    mathematics = {name for name in inherited - _NO_MATHEMATICS if name == "__call__" or not name.startswith("_")}
    maker = next(base for base in cls.__mro__ if promise in vars(base))
    newer = cls.__mro__[: cls.__mro__.index(maker)]
    authors = [base for base in newer if not is_ours(base) and mathematics & vars(base).keys()]
    # A base class that computes nothing can only have meant the first code that is written under it.
    is_abstract = not any(mathematics & vars(base).keys() for base in maker.__mro__[:-1] if not _is_protocol(base))
    return len(authors) <= (is_abstract and not is_ours(maker))


def _is_protocol(cls: type) -> bool:
    return cls is Configurable or (is_ours(cls) and Configurable in cls.__bases__)


#: `last` stands for the last assignment to any layer, loss or parameter. While it is the same, none needs a look.
assignments = types.SimpleNamespace(last=object())


class Books:
    """What minidl notes on an object. It is kept under the one reserved attribute, `_minidl`."""

    #: What a user's constructor was given, and whether it kept that as it was under the same name.
    arguments: dict[str, tuple[Any, bool]] = {}  # noqa: RUF012  (it is replaced, never changed)
    #: Whether the constructor is still running.
    is_new = False


class Configurable:
    """The base of layers, losses, optimizers and schedules: `type(a)(**a.settings())` makes another `a`."""

    #: Every subclass by its `class_id`. A model file can name these classes and no others.
    registry: ClassVar[dict[str, type[Configurable]]] = {}
    #: Flags that vouch for a class's code. A subclass that overrides the mathematics must set them again.
    promises: ClassVar[tuple[str, ...]] = ("rowwise", "stepwise", "traceable")
    _kind_of_books: ClassVar[type[Books]] = Books

    @functools.cached_property
    def _minidl(self) -> Any:
        return self._kind_of_books()

    def __init_subclass__(cls) -> None:
        for promise in () if is_ours(cls) else cls.promises:
            if hasattr(cls, promise) and not _keeps(cls, promise):
                setattr(cls, promise, False)
        cls.registry.pop(cls.class_id(), None)  # a class defined again, as in a notebook, goes last
        cls.registry[cls.class_id()] = cls
        if "__init__" in vars(cls):
            cls.__init__ = _remembering(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def class_id(cls) -> str:
        """The name that a model file uses. Users' classes carry their module, so they replace no built-in."""
        return cls.__name__ if is_ours(cls) else f"{cls.__module__}:{cls.__name__}"

    @classmethod
    def _check_positional(cls, args: tuple[object, ...]) -> None:
        """A chance to explain a habit from another framework before Python refuses the call."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _HABITS and is_ours(type(self)):
            raise AttributeError(f"{type(self).__name__} has no setting {name}. Assign to {_HABITS[name]} instead.")
        if name in _own_arguments(type(self).__init__) and not self._minidl.is_new:
            value = self._checked(name, value)
        object.__setattr__(self, name, value)
        assignments.last = object()

    def _checked(self, name: str, value: Any) -> Any:
        """A setting that is assigned later, as the constructor would have checked and kept it."""
        return getattr(type(self)(**self.settings() | {name: value}), name)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments by name, following later changes to attributes of the same name."""
        return {name: self._setting(name) for name in constructor_signature(type(self)).parameters}

    def _setting(self, name: str) -> Any:
        if name not in self._minidl.arguments:
            return getattr(self, name)
        given, was_kept = self._minidl.arguments[name]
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


#: Annotations stay text, since they may name what only a type checker imports.
constructor_signature: Callable[[Any], inspect.Signature] = functools.cache(
    functools.partial(inspect.signature, annotation_format=annotationlib.Format.STRING)
)


@functools.cache
def _own_arguments(init: Callable[..., None]) -> frozenset[str]:
    """The arguments of a constructor that is minidl's, and so can be called again just to check them."""
    return frozenset(constructor_signature(init).parameters if is_ours(init) else ())


def _check_keywords(cls: type, init: Callable[..., None], given: dict[str, Any]) -> None:
    """Python's own error would name the base class that has the constructor, and not say what it does take."""
    if unknown := given.keys() - _own_arguments(init):
        known = ", ".join(constructor_signature(cls).parameters) or "none"
        raise TypeError(f"{cls.__name__} has no argument {min(unknown)}. It takes {known}.")


def _remembering(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(self: Configurable, *args: Any, **kwargs: Any) -> None:
        is_outermost = type(self).__init__ is wrapper  # not a call through super()
        if is_outermost and is_ours(init):
            self._check_positional(args)
            _check_keywords(type(self), init, kwargs)
        books = self._minidl
        books.is_new |= is_outermost
        init(self, *args, **kwargs)
        books.is_new &= not is_outermost
        # minidl's constructors keep each argument as an attribute. A user's may drop or transform it.
        if is_outermost and not is_ours(init):
            given = constructor_signature(type(self)).bind(*args, **kwargs)
            given.apply_defaults()
            books.arguments = {
                name: (value, _same(getattr(self, name, ...), value)) for name, value in given.arguments.items()
            }

    return wrapper


def _same(kept: Any, given: Any) -> bool:
    return kept is given or (isinstance(kept, float | int) and isinstance(given, float | int) and kept == given)
