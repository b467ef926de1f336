"""Layers, a loss and objectives as a user of minidl writes them: in NumPy, with no derivative."""

import numpy as np
from workloads import QUANTILE

from minidl import BinaryCrossEntropy, Context, Layer, Loss, Objective, Sequential


class Traceable(Layer):
    rowwise = traceable = True


class SiLU(Traceable):
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return x / (1 + np.exp(-x))


class Mish(Traceable):
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return x * np.tanh(np.log1p(np.exp(x)))


class Softsign(Traceable):
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return x / (1 + np.abs(x))


class GLU(Traceable):
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        value, gate = np.split(x, 2, axis=1)
        return value / (1 + np.exp(-gate))


class Sample(Traceable):
    """The middle of a variational autoencoder."""

    def __init__(self, weight: float) -> None:
        self.weight = weight

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        mean, log_var = np.split(x, 2, axis=1)
        ctx.add_loss((mean**2 + np.exp(log_var) - 1 - log_var).sum(axis=1) * (self.weight / 2))
        return mean + np.exp(log_var / 2) * ctx.normal(mean.shape)


class Quantile(Loss):
    rowwise = traceable = True

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        error = targets - outputs
        return np.maximum(QUANTILE * error, (QUANTILE - 1) * error).mean(axis=1)


def surprise(scores: np.ndarray, how_real: float) -> np.ndarray:
    return BinaryCrossEntropy(from_logits=True).per_row(scores, np.full(scores.shape, how_real))


class Fooling(Objective):
    rowwise = traceable = True

    def __init__(self, judge: Sequential) -> None:
        self.judge = judge

    def rows(self, model: Sequential, x: np.ndarray, y: None, ctx: Context) -> np.ndarray:
        return surprise(self.judge(model(x, ctx), ctx), 1)


class Judging(Objective):
    """`x` is real points, and `y` the generator's codes."""

    rowwise = traceable = True

    def __init__(self, generator: Sequential) -> None:
        self.generator = generator

    def rows(self, model: Sequential, x: np.ndarray, y: np.ndarray, ctx: Context) -> np.ndarray:
        return surprise(model(x, ctx), 1) + surprise(model(self.generator(y, ctx), ctx), 0)
