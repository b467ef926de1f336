"""The compiled back end. Everything works without this folder.

Ordinary NumPy code runs once on `symbols`, which write its arithmetic onto a `tape` of calls to
a few fixed kernels (`products`, `elementwise`, `moves`, all built on `vectors`). `machine` replays the tape.
"""

from minidl.fast.recording import run_primitive

__all__ = ["run_primitive"]
