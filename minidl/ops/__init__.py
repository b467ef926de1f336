"""The few heavy array primitives, in NumPy."""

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
)  # fmt: skip
from minidl.ops.products import matmul
from minidl.ops.sums import feature_sums
from minidl.ops.tables import add_to_rows, take_rows

__all__ = [
    "add_to_rows", "avg_pool", "avg_pool_grad", "conv2d", "conv2d_input_grad", "conv2d_weight_grads", "feature_sums",
    "matmul", "max_pool", "max_pool_grad", "pad", "shift", "take_rows",
]  # fmt: skip
