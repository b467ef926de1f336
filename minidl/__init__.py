"""A deep-learning framework on NumPy that you can read in an afternoon."""

from minidl import data, initializers, metrics
from minidl.callbacks import Callback, Checkpoint, EarlyStopping
from minidl.gradcheck import check_gradients
from minidl.history import History
from minidl.layers import (
    GELU,
    AvgPool2D,
    BatchNorm,
    Context,
    Conv2D,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAvgPool2D,
    Layer,
    LayerNorm,
    LeakyReLU,
    MaxPool2D,
    Parameter,
    RandomShift,
    ReLU,
    Reshape,
    Residual,
    Sigmoid,
    Softmax,
    Standardize,
    Tanh,
)
from minidl.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    Huber,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
    QuadraticCost,
)
from minidl.ops import backend
from minidl.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from minidl.saving import load
from minidl.schedules import CosineDecay, OneCycle, Schedule, StepDecay
from minidl.sequential import Sequential
from minidl.training import DivergenceError

__version__ = "0.2.0"
__all__ = [
    "GELU",
    "SGD",
    "Adam",
    "AdamW",
    "AvgPool2D",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Callback",
    "Checkpoint",
    "Context",
    "Conv2D",
    "CosineDecay",
    "CrossEntropy",
    "Dense",
    "DivergenceError",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Flatten",
    "GlobalAvgPool2D",
    "History",
    "Huber",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "MaxPool2D",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "OneCycle",
    "Optimizer",
    "Parameter",
    "QuadraticCost",
    "RMSprop",
    "RandomShift",
    "ReLU",
    "Reshape",
    "Residual",
    "Schedule",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "StepDecay",
    "Tanh",
    "backend",
    "check_gradients",
    "data",
    "initializers",
    "load",
    "metrics",
]
