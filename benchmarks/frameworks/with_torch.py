"""PyTorch: fused optimizers, channels-last images, subnormals flushed, and batches gathered by index."""

import gzip
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from arrays import as_array
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import QUANTILE, Recipe, Workload

from frameworks.torch_layers import Sample, SparseDense, channels_first, make_chain

torch.set_flush_denormal(True)


def cross_entropy(logits: Tensor, y: Tensor, label_smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), y.flatten(), label_smoothing=label_smoothing)


def quantile(outputs: Tensor, y: Tensor) -> Tensor:
    error = y - outputs
    return torch.maximum(QUANTILE * error, (QUANTILE - 1) * error).mean()


LOSSES = {
    "CrossEntropy": cross_entropy,
    "BinaryCrossEntropy": F.binary_cross_entropy_with_logits,
    "Quantile": quantile,
    "MeanSquaredError": F.mse_loss,
    "QuadraticCost": lambda outputs, y: F.mse_loss(outputs, y, reduction="sum") / (2 * len(y)),
}
FROM_LOGITS = {"CrossEntropy": partial(torch.softmax, dim=-1), "BinaryCrossEntropy": torch.sigmoid}
EVALUATION_BATCH = 500


class Trainer:
    # One thread is the faster on tiny networks, so the worker tries both.
    settings = tuple(partial(torch.set_num_threads, count) for count in dict.fromkeys([torch.get_num_threads(), 1]))

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray, recipe: Recipe | None = None) -> None:
        torch.manual_seed(0)
        self.x, self.y, self.batch = torch.from_numpy(as_array(x)), torch.from_numpy(y), workload.batch
        self.loss, self.from_logits = LOSSES[workload.loss], FROM_LOGITS.get(workload.loss)
        sample = channels_first(self.x if ("Standardize",) in workload.layers else self.x[:2])
        self.model = make_chain(workload.logit_layers, sample)
        self.keeps_grads = isinstance(self.model[0], SparseDense)
        self.samplers = [module for module in self.model if isinstance(module, Sample)]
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
        self.optimizer.zero_grad(set_to_none=not self.keeps_grads)
        loss = self.loss(self.model(channels_first(x)), y)
        for sampler in self.samplers:
            loss = loss + sampler.loss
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

    open_loop = train_step

    def stream(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        for x, y in batches:
            self.step(torch.from_numpy(x), torch.from_numpy(y))

    first_epoch = stream

    def predict(self, x: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            outputs = self.model(channels_first(torch.from_numpy(as_array(x))))
            return (self.from_logits(outputs) if self.from_logits else outputs).numpy()

    def evaluate(self, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
        with torch.inference_mode():
            batches, labels = channels_first(torch.from_numpy(x)).split(EVALUATION_BATCH), torch.from_numpy(y)
            logits = torch.cat([self.model(batch) for batch in batches])
            correct = (logits.argmax(dim=1) == labels).sum().item()
            return {"loss": self.loss(logits, labels).item(), "accuracy": correct / len(y)}

    def flops_per_row(self) -> float:
        """Of the products in a step, as they are written. The counter cannot see into fused LSTMs or attention."""
        from torch.utils.flop_counter import FlopCounterMode  # here, as a whole process would pay for the import

        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
            with FlopCounterMode(display=False) as counter:
                self.model(channels_first(self.x[:1])).sum().backward()
            return counter.get_total_flops()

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


class Rivals:
    settings = Trainer.settings

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        self.generator = make_chain(workload.layers, torch.from_numpy(x[:2]))
        self.judge = make_chain(workload.judge, torch.from_numpy(y[:2]))
        self.fooling, self.judging = (
            torch.optim.Adam(model.parameters(), workload.lr, fused=True) for model in (self.generator, self.judge)
        )

    def compete(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[float, float]]:
        losses, signs = [], torch.tensor([-1.0, 1.0]).repeat_interleave(len(batches[0][0]))[:, None]
        for codes, real in batches:
            drawn = self.generator(torch.from_numpy(codes))  # once, for both steps
            scores = self.judge(torch.cat([torch.from_numpy(real), drawn.detach()]))
            judged = descend(self.judging, 2 * F.softplus(signs * scores).mean())
            losses.append((judged, descend(self.fooling, F.softplus(-self.judge(drawn)).mean())))
        return losses


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
    """A step that finds the gradients of this optimizer's parameters alone."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    return loss.item()
