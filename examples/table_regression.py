"""Regression on a table, with a layer of your own: the price of a flat from five columns.

The data is synthetic, made below from a formula and noise. Swap in your own array or DataFrame.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import minidl as md
from minidl.metrics import r2


class PReLU(md.Layer):
    """A ReLU that learns, for each feature, its slope below zero."""

    def build(self, input_shape: tuple[int, ...], rng: np.random.Generator) -> None:
        self.slope = md.Parameter(np.full(input_shape, 0.25))

    def forward(self, x: np.ndarray, ctx: md.Context) -> np.ndarray:
        ctx.below = np.minimum(x, 0)
        return np.maximum(x, 0) + self.slope.value * ctx.below

    def backward(self, grad: np.ndarray, ctx: md.Context) -> np.ndarray:
        self.slope.grad += (grad * ctx.below).sum(axis=0)
        return grad * np.where(ctx.below < 0, self.slope.value, 1)


def synthetic_flats(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Columns of very different scales, and prices in units of 100,000, which keeps the targets near 1."""
    area = rng.uniform(25, 160, count)  # square metres
    year_built = rng.integers(1900, 2021, count)
    distance = rng.uniform(200, 20_000, count)  # metres to the centre
    vacancy = rng.uniform(0, 0.1, count)  # the share of the district's flats that stand empty
    has_balcony = rng.integers(2, size=count)

    per_square_metre = 2000 + 5000 * np.exp(-distance / 5000) + 15 * np.abs(year_built - 1965)
    price = area * per_square_metre * (1 - 3 * vacancy) + 15_000 * has_balcony + rng.normal(0, 20_000, count)
    return np.column_stack([area, year_built, distance, vacancy, has_balcony]), price / 100_000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    rng = np.random.default_rng(seed)
    (x, y), (x_test, y_test) = synthetic_flats(4000, rng), synthetic_flats(1000, rng)

    md.check_gradients(PReLU(), rng.standard_normal((4, 3)))
    print("PReLU's gradients match finite differences.")

    # Standardize is part of the model, so a saved model takes the columns in their own units.
    model = md.Sequential([md.Standardize(), md.Dense(32), PReLU(), md.Dense(32), PReLU(), md.Dense(1)], seed=seed)
    history = model.fit(
        x,
        y,
        loss=md.Huber(),
        optimizer=md.Adam(0.003),
        epochs=300,
        validation_split=0.2,
        metrics=["r2"],
        callbacks=[md.EarlyStopping(patience=10)],
        verbose=False,
    )
    print(f"Stopped after {history.epochs} epochs, and kept epoch {np.argmin(history['val_loss']) + 1}.")
    print(f"R2 on synthetic test rows: {r2(y_test, model.predict(x_test)):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "flats.safetensors")
        loaded = md.load(Path(folder) / "flats.safetensors")  # needs PReLU to be defined, as it is here
    print(f"R2 after save and load: {r2(y_test, loaded.predict(x_test)):.3f}")
    price = 100_000 * loaded.predict([[80, 1995, 3000, 0.02, 1]]).item()
    print(f"80 square metres, built in 1995, 3 km out, with a balcony: {price:,.0f}")
