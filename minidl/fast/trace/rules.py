"""What runs in place of each function that meets a symbol."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.composites import COMPOSITES
from minidl.fast.trace import contractions, functions, indexing, primitives, reductions, ufuncs
from minidl.ops.forms import Primitive

RULES: dict[Any, Callable[..., Any]] = {
    **COMPOSITES,
    **functions.RULES,
    **indexing.RULES,
    **reductions.RULES,
    np.einsum: contractions.einsum,
    np.ufunc: ufuncs.apply,
    Primitive: primitives.record,
}
