"""The optimizers: one update formula each, as in PyTorch."""

from collections.abc import Sequence

import numpy as np

from minidl.optimizers.base import Optimizer, Rate
from minidl.support import real


class SGD(Optimizer):
    r"""Gradient descent: $v \leftarrow \mu v + g$, then $w \leftarrow w - \text{lr} \cdot v$.

    With `nesterov`, the step is along $g + \mu v$ instead of $v$.

    Examples:
        >>> from minidl import SGD
        >>> SGD(0.1, momentum=0.9)
        SGD(lr=0.1, momentum=0.9)
    """

    traceable = True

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

    slots, traceable = 2, True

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

    slots, traceable = 1, True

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
