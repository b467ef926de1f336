"""The layers. Each is one class, with its derivative beside its forward pass."""

from minidl.layers.activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from minidl.layers.attention import CrossAttention, SelfAttention
from minidl.layers.base import Layer
from minidl.layers.branches import Parallel, Residual
from minidl.layers.context import Context
from minidl.layers.conv import Conv1D, Conv2D, ConvTranspose2D
from minidl.layers.dense import Dense
from minidl.layers.embedding import Embedding, PositionEmbedding, Unembed
from minidl.layers.noise import Dropout, RandomFlip, RandomShift
from minidl.layers.normalization import BatchNorm, LayerNorm, RMSNorm, Standardize
from minidl.layers.parameter import Parameter
from minidl.layers.pooling import AvgPool2D, GlobalAvgPool1D, GlobalAvgPool2D, MaxPool1D, MaxPool2D, Upsample2D
from minidl.layers.recurrent import GRU, LSTM, RNN
from minidl.layers.shapes import Flatten, Reshape, Select

__all__ = [
    "GELU", "GRU", "LSTM", "RNN", "AvgPool2D", "BatchNorm", "Context", "Conv1D", "Conv2D", "ConvTranspose2D",
    "CrossAttention", "Dense", "Dropout", "Embedding", "Flatten", "GlobalAvgPool1D", "GlobalAvgPool2D", "Layer",
    "LayerNorm", "LeakyReLU", "MaxPool1D", "MaxPool2D", "Parallel", "Parameter", "PositionEmbedding", "RMSNorm",
    "RandomFlip", "RandomShift", "ReLU", "Reshape", "Residual", "Select", "SelfAttention", "SiLU", "Sigmoid", "Softmax",
    "Standardize", "Tanh", "Unembed", "Upsample2D",
]  # fmt: skip
