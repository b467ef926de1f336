"""Each layer as a PyTorch module, with the shared initial weights."""

from collections.abc import Callable

import numpy as np
import torch
from arrays import initial_weight
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import Layer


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


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ProjectedResidual(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x) + self[1](x)


class PositionEmbedding(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.from_numpy(initial_weight(length, width)))

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.weight if x.shape[1] == len(self.weight) else self.weight[: x.shape[1]])


class SelfAttention(nn.Module):
    def __init__(self, heads: int, width: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.project, self.output = linear(width, 3 * width), linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.project(x).chunk(3, dim=2))
        return self.output(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))


class SparseDense(nn.Module):
    """Takes rows as `arrays.as_array` lays them out. Adding a sparse gradient to a kept dense one is fastest."""

    def __init__(self, columns: int, units: int) -> None:
        super().__init__()
        self.bag = initialized(nn.EmbeddingBag(columns, units, mode="sum", sparse=True), initial_weight(columns, units))
        self.bag.weight.grad = torch.zeros(columns, units)
        self.bias = nn.Parameter(torch.zeros(units))

    def forward(self, x: Tensor) -> Tensor:
        return self.bag(x[:, 0].long(), per_sample_weights=x[:, 1]) + self.bias


class Recurrent(nn.Module):
    def __init__(self, name: str, units: int, return_sequences: bool, width: int) -> None:
        super().__init__()
        self.cell, self.return_sequences = getattr(nn, name)(width, units, batch_first=True), return_sequences
        order = [1, 0, 2] if name == "GRU" else [0, 1, 2, 3]  # PyTorch's GRU has its reset gate first
        for weight in (self.cell.weight_ih_l0, self.cell.weight_hh_l0):
            blocks = torch.from_numpy(initial_weight(*weight.T.shape)).T.split(units)
            weight.data.copy_(torch.cat([blocks[index] for index in order]))
        nn.init.zeros_(self.cell.bias_ih_l0)
        nn.init.zeros_(self.cell.bias_hh_l0)
        if name == "LSTM":  # elsewhere it has one bias, in which the forget gate starts open
            self.cell.bias_hh_l0.requires_grad = False
            self.cell.bias_ih_l0.data[units : 2 * units] = 1

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.cell(x)[0]
        return outputs if self.return_sequences else outputs[:, -1]


class Sample(nn.Module):
    """The middle of a variational autoencoder. The trainer adds its `loss`."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        mean, log_var = x.chunk(2, dim=1)
        self.loss = (mean**2 + log_var.exp() - 1 - log_var).sum() * (self.weight / 2 / len(x))
        return mean + (log_var / 2).exp() * torch.randn_like(mean)


def channels_first(x: Tensor) -> Tensor:
    """PyTorch's order of axes, as a view that leaves the memory channels-last."""
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def initialized(module: nn.Module, weight: np.ndarray) -> nn.Module:
    module.weight.data = torch.from_numpy(np.ascontiguousarray(weight))
    if getattr(module, "bias", None) is not None:
        nn.init.zeros_(module.bias)
    return module


def linear(width: int, units: int) -> nn.Module:
    return initialized(nn.Linear(width, units), initial_weight(width, units).T)


def make_layer(layer: Layer, sample: Tensor) -> nn.Module:
    """The module for a layer that receives rows like `sample`."""
    width = sample.shape[1 if sample.ndim == 4 else -1]
    match layer:
        case ("Dense", units):
            return linear(width, units)
        case ("Conv1D", filters, size):
            # Channels-last images one pixel high are faster than nn.Conv1d.
            kernel = initial_weight(size, width, filters).T[:, :, None]
            as_images = Apply(lambda x: channels_first(x[:, None]) if x.ndim == 3 else x)
            return nn.Sequential(as_images, initialized(nn.Conv2d(width, filters, (1, size)), kernel))
        case ("MaxPool1D", size):
            return nn.MaxPool2d((1, size))
        case ("PositionEmbedding", length):
            return PositionEmbedding(length, width)
        case ("SelfAttention" | "TwoWayAttention" as name, heads):
            return SelfAttention(heads, width, causal=name == "SelfAttention")
        case ("SparseDense", columns, units):
            return SparseDense(columns, units)
        case ("LSTM" | "GRU", _, _):
            return Recurrent(*layer, width)
        case ("Sample", weight):
            return Sample(weight)
        case ("Conv2D", filters, size, stride, padding):
            kernel = initial_weight(size, size, width, filters).transpose(3, 2, 0, 1)
            return initialized(nn.Conv2d(width, filters, size, stride, padding), kernel)
        case ("UnbiasedConv2D", filters, size, stride, groups):
            kernel = initial_weight(size, size, width // groups, filters).transpose(3, 2, 0, 1)
            return initialized(nn.Conv2d(width, filters, size, stride, size // 2, groups=groups, bias=False), kernel)
        case ("Embedding", count, size):
            return initialized(nn.Embedding(count, size), initial_weight(count, size))
        case ("MaxPool2D" | "AvgPool2D" as name, *window):
            return getattr(nn, name.replace("2D", "2d"))(*window)
        case ("TanhGELU",):
            return nn.GELU("tanh")
        case ("GlobalAvgPool1D",) if sample.ndim == 3:
            return Apply(lambda x: x.mean(dim=1))
        case ("GlobalAvgPool1D" | "GlobalAvgPool2D",):
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case ("Flatten",):
            return Apply(lambda x: (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1))
        case ("Reshape", shape):
            return Apply(lambda x: channels_first(x.view(-1, *shape)))
        case ("ReLU",):
            return nn.ReLU(inplace=True)
        case ("Softmax",):
            return nn.Softmax(dim=1)
        case ("BatchNorm",):
            return nn.BatchNorm2d(width) if sample.ndim == 4 else nn.BatchNorm1d(width)
        case ("LayerNorm",):
            return nn.LayerNorm(width)
        case ("Residual", (("ReLU",),)):  # in place, it would overwrite the input
            return Apply(lambda x: x + x.relu())
        case ("Residual", inner):
            return Residual(*make_chain(inner, sample))
        case ("Residual", *paths):
            return ProjectedResidual(make_chain(path, sample) for path in paths)
        case ("Standardize",):
            mean, spread = sample.mean(dim=0), sample.std(dim=0)
            scale = torch.where(spread > 0, 1 / spread, 1)
            return Apply(lambda x: (x - mean).mul_(scale))
        case ("RandomShift", pixels):
            return RandomShift(pixels)
    return getattr(nn, layer[0])(*layer[1:])


def make_chain(layers: tuple[Layer, ...], sample: Tensor) -> nn.Sequential:
    chain = nn.Sequential()
    for layer in layers:
        chain.append(make_layer(layer, sample).eval())  # so that the sample leaves no statistics
        sample = chain[-1](sample).detach()
    return chain
