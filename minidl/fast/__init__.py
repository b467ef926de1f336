"""The compiled back end. Everything works without this folder.

Layers, losses and optimizers run once on the symbols of `trace`, which write their arithmetic onto a `tape`. `passes`
shortens that and encodes it, and `kernels` replays it. Each of the three folders imports only from those after it.
"""

from minidl.fast.immediate import run_primitive
from minidl.fast.repeating import Loop
from minidl.fast.tape import Tape
from minidl.fast.trace.primitives import gather
from minidl.fast.trace.symbols import PerStep, Symbol, TraceError

__all__ = ["Loop", "PerStep", "Symbol", "Tape", "TraceError", "gather", "run_primitive"]
