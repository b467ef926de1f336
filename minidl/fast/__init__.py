"""The compiled back end. Everything works without this folder.

Layers, losses and optimizers run once on `symbols`, which writes their arithmetic onto a `tape` of calls to
a few fixed kernels (`products`, `elementwise`, `moves`, all built on `vectors`). `machine` replays the tape.
"""

from minidl.fast.recording import Recorded, call
from minidl.fast.steps import StepReplay

__all__ = ["Recorded", "StepReplay", "call"]
