"""The compiled back end. Everything works without this folder.

Layers, losses and optimizers run once on `symbols`, whose rules (`ufuncs`, `functions`, `indexing`, `reductions`,
`matrices`, `contractions`, `primitives`, `winograd`) write their arithmetic onto a `tape`. The passes in `calls`
shorten it, and `merging` joins its element-wise operations into `formulas`, each of which `loops` compiles from
`maths`. All else is calls of a few fixed kernels (`products`, `moves` and `elementwise`, written with `compiling`,
`pointers` and `vectors`). `encoding` turns the calls into words, which `machine` replays.
"""

from minidl.fast.primitives import gather
from minidl.fast.recording import run_primitive
from minidl.fast.symbols import PerStep, Symbol, TraceError
from minidl.fast.tape import Tape

__all__ = ["PerStep", "Symbol", "Tape", "TraceError", "gather", "run_primitive"]
