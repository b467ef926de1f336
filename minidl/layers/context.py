"""`Context`: what belongs to one call of a layer."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.layers.calls import Call, OnBoxes
from minidl.layers.scopes import current
from minidl.support.arguments import Shape


def is_frozen(layer: Any, container_is_frozen: bool = False) -> bool:
    """Whether the layer is frozen: by itself, or by a container unless it has been thawed since."""
    is_thawed = layer._minidl.is_thawed
    return layer.lr_scale == 0 or (container_is_frozen if is_thawed is None else not is_thawed)


@dataclass
class Carried:
    """What `advance` hands from one piece of a sequence to the next: a dict for each layer that asks, in that order."""

    #: At least as many steps as there have been, this piece's included. It changes seldom, so shapes may follow it.
    room: int
    before: list[dict[str, Any]]
    after: list[dict[str, Any]] = field(default_factory=list)


@dataclass(slots=True)
class _Shared:
    """What all the contexts of one pass through a model have in common."""

    rng: Any
    uniform: Callable[[Shape], np.ndarray] | None
    losses: list[np.ndarray]
    shares: Any = None
    #: In a recording, counts of the values that layers would have refused, had they been able to look.
    refused: list[Any] = field(default_factory=list)
    #: The first layer and its input, which the model has checked for it.
    checked: tuple[Any, Any] = (None, None)
    carried: Carried | None = None
    #: The real steps of arrays that travel in a tuple or a dict, under each array's id and with the array.
    real_steps: dict[int, tuple[Any, Any]] = field(default_factory=dict)


class Context:
    """What belongs to one call of a layer. `forward` may store anything on it for `backward` to read.

    Args:
        training: Whether to run as in training.
        rng: A generator, or a seed for one.
        uniform: Takes the place of `uniform`'s own draws. Models pass it when they split a batch.

    Attributes:
        training: Whether this is a training step, in which dropout drops and statistics are updated.
        rng: The random generator.
        frozen: Whether the layer, or a container around it, is frozen.
        needs_input_grad: If False, nothing reads what `backward` returns, so it may skip that work.
        losses: All that any layer of this pass gave to `add_loss`.
        shares: Each row's share of the batch's loss, by which those are weighted. None is `1 / n` each.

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
    #: False if nothing that learns had been read when this layer's turn came, so that `backward` may end with it.
    follows_learning = True
    #: The call of a derived `backward`, and the id of the layer.
    _call: Any = None
    _made_for: int | None = None
    #: In an objective, what runs it. A layer with other weights than its model's is foreign, and runs as in `predict`.
    _pursuit: Any = None
    is_foreign = False

    def __init__(
        self,
        training: bool = False,
        rng: np.random.Generator | int | None = None,
        uniform: Callable[[Shape], np.ndarray] | None = None,
    ) -> None:
        self.training = training
        self.losses: list[np.ndarray] = []
        self._shared = _Shared(rng, uniform, self.losses)
        self._children: dict[Hashable, Context] = {}

    @property
    def rng(self) -> np.random.Generator:
        self._shared.rng = generator = np.random.default_rng(self._shared.rng)
        return generator

    @property
    def shares(self) -> Any:
        return vars(self).get("shares", self._shared.shares)

    @shares.setter
    def shares(self, shares: Any) -> None:
        vars(self)["shares"] = shares
        if self._made_for is None:  # a layer may use the name for something of its own
            self._shared.shares = shares

    @functools.cached_property
    def room(self) -> int | None:
        """In `advance`, a bound on the steps so far. In any other call, None."""
        return None if self._shared.carried is None else self._shared.carried.room

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The arrays, rows first, that this layer left here for the last piece of the sequence. It starts empty.

        Put new arrays in it, and change none in place.
        """
        if (carried := self._shared.carried) is None:
            return {}
        place = len(carried.after)
        carried.after.append(dict(carried.before[place]) if place < len(carried.before) else {})
        return carried.after[place]

    def uniform(self, shape: Shape) -> np.ndarray:
        """Draws of float32 from [0, 1), with the rows first.

        A `rowwise` layer uses this rather than `rng`, so that a row gets the same numbers however the batch
        is split.
        """
        return self._shared.uniform(shape) if self._shared.uniform else self.rng.random(shape, np.float32)

    def normal(self, shape: Shape) -> np.ndarray:
        """As `uniform`, from N(0, 1)."""
        radius = np.sqrt(-2 * np.log(1 - self.uniform(shape)))  # the Box-Muller transform
        return radius * np.cos(2 * math.pi * self.uniform(shape))

    def add_loss(self, rows: np.ndarray) -> None:
        """Add one value for each row, `(n,)`, to the loss of `fit`, `evaluate` and `gradients`."""
        if self.is_foreign or type(current.get()) is OnBoxes:
            return
        if type(call := current.get()) is not Call:
            raise TypeError(
                "ctx.add_loss is for the forward of a layer with no backward, since yours would not know of that loss. "
                "Leave backward out, or add the loss in a small layer of its own."
            )
        self._shared.losses.append(call.add_loss(rows))

    def note_real_steps(self, array: Any, real_steps: Any) -> None:
        """Remember those of an array that goes into a tuple or a dict."""
        self._shared.real_steps[id(array)] = array, real_steps

    def real_steps_of(self, array: Any) -> Any:
        """Which steps are real in one member of a tuple or a dict, or None if all are."""
        return self._shared.real_steps.get(id(array), (None, None))[1]

    def was_checked(self, layer: Any, x: Any) -> bool:
        """Whether `x` is the model's own input, which has been through this layer's `check_input`."""
        return self._shared.checked[0] is layer and self._shared.checked[1] is x

    def refuse_later(self, is_wrong: Any) -> None:
        """In a recording: if any of these turns out True, the pass is run again on NumPy, which can say why."""
        self._shared.refused.append(is_wrong.sum())

    def child(self, position: Hashable, layer: Any) -> Context:
        """The context for the `layer` at one position in a container, the same in both passes."""
        child = self._children.get(position)
        if child is None:
            child = self._children[position] = self.fresh(layer)
        return child

    def fresh(self, layer: Any) -> Context:
        """A new context for one call of a layer inside this one."""
        child = object.__new__(Context)
        child.training, child.frozen = self.training, is_frozen(layer, self.frozen)
        child.needs_backward, child.real_steps, child.is_nested = self.needs_backward, self.real_steps, True
        child.losses, child._shared, child._children = self._shared.losses, self._shared, {}
        child._made_for, child.follows_learning = id(layer), current.get().has_begun
        if self.is_foreign or (self._pursuit is not None and self._pursuit.is_foreign(layer)):
            child.training, child.is_foreign = False, True
        return child

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
