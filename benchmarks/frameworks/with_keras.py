"""Keras on JAX: compiled, with no metrics and no progress bar."""

import keras
import numpy as np
from arrays import initial_weight
from workloads import Layer, Workload

LOSSES = {
    "CrossEntropy": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    "MeanSquaredError": keras.losses.MeanSquaredError(),
    "QuadraticCost": lambda y, outputs: keras.ops.sum((outputs - y) ** 2, axis=1) / 2,
}


def make_layer(layer: Layer) -> keras.Layer:
    if layer[0] in ("ReLU", "Sigmoid", "Tanh"):
        return keras.layers.Activation(layer[0].lower())
    return getattr(keras.layers, layer[0])(*layer[1:])


class Trainer:
    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        keras.utils.set_random_seed(0)
        self.workload, self.x, self.y = workload, x, y
        self.model = keras.Sequential([keras.Input(workload.shape), *map(make_layer, workload.logit_layers)])
        self.model.set_weights([initial_weight(*w.shape) if w.ndim > 1 else w for w in self.model.get_weights()])
        settings = {"momentum": workload.momentum} if workload.optimizer == "SGD" else {"epsilon": 1e-8}
        optimizer = getattr(keras.optimizers, workload.optimizer)(workload.lr, **settings)
        # Many steps to a call run as a lax.scan, which pays only on small batches of a dense network.
        steps = 32 if workload.batch <= 64 and len(workload.shape) == 1 else 1
        self.model.compile(optimizer, LOSSES[workload.loss], jit_compile=True, steps_per_execution=steps)

    def epoch(self) -> None:
        batch = self.workload.batch
        self.model.fit(self.x, self.y, batch_size=batch, shuffle=batch < len(self.x), verbose=0)

    def predict(self, x: np.ndarray) -> np.ndarray:
        outputs = self.model(x)
        return np.asarray(keras.ops.softmax(outputs) if self.workload.loss == "CrossEntropy" else outputs)
