"""The machine code, and the `machine` that replays calls of it.

`products`, `moves` and `elementwise` are fixed, and numba compiles them once. `loops` compiles formulas from `maths`.
"""
