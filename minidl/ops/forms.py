"""How a primitive finds its other forms: by the type of its first argument."""

import functools
from collections.abc import Callable
from typing import Any, cast


@functools.singledispatch
def dispatch(x: Any, numpy_form: Callable[..., Any], *args: Any) -> Any:
    """Run a primitive on `x`. Whoever has another form for some kind of array registers that kind."""
    return numpy_form(x, *args)


def primitive[Function: Callable[..., Any]](numpy_form: Function) -> Function:
    """Mark a function that may have other forms of the same name."""
    return cast(Function, functools.wraps(numpy_form)(lambda x, *args: dispatch(x, numpy_form, *args)))
