"""A generative adversarial network on MNIST, which ends by drawing new digits.

Two models train against each other in a loop of our own. The judge learns to tell real digits from the
generator's, and the generator learns from the gradient that the judge passes back to its pixels.
"""

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

from minidl import Adam, BatchNorm, BinaryCrossEntropy, Dense, LeakyReLU, ReLU, Sequential, Sigmoid

CODE, PIXELS, BATCH = 32, 28 * 28, 128
LOSS = BinaryCrossEntropy(from_logits=True)


def train_generator(generator: Sequential, judge: Sequential, optimizer: Adam, codes: np.ndarray) -> tuple:
    """One step towards images that the judge takes for real. Returns the loss and the images."""
    drawing, judging = generator.context(training=True), judge.context(training=True)
    fakes = generator.forward(codes, drawing)
    loss, grad = LOSS(judge.forward(fakes, judging), np.ones(len(codes)))
    generator.backward(judge.backward(grad, judging), drawing)
    optimizer.step(generator.parameters())
    judge.zero_grad()  # it only passed the gradient on
    return loss, fakes


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=20, picture="gan_digits.png")
    x, rng = load_digits(flags).x.reshape(-1, PIXELS), np.random.default_rng(flags.seed)

    generator = Sequential(
        [Dense(128), BatchNorm(), ReLU(), Dense(256), BatchNorm(), ReLU(), Dense(PIXELS), Sigmoid()], seed=flags.seed
    )
    judge = Sequential([Dense(256), LeakyReLU(0.2), Dense(128), LeakyReLU(0.2), Dense(1)], seed=flags.seed + 1)
    judge.loss, judge.optimizer, optimizer = LOSS, Adam(5e-4, betas=(0.5, 0.999)), Adam(1e-3, betas=(0.5, 0.999))
    labels = np.repeat([0.9, 0], BATCH)  # a judge that is never quite sure of the real ones keeps teaching

    for epoch in range(1, flags.epochs + 1):
        losses = []
        for rows in rng.permutation(len(x))[: len(x) // BATCH * BATCH].reshape(-1, BATCH):
            loss, fakes = train_generator(generator, judge, optimizer, rng.standard_normal((BATCH, CODE)))
            losses.append((loss, judge.train_step(np.concatenate([x[rows], fakes]), labels)))
        print("Epoch {}: generator's loss {:.3f}, judge's loss {:.3f}".format(epoch, *np.mean(losses, axis=0)))

    save_drawings(generator.predict(rng.standard_normal((100, CODE))), flags.picture)
