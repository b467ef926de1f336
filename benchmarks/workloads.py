"""What is timed, written once as data that every framework builds from."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

# A layer is its class name, in minidl or frameworks/minidl_layers.py, and its arguments. Conv2D's are filters, kernel
# size, stride and padding; a recurrent layer's are units and whether to return sequences. SelfAttention is causal.
# UnbiasedConv2D's are filters, size, stride and groups, and it is padded. SparseDense's are columns and units.
# "GELU" is each framework's default form of it, and "TanhGELU" the one that GPT-2 and minidl have.
Layer = tuple[Any, ...]

RELU, SIGMOID, TANH, SOFTMAX = ("ReLU",), ("Sigmoid",), ("Tanh",), ("Softmax",)
FLATTEN, POOL = ("Flatten",), ("MaxPool2D", 2)
QUANTILE = 0.9  # the one that the loss "Quantile" estimates


@dataclass(frozen=True)
class Workload:
    """A network, how to train it, and the loss that it must be under after two epochs."""

    layers: tuple[Layer, ...]
    data: str  # a name that arrays.training_data knows
    shape: tuple[int, ...]  # of one row
    rows: int
    batch: int
    goal: float
    loss: str = "CrossEntropy"
    optimizer: str = "Adam"
    lr: float = 1e-3
    momentum: float = 0.0
    method: str = "epoch"  # of the trainer
    lengths: tuple[int, ...] = ()  # of each batch, if they differ
    filled: int = 0  # how many columns of a sparse row are not zero
    judge: tuple[Layer, ...] = ()  # the network that this one is trained to fool

    @property
    def outputs(self) -> int:
        return next(layer[1] for layer in reversed(self.layers) if layer[0] == "Dense")

    @property
    def logit_layers(self) -> tuple[Layer, ...]:
        """The layers without a final softmax or sigmoid, for frameworks whose cross-entropy includes it."""
        return self.layers[:-1] if self.loss.endswith("CrossEntropy") else self.layers


@dataclass(frozen=True)
class Llama:
    """A language model that reads a prompt, and then one token in each of so many calls."""

    tokens: int
    width: int
    inner: int
    blocks: int
    heads: int
    kv_heads: int
    prompt: int
    calls: int

    method, data, rotary = "write", "one-text", 100_000.0

    def pieces(self, x: np.ndarray) -> list[np.ndarray]:
        return np.split(x, range(self.prompt, self.prompt + self.calls), axis=1)


@dataclass(frozen=True)
class Recipe:
    """A whole MNIST run: AdamW on a one-cycle schedule that peaks at the workload's rate."""

    workload: Workload
    epochs: int
    label_smoothing: float = 0.1


def dense(*units: int, between: Layer = RELU) -> tuple[Layer, ...]:
    return tuple(chain.from_iterable((("Dense", count), between) for count in units))[:-1]


def conv(filters: int, size: int, stride: int = 1, padding: str | int = "valid") -> Layer:
    return ("Conv2D", filters, size, stride, padding)


def conv_pool(*filters: int, size: int) -> tuple[Layer, ...]:
    """Pooling and ReLU commute, so every framework is given the cheaper order."""
    return (*chain.from_iterable((conv(count, size), POOL, RELU) for count in filters), FLATTEN)


FLAT, IMAGE = (784,), (28, 28, 1)

SIGMOID_NET = Workload(
    (*dense(30, 10, between=SIGMOID), SIGMOID), "mnist", FLAT, rows=60_000, batch=1000, goal=0.2,
    loss="QuadraticCost", optimizer="SGD", lr=3.0,
)  # fmt: skip

MAIN = {
    "sigmoid-b1000": SIGMOID_NET,
    "sigmoid-b10": replace(SIGMOID_NET, rows=20_000, batch=10, goal=0.08),
    "fullbatch": Workload(
        (*dense(784, 10, between=SIGMOID), SOFTMAX), "mnist", FLAT, rows=60_000, batch=60_000, goal=2.33,
        optimizer="SGD", lr=0.05,
    ),
    "relu-adam": Workload((*dense(256, 128, 10), SOFTMAX), "mnist", FLAT, rows=59_904, batch=128, goal=0.12),
    "table": Workload(
        dense(64, 64, 1), "random", (20,), rows=32_000, batch=32, goal=0.05, loss="MeanSquaredError"
    ),
    "lenet": Workload(
        (*conv_pool(6, 16, size=5), *dense(120, 84, 10), SOFTMAX), "mnist", IMAGE, rows=12_800, batch=128,
        goal=0.25,
    ),
    "cnn32": Workload(
        (*conv_pool(32, 64, size=3), *dense(10), SOFTMAX), "mnist", IMAGE, rows=6_400, batch=128, goal=0.35
    ),
}  # fmt: skip

LATE_EPOCH = 15  # long enough for the moments of unused weights to decay into subnormal numbers

RECIPES = {
    "dense": Recipe(replace(MAIN["relu-adam"], rows=60_000, optimizer="AdamW", lr=5e-3), epochs=4),
    "convolutional": Recipe(
        replace(
            MAIN["lenet"],
            layers=(*conv_pool(16, 32, size=5), *dense(128, 10), SOFTMAX),
            rows=60_000,
            optimizer="AdamW",
            lr=2e-2,
        ),
        epochs=1,
    ),
}


def layer_workloads(width: int, image: tuple[int, int, int], batch: int) -> dict[str, Workload]:
    """One model for each layer, with as little around the layer as lets it learn."""

    def regression(*layers: Layer, data: str = "random") -> Workload:
        return Workload((*layers, ("Dense", 1)), data, (8,), 40 * batch, batch, 0.5, "MeanSquaredError", lr=lr)

    def digits(*layers: Layer) -> Workload:
        return Workload((*layers, ("Dense", 10), SOFTMAX), "mnist", IMAGE, 40 * batch, batch, goal=1.6)

    lr = 1 / width
    to_image = ("Dense", image[0] * image[1] * image[2]), ("Reshape", image)
    on_rows = [RELU, SIGMOID, TANH, ("LeakyReLU",), ("GELU",)]
    on_rows += [("Dropout", 0.2), ("BatchNorm",), ("LayerNorm",), ("Residual", (RELU,))]
    on_images = [POOL, ("AvgPool2D", 2), ("GlobalAvgPool2D",)]
    return {
        **{layer[0]: regression(("Dense", width), layer) for layer in on_rows},
        "Softmax": replace(regression(("Dense", width), SOFTMAX), lr=0.03),
        **{layer[0]: regression(*to_image, layer, FLATTEN) for layer in on_images},
        "Reshape, Flatten": regression(*to_image, FLATTEN),
        "Embedding": regression(("Embedding", 100, width // 4), FLATTEN, data="tokens"),
        "Standardize": digits(FLATTEN, ("Standardize",)),
        "RandomShift": digits(("RandomShift", 2), FLATTEN),
    }


LAYERS = layer_workloads(width=1024, image=(16, 16, 16), batch=256)

# The models on which the other methods are timed, and whose rows are read from IDX files.
METHODS = {
    "small": replace(MAIN["relu-adam"], layers=(*dense(30, 10), SOFTMAX), rows=1_000, batch=32),
    "large": replace(MAIN["relu-adam"], layers=(*dense(1024, 512, 10), SOFTMAX), rows=10_000, batch=512),
}

STREAMED = 10  # batches

MAPPED, MAPPED_ROWS = replace(MAIN["table"], batch=256), (60_000, 600_000)

EXAMPLES = {
    "network 1": "mnist_mlp.py --recipe published",
    "network 2": "mnist_softmax.py --recipe published --epochs 3",
}
