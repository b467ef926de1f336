"""`Optimizer`: all that an update needs but its formula."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.layers.base import scales_of
from minidl.layers.parameter import Parameter
from minidl.layers.scopes import current
from minidl.optimizers.packing import Ledger
from minidl.optimizers.schedules import Schedule
from minidl.optimizers.trial import check_updates_in_place
from minidl.support import Configurable, overrides, real, warn
from minidl.support.threads import for_each, has_idle_threads

Rate = float | Schedule
FLUSH_EVERY = 128  # steps
#: From this many blocks on, threads share an update that is `traceable`, and so has no side effects.
MANY_BLOCKS = 4


class Optimizer(Configurable):
    """Turns gradients into updates. A subclass sets `slots` and writes `update`.

    Args:
        lr: The learning rate: a number or a schedule. Assigning a new one starts it from its beginning.
        weight_decay: This multiple of the weights is added to their gradient.
        clip_norm: If the norm of all the gradients together is larger, they are scaled down to it.

    Attributes:
        slots: How many arrays of state `update` gets. Each has the weights' shape and starts at zero.
        steps: How many steps it has taken.
        traceable: Set it to True if `update` has no side effects, so that it may be compiled.

    Examples:
        >>> import numpy as np
        >>> from minidl import Optimizer, Parameter
        >>> class SignDescent(Optimizer):
        ...     def update(self, weights, grad, state, lr, step):
        ...         weights -= lr * np.sign(grad)
        >>> parameter = Parameter([1.0])
        >>> parameter.grad += 7
        >>> SignDescent(0.25).step([parameter])
        >>> parameter.value, parameter.grad
        (array([0.75]), array([0.]))
    """

    slots: int = 0
    traceable: bool = False
    _kind_of_books = Ledger

    def __init__(self, lr: Rate = 1e-3, *, weight_decay: float = 0.0, clip_norm: float | None = None) -> None:
        self.lr = lr
        self.weight_decay = real("weight_decay", weight_decay)
        self.clip_norm = None if clip_norm is None else real("clip_norm", clip_norm, positive=True)
        self.steps_per_epoch: int | None = None

    @property
    def steps(self) -> int:
        current.get().note_step_read()
        return self._minidl.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._minidl.steps = steps

    def update(self, weights: np.ndarray, grad: np.ndarray, state: Sequence[np.ndarray], lr: float, step: int) -> None:
        """Change `weights` and `state` in place, element by element. `grad` may be overwritten.

        The arrays are flat, and may hold several parameters or part of one. `step` counts from 1.
        """
        raise NotImplementedError(f"{type(self).__name__} needs an update(weights, grad, state, lr, step) method.")

    def decay(self, weights: np.ndarray, grad: np.ndarray, lr: float) -> None:
        """Apply `weight_decay`, just before `update`."""
        grad += self.weight_decay * weights

    def step(self, parameters: Iterable[Parameter]) -> None:
        """Update the parameters from their gradients, then clear the gradients."""
        scales = scales_of(parameters)
        self.warn_if_spent()
        self.pack({parameter: scale for parameter, scale in scales.items() if scale})
        self.step_packed()
        for parameter, scale in scales.items():
            if not scale:
                parameter.stored_grad[...] = 0

    def step_packed(self, keeps_gradients: bool = False) -> None:
        """`step`, on the parameters that were last given to `pack`."""
        for pack in self._minidl.packs if keeps_gradients else ():
            pack.kept_gradients[...] = pack.flat[1]
        rate = self.rates(1)[0]
        self.apply([(pack.blocks, rate * pack.lr_scale, pack.memories[0].steps + 1) for pack in self._minidl.packs])
        self.advance(1)

    def apply(self, groups: list[tuple[list[list[np.ndarray]], Any, Any]]) -> None:
        """One step's arithmetic, on groups of (blocks of weights, gradients and state; rate; step)."""
        if self.clip_norm is not None and groups:
            grads = [grad for blocks, _, _ in groups for _, grad, *_ in blocks]
            norm = np.sqrt(sum((grad * grad).sum() for grad in grads))
            # An overflowing norm makes this NaN, which stops training, rather than 0, which would stall it.
            factor = np.minimum(self.clip_norm / (norm + 1e-6), 1) + 0 * norm
            for grad in grads:
                grad *= factor
        for blocks, lr, step in groups:
            is_shared = len(blocks) >= MANY_BLOCKS and self.traceable and has_idle_threads()
            for_each(functools.partial(self._update_block, lr, step), blocks, is_shared)

    def _update_block(self, lr: float, step: int, block: list[np.ndarray]) -> None:
        weights, grad, *state = block
        if self.weight_decay:
            self.decay(weights, grad, lr)
        self.update(weights, grad, state, lr, step)
        grad[...] = 0

    @property
    def lr(self) -> Rate:
        return self._lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._lr = lr if isinstance(lr, Schedule) else real("lr", lr)
        self._minidl.position = 0
        for memory in self._minidl.memory.values():
            memory.place = 0, None

    def rates(self, count: int) -> list[float]:
        """The learning rates of the next `count` steps."""
        current.get().note_step_read()
        if isinstance(self._lr, Schedule):
            return [self._lr(self._minidl.position + ahead, self.steps_per_epoch) for ahead in range(count)]
        return [self._lr] * count

    def position_for(self, parameters: Iterable[Parameter], steps_per_epoch: int | None) -> float:
        """How far along the schedule the training of these parameters is: at 0 if it has trained none of them."""
        known = (self._minidl.memory[parameter] for parameter in parameters if parameter in self._minidl.memory)
        places = {memory.place or (self._minidl.position, self.steps_per_epoch) for memory in known if memory.steps}
        now = steps_per_epoch if isinstance(self._lr, Schedule) and self._lr.epochs else None
        # A schedule in epochs stays as many epochs along as it was.
        return max((at * now / then if now and then and now != then else at for at, then in places), default=0)

    def why_spent(self, position: float, steps_per_epoch: int | None) -> str | None:
        """What to tell the user if the schedule has run down to nothing by this position."""
        if not isinstance(self._lr, Schedule) or not self._lr.is_spent(position, steps_per_epoch):
            return None
        return (
            f"{self._lr!r} has run its course and left a rate of {self._lr(position, steps_per_epoch):.2g}, so nothing "
            "more would be learned. Pass a new optimizer, or assign a new rate or schedule to model.optimizer.lr."
        )

    def warn_if_spent(self) -> None:
        """For users' own loops, which minidl cannot end."""
        if reason := self.why_spent(self._minidl.position, self.steps_per_epoch):
            warn(reason)

    def until_flush(self, count: int) -> int:
        """How many of the next `count` steps may be taken before `advance` is called."""
        return min(count, FLUSH_EVERY - self.steps % FLUSH_EVERY) if self.slots else count

    def advance(self, count: int) -> None:
        """Count steps that were just taken on the packed parameters."""
        ledger = self._minidl
        ledger.steps += count
        ledger.position += count
        place = ledger.position, self.steps_per_epoch
        for pack in ledger.packs:
            for memory in pack.memories:
                memory.steps, memory.place = memory.steps + count, place
            if self.slots and ledger.steps % FLUSH_EVERY == 0:
                pack.flush()

    def pack(self, scales: dict[Parameter, float]) -> bool:
        """Pack these parameters, whose updates are multiplied by these scales. False if they were already."""
        if self._minidl.has_packed(scales, self.slots):
            return False
        if not self.steps and overrides(self, "update"):
            check_updates_in_place(self)
        self._minidl.pack(scales, self.slots)
        return True

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            fix = " Its __init__ must first call super().__init__(lr)." * ("clip_norm" not in vars(self))
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.{fix}")
