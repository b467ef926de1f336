"""The layers. Each is one class, with its derivative beside its forward pass."""

from minidl.layers.activations import GELU, LeakyReLU, ReLU, Sigmoid, Softmax, Tanh
from minidl.layers.base import Layer
from minidl.layers.containers import Residual
from minidl.layers.context import Context
from minidl.layers.conv import Conv2D
from minidl.layers.dense import Dense
from minidl.layers.embedding import Embedding
from minidl.layers.noise import Dropout, RandomShift
from minidl.layers.normalization import BatchNorm, LayerNorm, Standardize
from minidl.layers.parameter import Parameter
from minidl.layers.pooling import AvgPool2D, GlobalAvgPool2D, MaxPool2D
from minidl.layers.shapes import Flatten, Reshape

__all__ = [
    "GELU", "AvgPool2D", "BatchNorm", "Context", "Conv2D", "Dense", "Dropout", "Embedding", "Flatten",
    "GlobalAvgPool2D", "Layer", "LayerNorm", "LeakyReLU", "MaxPool2D", "Parameter", "RandomShift", "ReLU", "Reshape",
    "Residual", "Sigmoid", "Softmax", "Standardize", "Tanh",
]  # fmt: skip
