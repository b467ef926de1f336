"""A generative adversarial network on MNIST, which ends by drawing new digits.

Two models train against each other, each with an objective that calls the other. The judge learns to tell real
digits from the generator's. The generator learns, through the judge, to draw what it will take for real.

It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

from minidl import Adam, BinaryCrossEntropy, Context, CosineDecay, Objective, Sequential
from minidl.layers import BatchNorm, Conv2D, ConvTranspose2D, Dense, Flatten, LeakyReLU, ReLU, Reshape, Sigmoid

CODE, BATCH = 32, 64


def build_generator(seed: int) -> Sequential:
    """From a code to 7 by 7, 14 by 14 and 28 by 28 pixels."""
    layers = [Dense(7 * 7 * 32), Reshape((7, 7, 32)), BatchNorm(), ReLU()]
    layers += [ConvTranspose2D(16, 4, stride=2, padding="same"), BatchNorm(), ReLU()]
    layers += [ConvTranspose2D(1, 4, stride=2, padding="same"), Sigmoid()]
    return Sequential(layers, input_shape=(CODE,), seed=seed)


def build_judge(seed: int) -> Sequential:
    """The same way back, to one score: how real the image looks."""
    layers = [Conv2D(16, 4, stride=2, padding="same"), LeakyReLU(0.2)]
    layers += [Conv2D(32, 4, stride=2, padding="same"), LeakyReLU(0.2)]
    return Sequential([*layers, Flatten(), Dense(1)], input_shape=(28, 28, 1), seed=seed)


def surprise(scores: np.ndarray, how_real: float) -> np.ndarray:
    """Each row's loss, if the judge should have given this probability."""
    return BinaryCrossEntropy(from_logits=True).per_row(scores, np.full(scores.shape, how_real))


class Fooling(Objective):
    """The generator's objective, on a batch of codes."""

    rowwise = traceable = True

    def __init__(self, judge: Sequential) -> None:
        self.judge = judge

    def rows(self, model: Sequential, x: np.ndarray, y: None, ctx: Context) -> np.ndarray:
        return surprise(self.judge(model(x, ctx), ctx), 1)


class Judging(Objective):
    """The judge's objective, on a batch of real digits. One that is never quite sure of them keeps teaching."""

    rowwise = traceable = True

    def __init__(self, generator: Sequential) -> None:
        self.generator = generator

    def rows(self, model: Sequential, x: np.ndarray, y: None, ctx: Context) -> np.ndarray:
        drawn = self.generator(ctx.normal((len(x), CODE)), ctx)
        return (surprise(model(x, ctx), 0.9) + surprise(model(drawn, ctx), 0)) / 2


def build_rivals(steps: int, seed: int) -> tuple[Sequential, Sequential]:
    """The generator and the judge, ready for this many steps each."""
    generator, judge = build_generator(seed), build_judge(seed + 1)
    generator.loss, judge.loss = Fooling(judge), Judging(generator)
    for model in (generator, judge):
        model.optimizer = Adam(CosineDecay(2e-3, steps=steps), betas=(0.5, 0.999))
    return generator, judge


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=6, picture="gan_digits.png")
    x, rng = load_digits(flags).x, np.random.default_rng(flags.seed)
    steps = len(x) // BATCH
    generator, judge = build_rivals(flags.epochs * steps, flags.seed)

    for epoch in range(1, flags.epochs + 1):
        losses = []
        for rows in rng.permutation(len(x))[: steps * BATCH].reshape(steps, BATCH):
            fooling = generator.train_step(rng.standard_normal((BATCH, CODE)))
            losses.append((fooling, judge.train_step(x[rows])))
        print("Epoch {}: generator's loss {:.3f}, judge's loss {:.3f}".format(epoch, *np.mean(losses, axis=0)))

    save_drawings(generator.predict(rng.standard_normal((100, CODE))), flags.picture)
