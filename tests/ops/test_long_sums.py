"""Sums of millions of float32 values keep their accuracy on both back ends."""

import numpy as np
import pytest

from minidl import GlobalAvgPool2D, MaxPool2D, ops
from minidl.layers import Context


@pytest.mark.parametrize("image", [(2048, 2048), (1, 1_000_000), (70, 3)])
def test_the_mean_of_a_large_image(backend, image):
    mean = GlobalAvgPool2D().forward(np.full((1, *image, 2), 0.1, np.float32), Context())
    assert mean.dtype == np.float32
    np.testing.assert_allclose(mean, 0.1, rtol=5e-6)


def test_long_windows_that_move(backend):
    x = np.random.default_rng(0).standard_normal((2, 90, 75, 3), np.float32)
    x[0, 0, 0, 0] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(x, (70, 66), (1, 2))[:, ::9, ::4]
    np.testing.assert_allclose(ops.avg_pool(x, (70, 66), (9, 4)), windows.mean(axis=(4, 5), dtype=float), atol=1e-7)
    np.testing.assert_array_equal(MaxPool2D((70, 66), stride=(9, 4)).forward(x, Context()), windows.max(axis=(4, 5)))


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x[:, :2], lambda x: x.reshape(1001, -1, 1, 3).swapaxes(0, 1)[:9]]
)
def test_feature_sums(arrange):
    x = arrange(np.full((1001 * 2000, 3), 0.1, np.float32))
    sums = ops.feature_sums(x)
    assert sums.dtype == np.float32
    np.testing.assert_allclose(sums, 0.1 * x.size / x.shape[-1], rtol=1e-5)


@pytest.mark.parametrize("n", [1, 3])
def test_feature_sums_of_images_stored_by_pixel(n):
    x = np.full((1000, 1000, 2, n), 0.1, np.float32).transpose(3, 0, 1, 2)[:, 1:, 1:]
    np.testing.assert_allclose(ops.feature_sums(x), np.full(2, 0.1 * n * 999**2, np.float32), rtol=1e-5, strict=True)


@pytest.mark.parametrize("shape", [(7,), (0, 3), (5, 1), (2, 3, 16), (3, 1000)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_reductions_across_the_features(shape, order, name):
    x = np.asarray(np.random.default_rng(0).random(shape, np.float32), order=order)
    x.flat[:1] = np.nan
    expected = getattr(x, name)(axis=-1, keepdims=True)
    np.testing.assert_allclose(getattr(ops, f"{name}_across")(x), expected, rtol=1e-5, strict=True)
