"""Following the rule that a stand-in for arrays has for a function of NumPy, which may take fewer arguments."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

type Array = Any  # an ndarray, or anything that NumPy's functions treat as one


class Unsupported(Exception):
    """A rule cannot serve an argument. The message names it, as in "mode='mean'"."""


def follow(
    rule: Callable[..., Any], function: Any, args: Any, options: dict[str, Any], refuse: Callable[[str], NoReturn]
) -> Any:
    """Apply the rule of `function`, or else call `refuse` with words such as "np.sum with where="."""
    try:
        return rule(*args, **options)
    except Unsupported as error:
        lacking = str(error)
    except TypeError:
        if not (lacking := _not_taken(rule, function, args, options)):
            raise
    refuse(f"{name_of(function)} with {lacking}")


def method_in(rules: dict[Any, Any], name: str) -> Any:
    """The function whose rule serves an array's method: the method itself, NumPy's function of its name, or None."""
    if name.startswith("_") or not hasattr(np.ndarray, name):
        raise AttributeError(f"An array has no attribute {name!r}.")
    if (method := getattr(np.ndarray, name)) in rules:
        return method
    function = getattr(np, name, None)
    return function if function in rules and name != "sort" else None  # the method sorts in place


def name_of(function: Any) -> str:
    """A function of NumPy, a method of its arrays or one of a ufunc, as it is written."""
    if getattr(function, "__objclass__", None) is np.ndarray:
        return f"an array's .{function.__name__}"
    if owner := getattr(getattr(function, "__self__", None), "__name__", None):
        return f"np.{owner}.{function.__name__}"
    return f"{function.__module__}.{function.__name__}".replace("numpy.", "np.", 1)


def _not_taken(rule: Callable[..., Any], function: Any, args: Any, options: dict[str, Any]) -> str:
    """The arguments that the rule has no place for, by NumPy's names. It is empty if they all fit."""
    signature = inspect.signature(rule)
    try:
        signature.bind(*args, **options)
    except TypeError:
        in_order = sum(each.kind is not each.KEYWORD_ONLY for each in signature.parameters.values())
        names = [name for name in options if name not in signature.parameters]
        names = names or list(inspect.signature(function).parameters)[in_order : len(args)]
        return ", ".join(f"{name}=" for name in names) or "these arguments"
    return ""
