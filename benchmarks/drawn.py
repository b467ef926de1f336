"""Held-out workloads whose shapes are drawn from a seed. Never tune minidl on them."""

from random import Random
from typing import Any

import changing
from architectures import conv1d, gpt, resnet
from workloads import IMAGE, RELU, SOFTMAX, TANH, Layer, Llama, Workload, conv_pool, dense

SEED = 0


def batched(rng: Random, layers: tuple[Layer, ...], *data: Any, steps: int, **settings: Any) -> Workload:
    batch = rng.randrange(16, 65, 8)
    return Workload(layers, *data, rows=steps * batch, batch=batch, **settings)


def transformer(rng: Random) -> Workload:
    heads, length = rng.randint(2, 4), rng.randint(8, 32)
    layers = gpt(rng.randint(1, 3), heads * rng.randrange(8, 25, 4), heads, length)
    return batched(rng, layers, "shakespeare", (length,), steps=20, goal=3.5)


def recurrent(rng: Random) -> Workload:
    layers = (rng.choice(["GRU", "LSTM"]), rng.randint(16, 96), False), *dense(rng.randint(4, 10)), SOFTMAX
    return batched(rng, layers, "signals", (rng.randint(20, 80), rng.randint(4, 16)), steps=40, goal=1.2)


def convolution_1d(rng: Random) -> Workload:
    layers = conv1d(rng.randint(12, 48), rng.randint(24, 80), rng.choice([3, 5, 7]), classes=rng.randint(4, 10))
    return batched(rng, layers, "signals", (rng.randint(60, 200), rng.randint(4, 16)), steps=50, goal=1.0)


def residual(rng: Random) -> Workload:
    filters = rng.randint(6, 14)
    layers = resnet(*(filters * 2**stage for stage in range(rng.randint(2, 3))))
    return batched(rng, layers, "halved-fashion", (14, 14, 1), steps=40, goal=2.0)


def own_layers(rng: Random) -> Workload:
    hidden = [rng.randrange(24, 161, 2) for _ in range(rng.randint(2, 4))]
    layers = dense(*hidden, 1, between=(rng.choice(["Mish", "Softsign", "GLU"]),))
    return batched(rng, layers, "random", (rng.randint(8, 64),), steps=400, goal=0.08, loss="Quantile")


def dense_layers(rng: Random) -> Workload:
    hidden = [rng.randint(32, 400) for _ in range(rng.randint(1, 4))]
    layers = *dense(*hidden, rng.randint(4, 20), between=rng.choice([RELU, TANH])), SOFTMAX
    return batched(rng, layers, "random", (rng.randint(16, 300),), steps=200, goal=1.0)


def convolutional(rng: Random) -> Workload:
    body = conv_pool(rng.randint(6, 24), rng.randint(12, 48), size=rng.choice([3, 5]))
    return batched(rng, (*body, *dense(rng.randint(32, 128), 10), SOFTMAX), "fashion", IMAGE, steps=50, goal=1.2)


FAMILIES = {
    "transformer": transformer,
    "recurrent": recurrent,
    "conv1d": convolution_1d,
    "residual": residual,
    "own": own_layers,
    "dense": dense_layers,
    "conv2d": convolutional,
}
DRAWN = {f"{name}-{each}": draw(Random(f"{SEED} {name} {each}")) for name, draw in FAMILIES.items() for each in "ab"}


def texts(rng: Random, body: tuple[Layer, ...], longest: int) -> Workload:
    classes, steps, batch = rng.randint(2, 8), rng.randint(50, 80), rng.randrange(16, 41, 4)
    return changing.texts(body, classes, steps, batch, rng.randint(4, 24), longest)


def lengths_lstm(rng: Random) -> Workload:
    body = changing.lstm(rng.randint(1_000, 5_000), rng.randint(32, 96), rng.randint(40, 96))
    return texts(rng, body, longest=rng.randint(70, 160))


def lengths_encoder(rng: Random) -> Workload:
    heads, longest = rng.randint(2, 5), rng.randint(70, 140)
    width = heads * rng.randrange(12, 25, 4)
    return texts(rng, changing.encoder(rng.randint(1_000, 5_000), width, heads, rng.randint(1, 3), longest), longest)


def gan(rng: Random) -> Workload:
    hidden = tuple(rng.randint(32, 112) for _ in range(rng.randint(2, 3)))
    return changing.gan(rng.randint(4, 24), hidden, rng.randint(2, 8), steps=500, batch=rng.randrange(32, 97, 8))


def mobile(rng: Random) -> Workload:
    stem = rng.randrange(16, 41, 4)
    blocks = [(stem * rng.randint(2, 4), 1 + block % 2) for block in range(rng.randint(2, 4))]
    return changing.mobile(rng.randint(24, 44), stem, blocks, rng.randint(4, 12), 30, rng.randrange(32, 81, 8))


def sparse(rng: Random) -> Workload:
    sizes = rng.randint(20_000, 100_000), rng.randint(20, 100), rng.randint(16, 64), rng.randint(2, 8)
    return changing.sparse(*sizes, steps=40, batch=rng.randrange(64, 257, 16))


def write(rng: Random) -> Llama:
    kv_heads = rng.randint(2, 3)
    heads = kv_heads * rng.randint(2, 4)
    width = heads * rng.randrange(40, 65, 8)
    sizes = rng.randint(16_000, 50_000), width, rng.randrange(2 * width, 4 * width, 8), rng.randint(8, 24)
    return Llama(*sizes, heads, kv_heads, prompt=rng.randint(16, 64), calls=rng.randint(40, 80))


TWINS = dict(zip(changing.CHANGING, (lengths_lstm, lengths_encoder, gan, mobile, sparse, write), strict=True))
CHANGING_DRAWN = {f"{name}-twin": draw(Random(f"{SEED} {name}")) for name, draw in TWINS.items()}
