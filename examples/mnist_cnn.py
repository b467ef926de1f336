"""A convolutional network on MNIST or Fashion-MNIST.

quick    one epoch on MNIST (the default)
long     a wider network, with shifted images and dropout, for 12 epochs on MNIST
fashion  two blocks with dropout, for 8 epochs on Fashion-MNIST

It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import time
from typing import NamedTuple

from common import load_digits, parse_flags, save_and_plot, score

from minidl import AdamW, CrossEntropy, OneCycle, Sequential
from minidl.layers import BatchNorm, Conv2D, Dense, Dropout, Flatten, Layer, MaxPool2D, RandomShift, ReLU, Softmax


class Recipe(NamedTuple):
    filters: tuple[int, ...]
    shift: int
    dropout: float
    lr: float
    batch_size: int
    epochs: int


RECIPES = {
    "quick": Recipe(filters=(16, 32, 64), shift=0, dropout=0.0, lr=0.01, batch_size=64, epochs=1),
    "long": Recipe(filters=(32, 64, 128), shift=2, dropout=0.2, lr=0.005, batch_size=128, epochs=12),
    "fashion": Recipe(filters=(32, 64), shift=0, dropout=0.3, lr=0.005, batch_size=128, epochs=8),
}


def build(recipe: Recipe, hidden: list[int], seed: int, dtype: str) -> Sequential:
    """Blocks that each halve the image, then a dense classifier."""
    layers: list[Layer] = [RandomShift(recipe.shift)] if recipe.shift else []
    for filters in recipe.filters:
        layers += [Conv2D(filters, 3, padding="same"), MaxPool2D(2), BatchNorm(), ReLU()]
    layers.append(Flatten())
    for size in hidden:
        layers += [Dense(size), BatchNorm(), ReLU()]
    layers += [Dropout(recipe.dropout)] if recipe.dropout else []
    return Sequential([*layers, Dense(10), Softmax()], input_shape=(28, 28, 1), seed=seed, dtype=dtype)


if __name__ == "__main__":
    flags = parse_flags(__doc__, list(RECIPES))
    recipe = RECIPES[flags.recipe or "quick"]
    digits = load_digits(flags, fashion=flags.recipe == "fashion")
    model = build(recipe, flags.hidden or [128], flags.seed, flags.dtype)
    model.summary()
    epochs, started = flags.epochs or recipe.epochs, time.perf_counter()
    model.fit(
        digits.x,
        digits.y,
        loss=CrossEntropy(label_smoothing=0.1),
        optimizer=AdamW(OneCycle(flags.lr or recipe.lr, epochs=epochs), weight_decay=0.1),
        epochs=epochs,
        batch_size=flags.batch_size or recipe.batch_size,
    )
    print(f"Trained in {time.perf_counter() - started:.1f} s")
    save_and_plot(model, digits, flags)
    print(f"{digits.name}: {score(model, digits.x_test, digits.y_test)}")
