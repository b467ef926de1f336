"""The array functions that networks need and NumPy lacks: some for users, and the layers' heavy primitives."""

from minidl.ops.activations import erf, log_softmax, sigmoid, softmax
from minidl.ops.convolution import conv2d, conv2d_input_grad, conv2d_weight_grads
from minidl.ops.images import avg_pool, avg_pool_grad, matching, max_pool, max_pool_grad, pad, shift
from minidl.ops.products import matmul
from minidl.ops.sums import feature_sums, max_across, mean_across, sum_across
from minidl.ops.tables import add_to_rows, segment_sum, take_rows

__all__ = [
    "add_to_rows", "avg_pool", "avg_pool_grad", "conv2d", "conv2d_input_grad", "conv2d_weight_grads", "erf",
    "feature_sums", "log_softmax", "matching", "matmul", "max_across", "max_pool", "max_pool_grad", "mean_across",
    "pad", "segment_sum", "shift", "sigmoid", "softmax", "sum_across", "take_rows",
]  # fmt: skip
