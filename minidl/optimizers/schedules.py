"""Learning-rate schedules. Each is a function of the step; the optimizer keeps the position."""

import math

from minidl.support import Configurable, real, whole


class Schedule(Configurable):
    """A learning rate that changes over a stated length, given in `epochs` or in `steps`.

    A subclass writes `rate`. `schedule(step)` is the rate for that step, counting from 0.

    Examples:
        >>> from minidl import Schedule
        >>> class Linear(Schedule):
        ...     def rate(self, step, length):
        ...         return self.lr * max(0, 1 - step / length)
        >>> Linear(1.0, steps=4)(1)
        0.75
    """

    def __init__(self, lr: float, *, epochs: int | None = None, steps: int | None = None) -> None:
        if (epochs is None) == (steps is None):
            raise ValueError(f"{type(self).__name__} needs its length: give epochs= or steps=, and not both.")
        self.lr = real("lr", lr, positive=True)
        self.epochs = None if epochs is None else whole("epochs", epochs)
        self.steps = None if steps is None else whole("steps", steps)

    def rate(self, step: float, length: int) -> float:
        """The rate at `step` of a schedule that is `length` steps long."""
        raise NotImplementedError(f"{type(self).__name__} needs a rate(self, step, length) method.")

    def length(self, steps_per_epoch: int | None = None) -> int:
        """The length in steps."""
        if self.epochs is None:
            return self.steps or 0
        if steps_per_epoch is None:
            raise ValueError(f"{self!r} counts epochs, which only fit knows. In your own loop, give it steps=.")
        return self.epochs * steps_per_epoch

    def is_spent(self, step: float, steps_per_epoch: int | None = None) -> bool:
        """Whether the schedule is over, and has left a rate of almost nothing for good."""
        length = self.length(steps_per_epoch)
        ahead = (step + length * part // 7 for part in range(8))  # one that cycles will rise again
        return step >= length and all(self.rate(each, length) < 5e-6 * self.lr for each in ahead)

    def __call__(self, step: float, steps_per_epoch: int | None = None) -> float:
        return float(self.rate(step, self.length(steps_per_epoch)))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2


class StepDecay(Schedule):
    r"""$\text{lr} \cdot \text{factor}^{\lfloor t / T \rfloor}$: the rate drops every `epochs` or `steps`.

    Examples:
        >>> from minidl import StepDecay
        >>> [StepDecay(1.0, factor=0.5, steps=2)(step) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, lr: float, *, factor: float = 0.1, epochs: int | None = None, steps: int | None = None) -> None:
        super().__init__(lr, epochs=epochs, steps=steps)
        self.factor = real("factor", factor, positive=True, below=1)

    def rate(self, step: float, length: int) -> float:
        return self.lr * self.factor ** (step // length)


class CosineDecay(Schedule):
    r"""$\text{lr} \cdot (1 + \cos(\pi t / T)) / 2$: half a cosine down to 0, where it stays.

    Examples:
        >>> from minidl import CosineDecay
        >>> [CosineDecay(1.0, steps=2)(step) for step in range(4)]
        [1.0, 0.5, 0.0, 0.0]
    """

    def rate(self, step: float, length: int) -> float:
        return _cosine(self.lr, 0, step / length)


class OneCycle(Schedule):
    """A cosine from `peak / 25` up to `peak` over the first `warmup` share, then one down to `peak / 250000`.

    Examples:
        >>> from minidl import OneCycle
        >>> [round(OneCycle(1.0, steps=10)(step), 2) for step in (0, 2, 9)]
        [0.04, 1.0, 0.0]
    """

    def __init__(
        self, peak: float, *, warmup: float = 0.3, epochs: int | None = None, steps: int | None = None
    ) -> None:
        super().__init__(real("peak", peak, positive=True), epochs=epochs, steps=steps)
        self.warmup = real("warmup", warmup, below=1)

    @property
    def peak(self) -> float:
        return self.lr

    @peak.setter
    def peak(self, peak: float) -> None:
        self.lr = peak

    def rate(self, step: float, length: int) -> float:
        top = max(self.warmup * length - 1, 0)
        if step < top:
            return _cosine(self.peak / 25, self.peak, step / top)
        return _cosine(self.peak, self.peak / 250_000, (step - top) / max(length - 1 - top, 1e-9))
