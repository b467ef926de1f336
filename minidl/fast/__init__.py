"""The compiled back end. Everything works without this folder.

Layers, losses and optimizers run once on `symbols`, whose rules (`ufuncs`, `functions`, `indexing`, `reductions`,
`matrices`, `contractions`, `primitives`) write their arithmetic onto a `tape`. The passes in `calls` and `formulas`
shorten it to calls of a few fixed kernels (`products`, `elementwise`, `moves`, all built on `vectors`). `encoding`
turns those into words, which `machine` replays.
"""

from minidl.fast.recording import run_primitive
from minidl.fast.symbols import TraceError

__all__ = ["TraceError", "run_primitive"]
