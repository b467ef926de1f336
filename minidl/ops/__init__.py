"""The few heavy array primitives, in NumPy, and the only door to their compiled forms."""

from minidl.ops.backend import backend, compiled, recorder
from minidl.ops.images import (
    avg_pool,
    avg_pool_grad,
    conv2d,
    conv2d_input_grad,
    conv2d_weight_grads,
    max_pool,
    max_pool_grad,
    pad,
    shift,
)
from minidl.ops.products import matmul
from minidl.ops.sums import feature_sums
from minidl.ops.tables import add_to_rows, take_rows
from minidl.ops.threads import blas_threads_for, in_parallel, single_threaded_blas

__all__ = [
    "add_to_rows",
    "avg_pool",
    "avg_pool_grad",
    "backend",
    "blas_threads_for",
    "compiled",
    "conv2d",
    "conv2d_input_grad",
    "conv2d_weight_grads",
    "feature_sums",
    "in_parallel",
    "matmul",
    "max_pool",
    "max_pool_grad",
    "pad",
    "recorder",
    "shift",
    "single_threaded_blas",
    "take_rows",
]
