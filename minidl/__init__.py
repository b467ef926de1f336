"""A deep-learning framework on NumPy whose mathematics you can read in an afternoon."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from minidl import autodiff, initializers, layers, losses, metrics, ops, optimizers
from minidl.engine.backend import backend
from minidl.engine.running import DivergenceError
from minidl.gradcheck import check_gradients
from minidl.layers import *
from minidl.losses import *
from minidl.optimizers import *
from minidl.sequential import Sequential, load
from minidl.training.callbacks import Callback, Checkpoint, EarlyStopping
from minidl.training.history import History

if TYPE_CHECKING:
    from minidl import data

__version__ = "0.3.0"
__all__ = ["Callback", "Checkpoint", "DivergenceError", "EarlyStopping", "History", "Sequential"]
__all__ += ["autodiff", "backend", "check_gradients", "data", "initializers", "load", "metrics", "ops"]
__all__ += layers.__all__
__all__ += losses.__all__
__all__ += optimizers.__all__


def __getattr__(name: str) -> ModuleType:
    """These load on first use, because of the libraries that they import."""
    if name not in ("data", "plot", "onnx", "sklearn"):
        raise AttributeError(f"module 'minidl' has no attribute {name!r}")
    return importlib.import_module(f"minidl.{name}")
