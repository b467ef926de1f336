"""Network 1: a 784-30-10 perceptron on MNIST.

published  sigmoids, N(0, 1) weights, quadratic cost, SGD at rate 3, 30 epochs in file order
tuned      the same layer sizes, trained well

With no --recipe it runs both, and shows them side by side.
"""

import time
from argparse import Namespace
from itertools import pairwise

import numpy as np
from common import Digits, load_digits, parse_flags, save_and_plot, score

from minidl import SGD, AdamW, Callback, CrossEntropy, OneCycle, QuadraticCost, Sequential
from minidl.data import one_hot
from minidl.layers import Dense, Flatten, ReLU, Sigmoid, Softmax


def published(digits: Digits, flags: Namespace) -> Sequential:
    """The source's recipe."""
    sizes = [784, *(flags.hidden or [30]), 10]
    hidden = [layer for size in sizes[1:-1] for layer in (Dense(size), Sigmoid())]
    model = Sequential([Flatten(), *hidden, Dense(10), Sigmoid()], input_shape=(28, 28, 1), dtype=flags.dtype)

    # The source draws every matrix, as (outputs, inputs), and then every bias.
    random = np.random.RandomState(flags.seed)
    matrices = [random.randn(outputs, inputs).T for inputs, outputs in pairwise(sizes)]
    model.set_weights([array for matrix in matrices for array in (matrix, random.randn(matrix.shape[1]))])

    class CountRight(Callback):
        def on_epoch_end(self, model: Sequential, epoch: int, figures: dict[str, float]) -> None:
            print(f"epoch {epoch:2}: {score(model, digits.x_test, digits.y_test)}")

    model.fit(
        digits.x,
        one_hot(digits.y, 10),
        loss=QuadraticCost(),
        optimizer=SGD(flags.lr or 3.0),
        epochs=flags.epochs or 30,
        batch_size=flags.batch_size or 1000,
        shuffle=False,
        callbacks=[CountRight()],
        verbose=False,
    )
    return model


def tuned(digits: Digits, flags: Namespace) -> Sequential:
    """ReLU, small initial weights, cross-entropy, and Adam on a schedule."""
    hidden = [layer for size in flags.hidden or [30] for layer in (Dense(size), ReLU())]
    model = Sequential([Flatten(), *hidden, Dense(10), Softmax()], seed=flags.seed, dtype=flags.dtype)
    epochs = flags.epochs or 10
    model.fit(
        digits.x,
        digits.y,
        loss=CrossEntropy(),
        optimizer=AdamW(OneCycle(flags.lr or 0.01, epochs=epochs), weight_decay=0.1),
        epochs=epochs,
        batch_size=flags.batch_size or 128,
    )
    return model


if __name__ == "__main__":
    recipes = {"published": published, "tuned": tuned}
    flags = parse_flags(__doc__, list(recipes))
    digits = load_digits(flags)
    table = [f"\n{'recipe':<10} {'seconds':>8}   right on the {digits.name}"]
    for name in [flags.recipe] if flags.recipe else recipes:
        print(f"\n{name}, scored on the {digits.name}")
        started = time.perf_counter()
        model = recipes[name](digits, flags)
        table.append(f"{name:<10} {time.perf_counter() - started:8.1f}   {score(model, digits.x_test, digits.y_test)}")
    save_and_plot(model, digits, flags)
    print(*table, sep="\n")
