"""How a primitive finds its other forms: those of stand-ins for arrays, and the compiled one."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np

_PLAIN = np.ndarray.__array_function__


class Primitive:
    """A function that, like NumPy's own, is first offered to the `__array_function__` of each stand-in that it meets.

    If they all return `NotImplemented`, its NumPy form runs on them.
    """

    __name__: str
    #: Called as `on_arrays(x, numpy_form, *others)` when there is no stand-in.
    on_arrays: ClassVar[Callable[..., Any]] = lambda x, numpy_form, *others: numpy_form(x, *others)

    #: The derivatives, which a box of `autodiff` follows.
    rules: tuple[Any, ...] = ()
    #: Takes the arguments when there is no stand-in, and refuses them or returns them as arrays.
    check: Callable[..., tuple[Any, ...]] | None = None

    def __init__(self, numpy_form: Callable[..., Any]) -> None:
        self.numpy_form = numpy_form
        functools.update_wrapper(self, numpy_form)

    def __call__(self, *args: Any) -> Any:
        stand_ins = [each for each in args if getattr(type(each), "__array_function__", _PLAIN) is not _PLAIN]
        if not stand_ins:
            args = self.check(*args) if self.check else args
            return Primitive.on_arrays(args[0], self.numpy_form, *args[1:])
        one_of_each = {type(each): each for each in stand_ins}
        for each in one_of_each.values():
            result = each.__array_function__(self, tuple(one_of_each), args, {})
            if result is not NotImplemented:
                return result
        return self.numpy_form(*args)


def primitive[Function: Callable[..., Any]](numpy_form: Function) -> Function:
    """Mark a function that may have other forms of the same name."""
    return cast(Function, Primitive(numpy_form))


def derivatives[Function](*rules: Any) -> Callable[[Function], Function]:
    """Give a primitive a `rule(g, y, *inputs)` for each of its first inputs, or None for one that has no gradient.

    If it has several results, each input has a tuple of those. Rules are written with primitives, so that they nest.
    """
    return functools.partial(_with, "rules", rules)


def checking[Function](check: Callable[..., tuple[Any, ...]]) -> Callable[[Function], Function]:
    """Give a primitive that users call a `check`."""
    return functools.partial(_with, "check", check)


def _with(name: str, value: Any, function: Any) -> Any:
    setattr(function, name, value)
    return function


def run_primitives_with(on_arrays: Callable[..., Any]) -> None:
    """From now on, a primitive that meets only plain arrays calls `on_arrays(x, numpy_form, *others)`."""
    Primitive.on_arrays = on_arrays
