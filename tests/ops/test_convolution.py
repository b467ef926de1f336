"""NumPy's convolution is right however it is cut into tiles, and has the same bits on any number of threads."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from minidl import ops
from minidl.ops import products
from minidl.support import threads


def by_definition(x, kernel, bias, grad, stride):
    windows = sliding_window_view(x, kernel.shape[:2], (1, 2))[:, :: stride[0], :: stride[1]]
    x_grad, (down, across) = np.zeros_like(x), grad.shape[1:3]
    for u, v in np.ndindex(kernel.shape[:2]):
        x_grad[:, u :: stride[0], v :: stride[1]][:, :down, :across] += grad @ kernel[u, v].T
    y = np.einsum("nijcuv,uvcf->nijf", windows, kernel) + bias
    return y, np.einsum("nijcuv,nijf->uvcf", windows, grad), grad.sum(axis=(0, 1, 2)), x_grad


@pytest.mark.parametrize("seed", range(150))
def test_tiles_of_any_shape(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size, stride, spare = (rng.integers(low, high, 2).tolist() for low, high in [(1, 6), (1, 5), (0, 12)])
    n, channels, filters = rng.choice([1, 2, 5, 13], 3).tolist()
    x = rng.standard_normal((n, size[0] + spare[0], size[1] + spare[1], channels))
    kernel, bias = rng.standard_normal((*size, channels, filters)), rng.standard_normal(filters)
    grad = rng.standard_normal((n, spare[0] // stride[0] + 1, spare[1] // stride[1] + 1, filters))
    monkeypatch.setattr(products, "PIECE", 10 ** (seed % 6))
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        with threads.single_threaded_blas:
            y, saved = ops.conv2d(x, kernel, bias, stride)
            weight_grads = ops.conv2d_weight_grads(saved, grad, kernel.shape, stride)
            results.append([y, *weight_grads, ops.conv2d_input_grad(grad, kernel, x.shape, stride)])
    for alone, shared, expected in zip(*results, by_definition(x, kernel, bias, grad, stride), strict=True):
        np.testing.assert_array_equal(alone, shared, strict=True)
        np.testing.assert_allclose(alone, expected, atol=1e-10, strict=True)
