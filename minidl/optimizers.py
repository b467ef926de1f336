"""Optimizers: a short update formula each, and the state that it needs. Formulas follow PyTorch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl.layers.base import Parameter, scales_of
from minidl.notices import warn
from minidl.packing import Memory, Pack
from minidl.schedules import Schedule
from minidl.settings import Configurable, real

Rate = float | Schedule
#: Every so many steps, state that has decayed to almost nothing is set to 0, before it gets slow (subnormal).
FLUSH_EVERY = 128


class Optimizer(Configurable):
    """Turns gradients into updates. A subclass sets `slots` and writes `update`.

    Args:
        lr: The learning rate: a number or a schedule. Assigning a new one starts it from its beginning.
        weight_decay: This multiple of the weights is added to their gradient.
        clip_norm: If the norm of all the gradients together is larger, they are scaled down to it.

    Attributes:
        slots: How many arrays of state `update` gets. Each has the weights' shape and starts at zero.
        steps: How many steps it has taken.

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

    def __init__(self, lr: Rate = 1e-3, *, weight_decay: float = 0.0, clip_norm: float | None = None) -> None:
        self.memory: dict[Parameter, Memory] = {}
        self.lr = lr
        self.weight_decay = real("weight_decay", weight_decay)
        self.clip_norm = None if clip_norm is None else real("clip_norm", clip_norm, positive=True)
        self.steps = 0
        self.steps_per_epoch: int | None = None
        self._packed: Any = None
        self.packs: list[Pack] = []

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
                parameter.grad[...] = 0

    def step_packed(self) -> None:
        """`step`, on the parameters that were last given to `pack`."""
        rate = self.rates(1)[0]
        self.apply([(pack.blocks, rate * pack.lr_scale, pack.memories[0].steps + 1) for pack in self.packs])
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
            for weights, grad, *state in blocks:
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
        #: The steps taken along the schedule.
        self.position: float = 0
        for memory in self.memory.values():
            memory.place = 0, None

    def rates(self, count: int) -> list[float]:
        """The learning rates of the next `count` steps."""
        if isinstance(self._lr, Schedule):
            return [self._lr(self.position + ahead, self.steps_per_epoch) for ahead in range(count)]
        return [self._lr] * count

    def position_for(self, parameters: Iterable[Parameter], steps_per_epoch: int | None) -> float:
        """How far along the schedule the training of these parameters is: at 0 if it has trained none of them."""
        known = [self.memory[parameter] for parameter in parameters if parameter in self.memory]
        latest = max(known, key=lambda memory: memory.steps, default=None)
        position, earlier = (latest.place or (self.position, self.steps_per_epoch)) if latest else (0, None)
        if isinstance(self._lr, Schedule) and self._lr.epochs and earlier and steps_per_epoch not in (None, earlier):
            return position * (steps_per_epoch or 1) / earlier  # it stays as many epochs along as it was
        return position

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
        if reason := self.why_spent(self.position, self.steps_per_epoch):
            warn(reason)

    def until_flush(self, count: int) -> int:
        """How many of the next `count` steps may be taken before `advance` is called."""
        return min(count, FLUSH_EVERY - self.steps % FLUSH_EVERY) if self.slots else count

    def advance(self, count: int) -> None:
        """Count steps that were just taken on the packed parameters."""
        self.steps += count
        self.position += count
        place = self.position, self.steps_per_epoch
        for pack in self.packs:
            for memory in pack.memories:
                memory.steps, memory.place = memory.steps + count, place
            if self.slots and self.steps % FLUSH_EVERY == 0:
                limits, state = np.finfo(pack.flat.dtype), pack.flat[2:]
                state *= np.abs(state) > limits.tiny / limits.eps

    def has_packed(self, scales: dict[Parameter, float]) -> bool:
        """Whether `packs` holds just these parameters, and is not stale."""
        return (scales, self.slots) == self._packed and all(pack.is_current() for pack in self.packs)

    def pack(self, scales: dict[Parameter, float]) -> None:
        """Make `packs` hold these parameters, whose updates are multiplied by these scales."""
        if self.has_packed(scales):
            return
        groups: dict[tuple[Any, ...], list[Parameter]] = {}
        for parameter, scale in scales.items():
            memory = self.memory.setdefault(parameter, Memory([]))
            spare = [np.zeros_like(parameter.grad) for _ in range(self.slots - len(memory.arrays))]
            memory.arrays = [*memory.arrays, *spare][: self.slots]
            groups.setdefault((scale, parameter.grad.dtype, memory.steps), []).append(parameter)
        self.packs = [Pack(group, [self.memory[p] for p in group], key[0]) for key, group in groups.items()]
        self._packed = dict(scales), self.slots

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None, "packs": []}  # copies of views would no longer be views


class SGD(Optimizer):
    r"""Gradient descent: $v \leftarrow \mu v + g$, then $w \leftarrow w - \text{lr} \cdot v$.

    With `nesterov`, the step is along $g + \mu v$ instead of $v$.

    Examples:
        >>> from minidl import SGD
        >>> SGD(0.1, momentum=0.9)
        SGD(lr=0.1, momentum=0.9)
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm)
        self.momentum, self.nesterov = real("momentum", momentum, below=1), bool(nesterov)
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0, such as momentum=0.9.")

    @property
    def slots(self) -> int:  # type: ignore[override]
        return 1 if self.momentum else 0

    # --8<-- [start:sgd]
    def update(self, weights: np.ndarray, grad: np.ndarray, state: Sequence[np.ndarray], lr: float, step: int) -> None:
        if self.momentum:
            (velocity,) = state
            velocity *= self.momentum
            velocity += grad
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        weights -= lr * grad

    # --8<-- [end:sgd]


class Adam(Optimizer):
    r"""$w \leftarrow w - \text{lr} \cdot \hat m / (\sqrt{\hat v} + \epsilon)$.

    $m$ and $v$ are running means of $g$ and $g^2$ that decay by `betas`, and the hats undo their start at
    zero: $\hat m = m / (1 - \beta_1^t)$ and $\hat v = v / (1 - \beta_2^t)$.

    Examples:
        >>> from minidl import Adam, CosineDecay
        >>> Adam(CosineDecay(0.01, epochs=5), clip_norm=1)
        Adam(lr=CosineDecay(lr=0.01, epochs=5), clip_norm=1.0)
    """

    slots = 2

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm)
        first, second = betas
        self.betas = real("betas", first, below=1), real("betas", second, below=1)
        self.eps = real("eps", eps, positive=True)

    def update(self, weights: np.ndarray, grad: np.ndarray, state: Sequence[np.ndarray], lr: float, step: int) -> None:
        (mean, square), (beta1, beta2) = state, self.betas
        mean *= beta1
        mean += (1 - beta1) * grad
        grad *= grad
        square *= beta2
        square += (1 - beta2) * grad
        # Both corrections are moved onto the two scalars, which saves two passes over the arrays.
        root = (1 - beta2**step) ** 0.5
        weights -= lr * root / (1 - beta1**step) * mean / (np.sqrt(square) + self.eps * root)


class AdamW(Adam):
    r"""`Adam` with the decay applied to the weights directly: $w \leftarrow (1 - \text{lr} \cdot \lambda) w$.

    $\lambda$ is `weight_decay`.

    Examples:
        >>> from minidl import AdamW
        >>> AdamW(1e-3).weight_decay
        0.01
    """

    def __init__(
        self,
        lr: Rate = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, betas=betas, eps=eps, weight_decay=weight_decay, clip_norm=clip_norm)

    def decay(self, weights: np.ndarray, grad: np.ndarray, lr: float) -> None:
        weights *= 1 - lr * self.weight_decay


class RMSprop(Optimizer):
    r"""$w \leftarrow w - \text{lr} \cdot g / (\sqrt v + \epsilon)$.

    $v$ is a running mean of the squared gradient: $v \leftarrow \alpha v + (1 - \alpha) g^2$.

    Examples:
        >>> from minidl import RMSprop
        >>> RMSprop(0.001, alpha=0.9)
        RMSprop(lr=0.001, alpha=0.9)
    """

    slots = 1

    def __init__(
        self,
        lr: Rate = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay=weight_decay, clip_norm=clip_norm)
        self.alpha, self.eps = real("alpha", alpha, below=1), real("eps", eps, positive=True)

    def update(self, weights: np.ndarray, grad: np.ndarray, state: Sequence[np.ndarray], lr: float, step: int) -> None:
        (square,) = state
        square *= self.alpha
        square += (1 - self.alpha) * grad * grad
        weights -= lr * grad / (np.sqrt(square) + self.eps)
