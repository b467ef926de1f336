"""Two published architectures, with random weights: a prediction takes as long as with the true ones."""

from architectures import BATCH_NORM, gpt
from workloads import RELU, Layer, Workload, conv, dense


def normalized(filters: int, size: int, stride: int = 1) -> tuple[Layer, ...]:
    return conv(filters, size, stride, padding=size // 2), BATCH_NORM


def block(filters: int, stride: int = 1) -> tuple[Layer, ...]:
    inner = (*normalized(filters, 3, stride), RELU, *normalized(filters, 3))
    return ("Residual", inner, normalized(filters, 1, stride)) if stride > 1 else ("Residual", inner), RELU


def resnet18() -> tuple[Layer, ...]:
    layers = [*normalized(64, 7, stride=2), RELU, ("MaxPool2D", 3, 2, 1), *block(64), *block(64)]
    for filters in (128, 256, 512):
        layers += [*block(filters, stride=2), *block(filters)]
    return (*layers, ("GlobalAvgPool2D",), *dense(1000))


GPT2 = Workload(gpt(12, 768, 12, 1024, tokens=50_257, gelu="TanhGELU"), "any-tokens", (128,), rows=1, batch=1, goal=0)
RESNET18 = Workload(resnet18(), "any-pixels", (224, 224, 3), rows=16, batch=16, goal=0, loss="MeanSquaredError")
