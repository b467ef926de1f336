"""`Context`: what belongs to one call of a layer."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from minidl.support.arguments import Shape


class Freezable(Protocol):
    """All that a context needs to know of a layer."""

    lr_scale: float


class Context:
    """What belongs to one call of a layer. `forward` may store anything on it for `backward` to read.

    Args:
        training: Whether to run as in training.
        rng: A generator, or a seed for one.
        uniform: Takes the place of `uniform`'s own draws. Models pass it when they split a batch.

    Attributes:
        training: Whether this is a training step, in which dropout drops and statistics are updated.
        rng: The random generator.
        frozen: Whether the layer, or a container around it, has `lr_scale=0`.
        needs_input_grad: If False, nothing reads what `backward` returns, so it may skip that work.

    Examples:
        >>> import numpy as np
        >>> from minidl import Context, ReLU
        >>> layer, ctx = ReLU(), Context()
        >>> layer.forward(np.array([[-1.0, 2.0]]), ctx)
        array([[0., 2.]])
        >>> layer.backward(np.array([[5.0, 5.0]]), ctx)
        array([[0., 5.]])
    """

    frozen = False
    needs_input_grad = True
    #: False if no backward pass will follow, so that nothing need be kept for one.
    needs_backward = True
    #: In a batch of padded sequences, 1 at each real step and 0 at the padding.
    real_steps: Any = None
    #: False for the context that a user made, whose input has not been checked or converted yet.
    is_nested = False
    #: How many times a model has run forward on this context since its last backward pass.
    forward_passes = 0

    def __init__(
        self,
        training: bool = False,
        rng: np.random.Generator | int | None = None,
        uniform: Callable[[Shape], np.ndarray] | None = None,
    ) -> None:
        self.training = training
        self._rng, self._uniform = ([rng], uniform)  # a list, so that children share the generator once it is made
        self._children: dict[Hashable, Context] = {}

    @property
    def rng(self) -> np.random.Generator:
        self._rng[0] = generator = np.random.default_rng(self._rng[0])
        return generator

    def uniform(self, shape: Shape) -> np.ndarray:
        """Draws of float32 from [0, 1), with the rows first.

        A `rowwise` layer uses this rather than `rng`, so that a row gets the same numbers however the batch
        is split.
        """
        return self._uniform(shape) if self._uniform else self.rng.random(shape, np.float32)

    def child(self, position: Hashable, layer: Freezable) -> Context:
        """The context for the `layer` at one position in a container, the same in both passes."""
        child = self._children.get(position)
        if child is None:
            child = self._children[position] = Context(self.training, None, self._uniform)
            child._rng, child.is_nested, child.frozen = self._rng, True, self.frozen or layer.lr_scale == 0
            child.needs_backward, child.real_steps = self.needs_backward, self.real_steps
        return child

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
