"""A deep-learning framework on NumPy whose mathematics you can read in an afternoon."""

from minidl import data, initializers, layers, losses, metrics, optimizers
from minidl.engine.backend import backend
from minidl.engine.model import DivergenceError
from minidl.gradcheck import check_gradients
from minidl.layers import *
from minidl.losses import *
from minidl.optimizers import *
from minidl.sequential import Sequential, load
from minidl.training.callbacks import Callback, Checkpoint, EarlyStopping
from minidl.training.history import History

__version__ = "0.2.0"
__all__ = ["Callback", "Checkpoint", "DivergenceError", "EarlyStopping", "History", "Sequential"]
__all__ += ["backend", "check_gradients", "data", "initializers", "load", "metrics"]
__all__ += layers.__all__
__all__ += losses.__all__
__all__ += optimizers.__all__
