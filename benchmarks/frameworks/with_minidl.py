"""minidl, through its public methods only."""

from pathlib import Path

import numpy as np
from arrays import initial_weight
from workloads import Layer, Recipe, Workload

import minidl
from frameworks import minidl_layers
from minidl.data import load_mnist


def named(name: str) -> type:
    return getattr(minidl_layers, name, None) or getattr(minidl, name)


def make_layer(layer: Layer) -> minidl.Layer:
    match layer:
        case ("Conv2D", filters, size, stride, padding):
            return minidl.Conv2D(filters, size, stride=stride, padding=padding)
        case ("LSTM" | "GRU" as name, units, return_sequences):
            return named(name)(units, return_sequences=return_sequences)
        case ("SelfAttention", heads):
            return minidl.SelfAttention(heads, causal=True)
        case ("MaxPool2D", size, stride, padding):
            return minidl.MaxPool2D(size, stride=stride, padding=padding)
        case ("TanhGELU",):
            return minidl.GELU()
        case ("Residual", inner):
            return minidl.Residual([*map(make_layer, inner)])
        case ("Residual", inner, shortcut):
            return minidl.Residual([*map(make_layer, inner)], shortcut=[*map(make_layer, shortcut)])
    return named(layer[0])(*layer[1:])


class Trainer:
    read_mnist = staticmethod(load_mnist)

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray, recipe: Recipe | None = None) -> None:
        self.x, self.y = x, y
        self.batch = workload.batch if workload.batch < len(x) else None
        if recipe:
            loss = minidl.CrossEntropy(label_smoothing=recipe.label_smoothing)
            optimizer = minidl.AdamW(minidl.OneCycle(workload.lr, epochs=recipe.epochs))
        else:
            loss = named(workload.loss)()
            settings = {"momentum": workload.momentum} if workload.optimizer == "SGD" else {}
            optimizer = getattr(minidl, workload.optimizer)(workload.lr, **settings)
        layers = [make_layer(layer) for layer in workload.layers]
        self.model = minidl.Sequential(layers, input_shape=workload.shape, seed=0, loss=loss, optimizer=optimizer)
        weights = self.model.get_weights()  # a GRU's bias is a matrix too, but of zeros
        self.model.set_weights([initial_weight(*w.shape) if w.ndim > 1 and w.any() else w for w in weights])
        self.predict, self.train_step, self.save = self.model.predict, self.model.train_step, self.model.save

    def epoch(self) -> None:
        self.model.fit(self.x, self.y, epochs=1, batch_size=self.batch, verbose=False)

    def stream(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.model.fit(batches, verbose=False)

    def open_loop(self, x: np.ndarray, y: np.ndarray) -> float:
        model, ctx = self.model, self.model.context(training=True)
        value, grad = model.loss(model.forward(x, ctx), y)
        model.backward(grad, ctx)
        model.optimizer.step(model.parameters())
        return value

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return self.model.evaluate(x, y)

    def load(self, path: Path) -> None:
        minidl.load(path)
