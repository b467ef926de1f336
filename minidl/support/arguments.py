"""Checks on the arguments of constructors and methods."""

import math
import numbers
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Pair = tuple[int, int]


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


def pair(name: str, value: Any, least: int = 1) -> Pair:
    """A (height, width) pair from one whole number or two."""
    both = value if isinstance(value, tuple | list) and len(value) == 2 else (value, value)
    return whole(name, both[0], least), whole(name, both[1], least)


def flag(name: str, value: Any) -> bool:
    """`value` as a bool, provided that it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, but it is {value!r}.")
    return bool(value)


def instance(name: str, value: Any, kind: type) -> Any:
    """`value`, provided that it is a `kind`. The usual slip is the class without its brackets."""
    if isinstance(value, type) and issubclass(value, kind):
        raise ValueError(f"{name} is the class {value.__name__}, not an instance: write {value.__name__}().")
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a minidl.{kind.__name__}, but it is {value!r}.")
    return value
