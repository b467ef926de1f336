"""A generative adversarial network on MNIST, which ends by drawing new digits.

Two models train against each other. The judge learns to tell real digits from the generator's. The generator
learns through the judge, which is frozen meanwhile, to draw what it will take for real.

It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

from minidl import Adam, BinaryCrossEntropy, CosineDecay, Sequential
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


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=6, picture="gan_digits.png")
    x, rng = load_digits(flags).x, np.random.default_rng(flags.seed)
    generator, judge, steps = build_generator(flags.seed), build_judge(flags.seed + 1), len(x) // BATCH
    pair = Sequential([generator, judge])
    for model in (pair, judge):
        model.loss = BinaryCrossEntropy(from_logits=True)
        model.optimizer = Adam(CosineDecay(2e-3, steps=flags.epochs * steps), betas=(0.5, 0.999))
    labels = np.repeat([0.9, 0], BATCH)  # a judge that is never quite sure of the real ones keeps teaching

    for epoch in range(1, flags.epochs + 1):
        losses = []
        for rows in rng.permutation(len(x))[: steps * BATCH].reshape(steps, BATCH):
            codes = rng.standard_normal((BATCH, CODE))
            judge.trainable = False
            fooling = pair.train_step(codes, np.ones(BATCH))
            judge.trainable = True
            judging = judge.train_step(np.concatenate([x[rows], generator.predict(codes)]), labels)
            losses.append((fooling, judging))
        print("Epoch {}: generator's loss {:.3f}, judge's loss {:.3f}".format(epoch, *np.mean(losses, axis=0)))

    save_drawings(generator.predict(rng.standard_normal((100, CODE))), flags.picture)
