"""A variational autoencoder on MNIST, which ends by drawing new digits.

Its one new piece, Sample, is a layer with no backward: the gradient is derived, and it is compiled with the rest.
"""

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

from minidl import Adam, BinaryCrossEntropy, Context, Dense, Layer, ReLU, Sequential, Sigmoid

CODE, PIXELS = 8, 28 * 28


class Sample(Layer):
    """Draws a code from N(mean, variance), and pays for that distribution's distance from N(0, 1)."""

    rowwise = traceable = True

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        mean, log_variance = np.split(x, 2, axis=1)
        divergence = (mean**2 + np.exp(log_variance) - 1 - log_variance).sum(axis=1) / 2
        ctx.add_loss(divergence / PIXELS)  # the cross-entropy is a mean over the pixels too
        return mean + np.exp(log_variance / 2) * ctx.normal(mean.shape)


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=10, picture="vae_digits.png")
    digits = load_digits(flags)
    x, x_test = digits.x.reshape(-1, PIXELS), digits.x_test.reshape(-1, PIXELS)

    encoder = Sequential([Dense(400), ReLU(), Dense(2 * CODE)])
    decoder = Sequential([Dense(400), ReLU(), Dense(PIXELS), Sigmoid()])
    model = Sequential([encoder, Sample(), decoder], seed=flags.seed)
    model.fit(x, x, loss=BinaryCrossEntropy(), optimizer=Adam(), epochs=flags.epochs)
    bound = model.evaluate(x_test, x_test)["loss"] * PIXELS
    print(f"{digits.name}: {bound:.1f} nats an image (the negative evidence lower bound)")

    codes = np.random.default_rng(flags.seed).standard_normal((100, CODE))
    save_drawings(decoder.predict(codes), flags.picture)
