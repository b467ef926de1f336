"""Network 2: a 784-784-10 network with a softmax output on MNIST.

published  N(0, 1) weights and 2,000 full-batch steps, in which the hidden layer barely learns
corrected  the same, with the hidden layer learning at the full rate
tuned      the same layer sizes, trained well (the default)
"""

import time
from argparse import Namespace
from itertools import pairwise

import numpy as np
from common import Digits, load_digits, parse_flags, save_and_plot, score

from minidl import SGD, AdamW, Callback, CrossEntropy, Dense, Flatten, OneCycle, ReLU, Sequential, Sigmoid, Softmax


class Report(Callback):
    """Prints the cost and the accuracy every 100 steps, as they were before that step."""

    def on_epoch_end(self, model: Sequential, epoch: int, figures: dict[str, float]) -> None:
        if epoch % 100 == 1:
            print(
                f"before update {epoch:4}: cost {figures['loss']:.4f}, accuracy {figures['accuracy']:.2%}", flush=True
            )


def from_source(digits: Digits, flags: Namespace) -> Sequential:
    """The source's recipe, as published or corrected."""
    # The source divides the hidden layer's gradient by the number of rows twice.
    lr_scale = 1 / len(digits.x) if flags.recipe == "published" else 1
    sizes = [784, *(flags.hidden or [784]), 10]
    hidden = [layer for size in sizes[1:-1] for layer in (Dense(size, lr_scale=lr_scale), Sigmoid())]
    model = Sequential(
        [Flatten(), *hidden, Dense(10), Softmax()], input_shape=(28, 28, 1), seed=flags.seed, dtype=flags.dtype
    )

    random = np.random.RandomState(flags.seed)
    matrices = [random.randn(outputs, inputs).T for inputs, outputs in pairwise(sizes)]
    model.set_weights([array for matrix in matrices for array in (matrix, np.zeros(matrix.shape[1]))])

    model.fit(
        digits.x,
        digits.y,
        loss=CrossEntropy(),
        optimizer=SGD(flags.lr or 0.45),
        epochs=flags.epochs or 2000,
        batch_size=flags.batch_size,
        callbacks=[Report()],
        verbose=False,
    )
    return model


def tuned(digits: Digits, flags: Namespace) -> Sequential:
    """ReLU, small initial weights, small batches, and Adam on a schedule."""
    hidden = [layer for size in flags.hidden or [784] for layer in (Dense(size), ReLU())]
    model = Sequential([Flatten(), *hidden, Dense(10), Softmax()], seed=flags.seed, dtype=flags.dtype)
    epochs = flags.epochs or 6
    model.fit(
        digits.x,
        digits.y,
        loss=CrossEntropy(label_smoothing=0.1),
        optimizer=AdamW(OneCycle(flags.lr or 0.005, epochs=epochs), weight_decay=0.1),
        epochs=epochs,
        batch_size=flags.batch_size or 128,
    )
    return model


if __name__ == "__main__":
    flags = parse_flags(__doc__, ["published", "corrected", "tuned"])
    digits = load_digits(flags)
    started = time.perf_counter()
    model = (from_source if flags.recipe in ("published", "corrected") else tuned)(digits, flags)
    print(f"Trained in {time.perf_counter() - started:.1f} s")
    print(f"Training rows: {score(model, digits.x, digits.y)}")
    print(f"{digits.name}: {score(model, digits.x_test, digits.y_test)}")
    save_and_plot(model, digits, flags)
    if flags.recipe is None:
        print("\nFor the source's own run, which takes half an hour or more, add: --recipe published --dtype float64")
