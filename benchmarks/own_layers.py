"""How much longer a model trains when a built-in layer or loss gives way to one of your own, with no backward.

python benchmarks/own_layers.py
"""

import os
import time

import numpy as np

import minidl as md


class Dense(md.Layer):
    rowwise = traceable = True

    def __init__(self, units):
        self.units = units

    def build(self, input_shape, rng):
        self.weights = md.Parameter.drawn("glorot_uniform", (*input_shape, self.units), rng)
        self.bias = md.Parameter(np.zeros(self.units))

    def forward(self, x, ctx):
        return x @ self.weights.value + self.bias.value


class ReLU(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        return np.maximum(x, 0)


class GELU(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


class LayerNorm(md.Layer):
    rowwise = traceable = True

    def build(self, input_shape, rng):
        self.scale, self.offset = md.Parameter(np.ones(input_shape)), md.Parameter(np.zeros(input_shape))

    def forward(self, x, ctx):
        centred = x - x.mean(axis=-1, keepdims=True)
        spread = np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)
        return centred / spread * self.scale.value + self.offset.value


class CrossEntropy(md.Loss):
    rowwise = traceable = True

    def __init__(self, from_logits):
        pass

    def rows(self, outputs, targets):
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(shifted).sum(axis=1)) - (shifted * targets).sum(axis=1)


TWINS = [Dense, ReLU, GELU, LayerNorm, CrossEntropy]
SIZES = [(20, 32, 32), (784, 128, 128)]  # inputs, hidden units and rows in a batch
STEPS, ROUNDS = 60, 7


def model_with(twin, hidden):
    """Two dense layers around an activation. `twin` takes the place of every layer of its name."""
    name = twin.__name__
    parts = vars(md) | {name: twin}
    middle = [parts["LayerNorm"]()] * (name == "LayerNorm") + [parts["GELU" if name == "GELU" else "ReLU"]()]
    layers = [parts["Dense"](hidden), *middle, parts["Dense"](10)]
    return md.Sequential(layers, seed=0, loss=parts["CrossEntropy"](from_logits=True), optimizer=md.Adam())


def ratio(twin, inputs, hidden, batch_size):
    """The best time of an epoch with the twin over that with the built-in, taking turns."""
    rng = np.random.default_rng(0)
    rows = batch_size * STEPS * (20 if md.backend() == "numba" and inputs < 100 else 1)
    x, y = rng.standard_normal((rows, inputs), np.float32), np.eye(10, dtype=np.float32)[rng.integers(10, size=rows)]
    models = model_with(twin, hidden), model_with(getattr(md, twin.__name__), hidden)
    times = np.empty((ROUNDS, 2))
    for turn in np.ndindex(times.shape):
        started = time.perf_counter()
        models[turn[1]].fit(x, y, batch_size=batch_size, verbose=False)
        times[turn] = time.perf_counter() - started
    return np.divide(*times.min(axis=0))


if __name__ == "__main__":
    print("| back end | model | " + " | ".join(f"`{twin.__name__}`" for twin in TWINS) + " |")
    print("|---" * (2 + len(TWINS)) + "|")
    for backend in ("numba", "numpy"):
        os.environ["MINIDL_BACKEND"] = backend
        for inputs, hidden, batch_size in SIZES:
            ratios = " | ".join(f"{ratio(twin, inputs, hidden, batch_size):.2f}" for twin in TWINS)
            print(f"| {backend} | {inputs}-{hidden}-10, batches of {batch_size} | {ratios} |")
