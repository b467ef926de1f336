"""minidl, through its public methods only."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from arrays import initial_weight
from workloads import Layer, Llama, Recipe, Workload

import minidl
from frameworks import minidl_layers
from minidl.data import load_mnist


def named(name: str) -> type:
    return getattr(minidl_layers, name, None) or getattr(minidl, name)


def make_layer(layer: Layer) -> minidl.Layer:
    match layer:
        case ("Conv2D", filters, size, stride, padding):
            return minidl.Conv2D(filters, size, stride=stride, padding=padding)
        case ("UnbiasedConv2D", filters, size, stride, groups):
            return minidl.Conv2D(filters, size, stride=stride, padding=size // 2, groups=groups, bias=False)
        case ("SparseDense", _, units):
            return minidl.Dense(units)
        case ("LSTM" | "GRU" as name, units, return_sequences):
            return named(name)(units, return_sequences=return_sequences)
        case ("SelfAttention" | "TwoWayAttention" as name, heads):
            return minidl.SelfAttention(heads, causal=name == "SelfAttention")
        case ("MaxPool2D", size, stride, padding):
            return minidl.MaxPool2D(size, stride=stride, padding=padding)
        case ("TanhGELU",):
            return minidl.GELU()
        case ("Residual", inner):
            return minidl.Residual([*map(make_layer, inner)])
        case ("Residual", inner, shortcut):
            return minidl.Residual([*map(make_layer, inner)], shortcut=[*map(make_layer, shortcut)])
    return named(layer[0])(*layer[1:])


def make_model(layers: Iterable[minidl.Layer], shape: tuple[int, ...], **settings: Any) -> minidl.Sequential:
    """A model with the shared initial weights."""
    model = minidl.Sequential([*layers], input_shape=shape, seed=0, **settings)
    weights = model.get_weights()  # a GRU's bias is a matrix too, but of zeros
    model.set_weights([initial_weight(*w.shape) if w.ndim > 1 and w.any() else w for w in weights])
    return model


class Trainer:
    read_mnist = staticmethod(load_mnist)

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray, recipe: Recipe | None = None) -> None:
        self.x, self.y = x, y
        self.batch = workload.batch if workload.batch < len(y) else None
        if recipe:
            loss = minidl.CrossEntropy(label_smoothing=recipe.label_smoothing)
            optimizer = minidl.AdamW(minidl.OneCycle(workload.lr, epochs=recipe.epochs))
        else:
            loss = named(workload.loss)()
            settings = {"momentum": workload.momentum} if workload.optimizer == "SGD" else {}
            optimizer = getattr(minidl, workload.optimizer)(workload.lr, **settings)
        self.model = make_model(map(make_layer, workload.layers), workload.shape, loss=loss, optimizer=optimizer)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(x)

    def train_step(self, x: np.ndarray, y: np.ndarray) -> float:
        return self.model.train_step(x, y)

    def epoch(self) -> None:
        self.model.fit(self.x, self.y, epochs=1, batch_size=self.batch, verbose=False)

    def stream(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.model.fit(batches, verbose=False)

    first_epoch = stream

    def open_loop(self, x: np.ndarray, y: np.ndarray) -> float:
        model, ctx = self.model, self.model.context(training=True)
        value, grad = model.loss(model.forward(x, ctx), y)
        model.backward(grad, ctx)
        model.optimizer.step(model.parameters())
        return value

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return self.model.evaluate(x, y)

    def save(self, path: Path) -> None:
        self.model.save(path)

    def load(self, path: Path) -> None:
        minidl.load(path)


class Rivals:
    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        self.generator = make_model(map(make_layer, workload.layers), workload.shape)
        self.judge = make_model(map(make_layer, workload.judge), y.shape[1:])
        self.generator.loss, self.judge.loss = minidl_layers.Fooling(self.judge), minidl_layers.Judging(self.generator)
        self.generator.optimizer, self.judge.optimizer = minidl.Adam(workload.lr), minidl.Adam(workload.lr)

    def compete(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[float, float]]:
        return [(self.judge.train_step(real, codes), self.generator.train_step(codes)) for codes, real in batches]


class Writer:
    def __init__(self, llama: Llama, x: np.ndarray, y: None) -> None:
        self.pieces, dense = llama.pieces(x), partial(minidl.Dense, bias=False)
        attention = partial(minidl.SelfAttention, kv_heads=llama.kv_heads, causal=True, rotary=llama.rotary, bias=False)
        layers = [table := minidl.Embedding(llama.tokens, llama.width)]
        for _ in range(llama.blocks):
            gated = minidl.Parallel([[dense(llama.inner), minidl.SiLU()], dense(llama.inner)], merge="multiply")
            layers.append(minidl.Residual([minidl.RMSNorm(), attention(llama.heads)]))
            layers.append(minidl.Residual([minidl.RMSNorm(), gated, dense(llama.width)]))
        model = make_model([*layers, minidl.RMSNorm(), minidl.Unembed(table)], (1,))
        self.body, self.to_logits = model[:-1], model[-1:]

    def write(self) -> np.ndarray:
        state = None
        for piece in self.pieces:
            outputs, state = self.body.advance(piece, state)
            logits = self.to_logits.predict(outputs[:, -1:])
        return logits
