"""A diffusion model on MNIST, which ends by drawing new digits.

A U-Net is given a digit mixed with noise, and as a second input the time: from 0, no noise, to 1, nothing but noise.
It learns to guess the digit. To draw, start from noise, and mix each guess with a little less noise than before.

--width is the number of filters in the U-Net's first stage, and --steps the number of guesses in a drawing.
It trains for several minutes with the compiled kernels, and far longer without: pip install ".[fast]"
"""

import itertools
import time

import numpy as np
from common import load_digits, parse_drawing_flags, save_drawings

import minidl as md

WIDTH, EPOCHS, STEPS = 32, 14, 100
FREQUENCIES = 16
SETTLED = 0.65  # by about this time, a drawing has become one digit or another


class Stage(md.Layer):
    """A convolution whose channels are scaled and shifted according to the time."""

    rowwise = traceable = True

    def __init__(self, convolution: md.Conv2D | md.ConvTranspose2D) -> None:
        self.convolution, self.activation = convolution, md.ReLU()
        self.timing = md.Dense(2 * convolution.filters, weight_init="zeros")

    def forward(self, x: tuple[np.ndarray, np.ndarray], ctx: md.Context) -> np.ndarray:
        maps, clock = x
        scale, shift = np.split(self.timing(clock, ctx)[:, None, None], 2, axis=3)
        return self.activation(self.convolution(maps, ctx) * (1 + scale) + shift, ctx)


class UNet(md.Layer):
    """From `(noisy digits, times)` down to 14, 7, 3 and 1 pixels a side, and back up to clean digits."""

    rowwise = traceable = True

    def __init__(self, width: int) -> None:
        self.clock = md.Sequential([md.Dense(width), md.SiLU()])
        self.down = [
            Stage(md.Conv2D(width, 4, stride=2, padding="same")),
            Stage(md.Conv2D(2 * width, 4, stride=2, padding="same")),
            Stage(md.Conv2D(4 * width, 3, stride=2)),
            Stage(md.Conv2D(8 * width, 3)),
        ]
        self.up = [
            Stage(md.ConvTranspose2D(4 * width, 3)),
            Stage(md.ConvTranspose2D(2 * width, 3, stride=2)),
            Stage(md.ConvTranspose2D(width, 2, stride=2)),
        ]
        self.blend = [Stage(md.Conv2D(filters, 3, padding="same")) for filters in (4 * width, 2 * width, width)]
        self.pixels = md.ConvTranspose2D(1, 4, stride=2, padding="same", weight_init="zeros")

    def forward(self, x: tuple[np.ndarray, np.ndarray], ctx: md.Context) -> np.ndarray:
        maps, t = x
        clock = self.clock(np.cos(2 * t.reshape(-1, 1) * np.arange(FREQUENCIES, dtype=t.dtype)), ctx)
        skips = []
        for down in self.down:
            skips.append(maps)
            maps = down((maps, clock), ctx)
        for up, blend in zip(self.up, self.blend, strict=True):
            maps = blend((up((maps, clock), ctx) + skips.pop(), clock), ctx)
        return self.pixels(maps, ctx)


def with_noise(digits: np.ndarray, t: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Digits, from -1 to 1, as they are at the time `t`."""
    return (1 - t) * digits + t * noise


class Denoising(md.Objective):
    """The error of the model's guess at each digit, at a random time."""

    rowwise = traceable = True

    def rows(self, model: md.Sequential, x: np.ndarray, y: None, ctx: md.Context) -> np.ndarray:
        t = md.ops.sigmoid(0.5 + ctx.normal((len(x), 1, 1, 1)))  # mostly the middle, where a digit takes shape
        guess = model((with_noise(x, t, ctx.normal(x.shape)), t), ctx)
        return ((guess - x) ** 2).mean(axis=(1, 2, 3))


def train(images: np.ndarray, width: int, epochs: int, seed: int) -> md.Sequential:
    model = md.Sequential([UNet(width)], seed=seed)
    optimizer = md.AdamW(md.OneCycle(0.003, epochs=epochs, warmup=0.05), betas=(0.9, 0.99), clip_norm=1)
    model.fit(2 * images - 1, loss=Denoising(), optimizer=optimizer, epochs=epochs, batch_size=64)
    return model


def draw(model: md.Sequential, count: int, steps: int, rng: np.random.Generator) -> np.ndarray:
    """New digits, from 0 to 1."""
    noisy = rng.standard_normal((count, 28, 28, 1))
    times = np.interp(np.linspace(0, 1, steps + 1), [0, 0.15, 0.9, 1], [1, SETTLED, 0.4, 0])  # most in the middle
    for now, later in itertools.pairwise(times):
        guess = model.predict((noisy, np.full((count, 1, 1, 1), now))).clip(-1, 1)
        noise = rng.standard_normal(noisy.shape)
        if now > SETTLED:  # fresh noise makes neater strokes, but this early it would turn many digits into ones
            noise = (noisy - (1 - now) * guess) / now
        noisy = with_noise(guess, later, noise)
    return (noisy + 1) / 2


if __name__ == "__main__":
    flags = parse_drawing_flags(__doc__, epochs=EPOCHS, picture="diffusion_digits.png", width=WIDTH, steps=STEPS)
    images, started = load_digits(flags).x, time.perf_counter()
    model = train(images, flags.width, flags.epochs, flags.seed)
    print(f"Trained in {time.perf_counter() - started:.1f} s")
    save_drawings(draw(model, 100, flags.steps, np.random.default_rng(flags.seed)), flags.picture)
