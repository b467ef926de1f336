"""PyTorch: fused optimizers, channels-last images, subnormals flushed, and batches gathered by index."""

import gzip
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from arrays import initial_weight
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import Layer, Recipe, Workload

torch.set_flush_denormal(True)

LOSSES = {
    "CrossEntropy": F.cross_entropy,
    "MeanSquaredError": F.mse_loss,
    "QuadraticCost": lambda outputs, y: F.mse_loss(outputs, y, reduction="sum") / (2 * len(y)),
}
EVALUATION_BATCH = 500


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class RandomShift(nn.Module):
    """Moves each image by its own offset, as one gather from the padded batch."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.pixels = pixels

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        windows = F.pad(x, [self.pixels] * 4).unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)
        top, left = torch.randint(2 * self.pixels + 1, (2, len(x)))
        return windows[torch.arange(len(x)), :, top, left]


def channels_first(x: Tensor) -> Tensor:
    """PyTorch's order of axes, as a view that leaves the memory channels-last."""
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def initialized(module: nn.Module, weight: np.ndarray) -> nn.Module:
    module.weight.data = torch.from_numpy(np.ascontiguousarray(weight))
    if hasattr(module, "bias"):
        nn.init.zeros_(module.bias)
    return module


def make_layer(layer: Layer, sample: Tensor) -> nn.Module:
    """The module for a layer that receives rows like `sample`."""
    width = sample.shape[1]
    match layer:
        case ("Dense", units):
            return initialized(nn.Linear(width, units), initial_weight(width, units).T)
        case ("Conv2D", filters, size, stride, padding):
            kernel = initial_weight(size, size, width, filters).transpose(3, 2, 0, 1)
            return initialized(nn.Conv2d(width, filters, size, stride, padding), kernel)
        case ("Embedding", count, size):
            return initialized(nn.Embedding(count, size), initial_weight(count, size))
        case ("MaxPool2D" | "AvgPool2D" as name, size):
            return getattr(nn, name.replace("2D", "2d"))(size)
        case ("GlobalAvgPool2D",):
            return nn.AdaptiveAvgPool2d(1)
        case ("Flatten",):
            return Apply(lambda x: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1))
        case ("Reshape", shape):
            return Apply(lambda x: channels_first(x.view(-1, *shape)))
        case ("ReLU",):
            return nn.ReLU(inplace=True)
        case ("Softmax",):
            return nn.Softmax(dim=1)
        case ("BatchNorm",):
            return nn.BatchNorm1d(width)
        case ("LayerNorm",):
            return nn.LayerNorm(width)
        case ("Residual", (("ReLU",),)):
            return Apply(lambda x: x + x.relu())
        case ("Standardize",):
            mean, spread = sample.mean(dim=0), sample.std(dim=0)
            scale = torch.where(spread > 0, 1 / spread, 1)
            return Apply(lambda x: (x - mean).mul_(scale))
        case ("RandomShift", pixels):
            return RandomShift(pixels)
    return getattr(nn, layer[0])(*layer[1:])


class Trainer:
    # One thread is the faster on tiny networks, so the worker tries both.
    settings = tuple(partial(torch.set_num_threads, count) for count in {1, torch.get_num_threads()})

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray, recipe: Recipe | None = None) -> None:
        torch.manual_seed(0)
        self.x, self.y, self.batch = torch.from_numpy(x), torch.from_numpy(y), workload.batch
        self.loss, self.classifies = LOSSES[workload.loss], workload.loss == "CrossEntropy"
        self.model = nn.Sequential()
        sample = channels_first(self.x if ("Standardize",) in workload.layers else self.x[:2])
        for layer in workload.logit_layers:
            self.model.append(make_layer(layer, sample))
            sample = self.model[-1](sample).detach()
        parameters = self.model.to(memory_format=torch.channels_last).parameters()

        self.schedule = None
        if recipe:
            self.loss = partial(self.loss, label_smoothing=recipe.label_smoothing)
            self.optimizer = torch.optim.AdamW(parameters, fused=True)
            steps = recipe.epochs * math.ceil(len(x) / self.batch)
            self.schedule = torch.optim.lr_scheduler.OneCycleLR(
                self.optimizer, workload.lr, steps, cycle_momentum=False
            )
        else:
            settings = {"momentum": workload.momentum} if workload.optimizer == "SGD" else {}
            self.optimizer = getattr(torch.optim, workload.optimizer)(parameters, workload.lr, fused=True, **settings)

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(self.model(channels_first(x)), y)
        loss.backward()
        self.optimizer.step()
        if self.schedule:
            self.schedule.step()
        return loss

    def epoch(self) -> None:
        self.model.train()
        if self.batch >= len(self.x):
            self.step(self.x, self.y)
        else:
            for rows in torch.randperm(len(self.x)).split(self.batch):
                self.step(self.x.index_select(0, rows), self.y.index_select(0, rows))
        self.model.eval()

    def train_step(self, x: np.ndarray, y: np.ndarray) -> float:
        return self.step(torch.from_numpy(x), torch.from_numpy(y)).item()

    def predict(self, x: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            outputs = self.model(channels_first(torch.from_numpy(x)))
            return (outputs.softmax(dim=1) if self.classifies else outputs).numpy()

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
        with torch.inference_mode():
            batches, labels = channels_first(torch.from_numpy(x)).split(EVALUATION_BATCH), torch.from_numpy(y)
            logits = torch.cat([self.model(batch) for batch in batches])
            correct = (logits.argmax(dim=1) == labels).sum().item()
            return {"loss": self.loss(logits, labels).item(), "accuracy": correct / len(y)}

    def save(self, path: Path) -> None:
        torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, path)

    def load(self, path: Path) -> None:
        saved = torch.load(path)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])

    @staticmethod
    def read_mnist(folder: Path) -> list[tuple[np.ndarray, np.ndarray]]:
        """The leanest ordinary reader: no torchvision, no checks, and one float32 array of pixels."""

        def read(name: str, header: int) -> np.ndarray:
            return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8)[header:]

        return [
            (
                np.divide(read(f"{part}-images-idx3", 16), 255, dtype=np.float32).reshape(-1, 28, 28, 1),
                read(f"{part}-labels-idx1", 8).astype(np.int64),
            )
            for part in ("train", "t10k")
        ]
