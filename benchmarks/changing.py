"""Jobs that do not stand still: many lengths, steps driven from Python, depthwise filters, sparse rows and writing."""

import math
from random import Random
from typing import Any

from architectures import BATCH_NORM, LAYER_NORM
from workloads import RELU, SOFTMAX, Layer, Llama, Workload, dense


def classifier(body: tuple, classes: int, data: str, shape: tuple, steps: int, batch: int, **more: Any) -> Workload:
    """It has learned if its loss is a tenth under that of guessing."""
    layers, goal = (*body, *dense(classes), SOFTMAX), 0.9 * math.log(classes)
    return Workload(layers, data, shape, steps * batch, batch, goal, **more)


def texts(body: tuple[Layer, ...], classes: int, steps: int, batch: int, shortest: int, longest: int) -> Workload:
    lengths = tuple(Random(0).choices(range(shortest, longest + 1), k=steps))
    return classifier(body, classes, "texts", (longest,), steps, batch, method="first_epoch", lengths=lengths)


def lstm(tokens: int, width: int, units: int) -> tuple[Layer, ...]:
    return ("Embedding", tokens, width), ("LSTM", units, False)


def encoder(tokens: int, width: int, heads: int, blocks: int, longest: int) -> tuple[Layer, ...]:
    attend = ("Residual", (LAYER_NORM, ("TwoWayAttention", heads)))
    mix = ("Residual", (LAYER_NORM, *dense(4 * width, width, between=("GELU",))))
    return ("Embedding", tokens, width), ("PositionEmbedding", longest), *(attend, mix) * blocks, ("GlobalAvgPool1D",)


def gan(code: int, hidden: tuple[int, ...], features: int, steps: int, batch: int) -> Workload:
    generator, judge = dense(*hidden, features), dense(*hidden, 1)
    return Workload(generator, "codes", (code,), steps * batch, batch, 0, "Rivalry", method="compete", judge=judge)


def mobile(side: int, stem: int, blocks: list[tuple[int, int]], classes: int, steps: int, batch: int) -> Workload:
    """Each block is its filters and its stride."""
    layers, channels = [("UnbiasedConv2D", stem, 3, 2, 1), BATCH_NORM, RELU], stem
    for filters, stride in blocks:
        layers += [("UnbiasedConv2D", channels, 3, stride, channels), BATCH_NORM, RELU]
        layers += [("UnbiasedConv2D", filters, 1, 1, 1), BATCH_NORM, RELU]
        channels = filters
    return classifier((*layers, ("GlobalAvgPool2D",)), classes, "signals", (side, side, 3), steps, batch)


def sparse(columns: int, filled: int, units: int, classes: int, steps: int, batch: int) -> Workload:
    body = ("SparseDense", columns, units), RELU
    return classifier(body, classes, "sparse", (columns,), steps, batch, filled=filled)


CHANGING = {
    "lengths-lstm": texts(lstm(2_000, 64, 64), classes=4, steps=60, batch=32, shortest=10, longest=120),
    "lengths-encoder": texts(encoder(2_000, 64, 4, 2, 120), classes=4, steps=60, batch=16, shortest=10, longest=120),
    "gan": gan(code=8, hidden=(64, 64), features=2, steps=500, batch=64),
    "mobile": mobile(side=32, stem=32, blocks=[(64, 1), (128, 2), (128, 1)], classes=10, steps=30, batch=64),
    "sparse": sparse(columns=50_000, filled=50, units=32, classes=4, steps=40, batch=128),
    "write": Llama(tokens=49_152, width=576, inner=1_536, blocks=30, heads=9, kv_heads=3, prompt=32, calls=64),
}

# One step on one long sequence. What it learns is to give that row's class.
ATTENTION = classifier((("SelfAttention", 4), ("GlobalAvgPool1D",)), 4, "signals", (8_192, 64), steps=1, batch=1)
