"""Transformers, recurrent and residual networks, and layers that a user writes."""

from workloads import FLAT, IMAGE, RELU, SIGMOID, SOFTMAX, Layer, Workload, conv, dense

CHARACTERS = 65  # in Tiny Shakespeare
BATCH_NORM, LAYER_NORM = ("BatchNorm",), ("LayerNorm",)


def gpt(
    blocks: int, width: int, heads: int, length: int, tokens: int = CHARACTERS, gelu: str = "GELU"
) -> tuple[Layer, ...]:
    attend = ("Residual", (LAYER_NORM, ("SelfAttention", heads)))
    mix = ("Residual", (LAYER_NORM, *dense(4 * width, width, between=(gelu,))))
    embed = ("Embedding", tokens, width), ("PositionEmbedding", length)
    return (*embed, *(attend, mix) * blocks, LAYER_NORM, *dense(tokens), SOFTMAX)


def conv1d(first: int, second: int, size: int, classes: int) -> tuple[Layer, ...]:
    body = ("Conv1D", first, size), RELU, ("MaxPool1D", 2), ("Conv1D", second, size), RELU
    return (*body, ("GlobalAvgPool1D",), *dense(classes), SOFTMAX)


def resnet(*stages: int) -> tuple[Layer, ...]:
    layers: list[Layer] = []
    for filters in stages:
        normalized = conv(filters, 3, padding=1), BATCH_NORM
        layers += [conv(filters, 3, stride=2 if layers else 1, padding=1), BATCH_NORM, RELU]
        layers += [("Residual", (*normalized, RELU, *normalized)), RELU]
    return (*layers, ("GlobalAvgPool2D",), *dense(10), SOFTMAX)


ARCHITECTURES = {
    "gpt": Workload(gpt(4, 128, 4, 64), "shakespeare", (64,), rows=480, batch=12, goal=2.9),
    "gpt-tiny": Workload(gpt(2, 64, 4, 16), "shakespeare", (16,), rows=3_200, batch=32, goal=2.7),
    "lstm": Workload(
        (("Embedding", CHARACTERS, 32), ("LSTM", 128, True), *dense(CHARACTERS), SOFTMAX), "shakespeare", (64,),
        rows=1_280, batch=32, goal=3.4,
    ),
    "gru": Workload((("GRU", 32, False), *dense(6), SOFTMAX), "signals", (100, 9), rows=1_920, batch=32, goal=1.2),
    "conv1d": Workload(conv1d(32, 64, 5, classes=6), "signals", (128, 9), rows=3_840, batch=64, goal=0.5),
    "resnet": Workload(resnet(16, 32, 64), "fashion", IMAGE, rows=3_200, batch=64, goal=1.5),
    # The loss is a mean over the pixels, so the divergence that Sample adds is shared among them too.
    "vae": Workload(
        (*dense(400, 40), ("Sample", 1 / 784), *dense(400, 784), SIGMOID), "mnist-to-itself", FLAT,
        rows=12_800, batch=128, goal=0.22, loss="BinaryCrossEntropy",
    ),
    "own": Workload(
        dense(64, 64, 1, between=("SiLU",)), "random", (20,), rows=32_000, batch=32, goal=0.08, loss="Quantile"
    ),
}  # fmt: skip

RECORDED = ("relu-adam", "gpt", "lstm", "resnet")  # the workloads whose first step is timed
