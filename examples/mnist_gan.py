"""A generative adversarial network on MNIST, which ends by drawing new digits.

Two models train against each other in a loop of our own. The judge learns to tell real digits from the
generator's, and the generator learns from the gradient that the judge passes back to its pixels.

It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

from minidl import Adam, BinaryCrossEntropy, CosineDecay, Sequential
from minidl.layers import BatchNorm, Conv2D, ConvTranspose2D, Dense, Flatten, LeakyReLU, ReLU, Reshape, Sigmoid

CODE, BATCH = 32, 64
LOSS = BinaryCrossEntropy(from_logits=True)


def build_generator(seed: int) -> Sequential:
    """From a code to 7 by 7, 14 by 14 and 28 by 28 pixels."""
    layers = [Dense(7 * 7 * 32), Reshape((7, 7, 32)), BatchNorm(), ReLU()]
    layers += [ConvTranspose2D(16, 4, stride=2, padding="same"), BatchNorm(), ReLU()]
    return Sequential([*layers, ConvTranspose2D(1, 4, stride=2, padding="same"), Sigmoid()], seed=seed)


def build_judge(seed: int) -> Sequential:
    """The same way back, to one score: how real the image looks."""
    layers = [Conv2D(16, 4, stride=2, padding="same"), LeakyReLU(0.2)]
    layers += [Conv2D(32, 4, stride=2, padding="same"), LeakyReLU(0.2)]
    return Sequential([*layers, Flatten(), Dense(1)], seed=seed, loss=LOSS)


def train_generator(generator: Sequential, judge: Sequential, codes: np.ndarray) -> tuple[float, np.ndarray]:
    """One step towards images that the judge takes for real. Returns the loss and the images."""
    drawing, judging = generator.context(training=True), judge.context(training=True)
    fakes = generator.forward(codes, drawing)
    loss, grad = LOSS(judge.forward(fakes, judging), np.ones(len(codes)))
    generator.backward(judge.backward(grad, judging), drawing)
    generator.optimizer.step(generator.parameters())
    judge.zero_grad()  # it only passed the gradient on
    return loss, fakes


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=6, picture="gan_digits.png")
    x, rng = load_digits(flags).x, np.random.default_rng(flags.seed)
    generator, judge, steps = build_generator(flags.seed), build_judge(flags.seed + 1), len(x) // BATCH
    for model in (generator, judge):
        model.optimizer = Adam(CosineDecay(2e-3, steps=flags.epochs * steps), betas=(0.5, 0.999))
    labels = np.repeat([0.9, 0], BATCH)  # a judge that is never quite sure of the real ones keeps teaching

    for epoch in range(1, flags.epochs + 1):
        losses = []
        for rows in rng.permutation(len(x))[: steps * BATCH].reshape(steps, BATCH):
            loss, fakes = train_generator(generator, judge, rng.standard_normal((BATCH, CODE)))
            losses.append((loss, judge.train_step(np.concatenate([x[rows].reshape(fakes.shape), fakes]), labels)))
        print("Epoch {}: generator's loss {:.3f}, judge's loss {:.3f}".format(epoch, *np.mean(losses, axis=0)))

    save_drawings(generator.predict(rng.standard_normal((100, CODE))), flags.picture)
