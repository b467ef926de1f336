"""Containers that give their input to several branches, and join what comes out."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minidl.layers.base import Layer
from minidl.layers.containers import Container, Path, as_path, backward_along, forward_along, unsaturate_last
from minidl.layers.context import Context
from minidl.support import Shape, real, trees

Branch = Layer | Iterable[Layer]


def _as_branch(branch: Branch) -> Path:
    return as_path(branch if isinstance(branch, Iterable) else [branch], "Parallel")


class Parallel(Container):
    """Gives the input to each branch, and joins their outputs.

    With [`Select`][minidl.Select] at the start of each branch, a model has several inputs, and with branches that
    are not joined, several outputs. A layer that stands in two branches shares its weights between them.
    `parallel[key]` is a branch's layers.

    Args:
        branches: Each is a layer, a list of layers, or `[]` for the input itself. A dict of them gives a dict.
        merge: `"concat"` joins along the last axis. `"add"` and `"multiply"` take outputs of one shape.
            None gives a tuple.
        lr_scale: Multiplies the updates of every layer inside. 0 freezes them.

    Examples:
        >>> from minidl import GRU, Parallel, Sequential
        >>> both_ways = Parallel([GRU(8), GRU(8, reverse=True)])
        >>> Sequential([both_ways], input_shape=(20, 3)).output_shape((20, 3))
        (16,)
    """

    def __init__(
        self, branches: Iterable[Branch] | Mapping[str, Branch], *, merge: str | None = "concat", lr_scale: float = 1.0
    ) -> None:
        self.branches: Any = ()
        if isinstance(branches, Mapping) and all(isinstance(key, str) for key in branches):
            if merge not in (None, "concat"):
                raise ValueError(f'A dict of branches gives a dict. For merge="{merge}", give them as a list.')
            self.branches, merge = {key: _as_branch(branch) for key, branch in branches.items()}, None
        elif isinstance(branches, Iterable) and not isinstance(branches, Layer | Mapping):
            self.branches = tuple(map(_as_branch, branches))
        if not self.branches:
            raise ValueError(
                f"Give the branches as a list, such as Parallel([Dense(4), []]), or a dict by name, not {branches!r}."
            )
        if merge not in ("concat", "add", "multiply", None):
            raise ValueError(f'merge must be "concat", "add", "multiply" or None, but it is {merge!r}.')
        self.merge, self.lr_scale = merge, real("lr_scale", lr_scale)

    def paths(self) -> Iterable[Path]:
        return self.branches.values() if type(self.branches) is dict else self.branches

    def __getitem__(self, key: Any) -> Any:
        return self.branches[key]

    def together(self, members: list[Any]) -> Any:
        """Something for each branch, as a tuple or a dict."""
        return dict(zip(self.branches, members, strict=True)) if type(self.branches) is dict else tuple(members)

    def forward(self, x: Any, ctx: Context) -> Any:
        outputs, masks = [], []
        for position, layers in enumerate(self.paths()):
            child = ctx.child(position, self)
            child.real_steps = ctx.real_steps
            outputs.append(forward_along(layers, x, child))
            masks.append(child.real_steps)
        if self.merge is None:
            for output, mask in zip(outputs, masks, strict=True):
                ctx.note_real_steps(trees.first(output), mask)
            ctx.real_steps = masks[0]
            return self.together(outputs)
        masks = [mask for mask in masks if mask is not None]
        ctx.real_steps = functools.reduce(np.minimum, masks) if masks else None  # real if it is in every branch
        if self.merge == "concat":
            ctx.ends = [0, *itertools.accumulate(y.shape[-1] for y in outputs)]
            return np.concatenate(outputs, axis=-1)
        ctx.factors = outputs if self.merge == "multiply" else []
        return functools.reduce(operator.add if self.merge == "add" else operator.mul, outputs)

    def backward(self, grad: Any, ctx: Context) -> Any:
        grads = []
        for position, layers in enumerate(self.paths()):
            if self.merge is None:
                share = grad[[*self.branches][position] if type(grad) is dict else position]
            elif self.merge == "concat":
                share = grad[..., ctx.ends[position] : ctx.ends[position + 1]]
            else:  # a sum passes the gradient on as it is, and a product times the other factors
                share = functools.reduce(operator.mul, ctx.factors[:position] + ctx.factors[position + 1 :], grad)
            child = ctx.child(position, self)
            child.needs_input_grad = ctx.needs_input_grad
            grads.append(backward_along(layers, share, child))
        return trees.mapped(lambda first, *others: sum(others, first), *grads) if ctx.needs_input_grad else grad

    def _unsaturate(self, ctx: Context) -> None:
        for position, layers in enumerate(self.paths() if self.merge is None else ()):
            unsaturate_last(layers, ctx.child(position, self))

    def joined_shape(self, shapes: list[Shape]) -> Shape:
        if self.merge is None:
            return self.together(shapes)
        if any(map(trees.is_tree, shapes)):
            raise ValueError(f"Parallel joins one array from each branch, but they give {shapes}. Add a Select(key).")
        if self.merge != "concat":
            if len(set(shapes)) > 1:
                raise ValueError(
                    f'merge="{self.merge}" takes branches whose outputs have one shape, but they have {shapes}. '
                    'End them with equally many units or filters, or use merge="concat".'
                )
            return shapes[0]
        if not all(shapes) or len({shape[:-1] for shape in shapes}) > 1:
            raise ValueError(
                f"Parallel joins along the last axis, so its branches' outputs must have one and agree in all others, "
                f'but they have shapes {shapes}. Convolve with padding="same", check that pooling divides the size '
                "evenly, or end each branch with Flatten() or a global pool."
            )
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))


class Residual(Parallel):
    """A skip connection: $y = f(x) + x$, where $f$ is `layers` in turn.

    Args:
        layers: The layers of $f$.
        shortcut: A layer or a list of them for $x$ to go through, where $f$ changes the shape. Its weights
            come after those of `layers`.
        lr_scale: Multiplies the updates of every layer inside. 0 freezes them.

    Examples:
        >>> from minidl import Dense, ReLU, Residual, Sequential
        >>> Sequential([Residual([Dense(16), ReLU(), Dense(4)])], input_shape=(4,)).output_shape((4,))
        (4,)
        >>> Sequential([Residual([Dense(8), ReLU()], shortcut=Dense(8))], input_shape=(4,)).output_shape((4,))
        (8,)
    """

    merge = "add"

    def __init__(self, layers: Iterable[Layer], *, shortcut: Branch | None = None, lr_scale: float = 1.0) -> None:
        self.layers = as_path(layers, type(self).__name__)
        self.shortcut = None if shortcut is None else _as_branch(shortcut)
        self.lr_scale = real("lr_scale", lr_scale)

    def paths(self) -> Iterable[Path]:
        return self.layers, self.shortcut or ()

    def __getitem__(self, index: Any) -> Any:
        return self.layers[index]

    def joined_shape(self, shapes: list[Shape]) -> Shape:
        if shapes[0] != shapes[1] or trees.is_tree(shapes[0]):
            raise ValueError(
                f"The layers in a Residual must keep the shape, but they give {shapes[0]} and the skip connection "
                f'{shapes[1]}. End them with as many units or filters as come in and convolve with padding="same", '
                "or pass a shortcut= that changes the shape alike, such as Select(0) for a tuple."
            )
        return shapes[0]
