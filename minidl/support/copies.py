"""Deep copies in which some objects are swapped, or shared."""

import copy
from typing import Any


def substituted[T](original: T, replacements: dict[Any, Any]) -> T:
    """A deep copy in which certain objects, wherever they appear, are swapped for others."""
    return copy.deepcopy(original, {id(old): new for old, new in replacements.items()})
