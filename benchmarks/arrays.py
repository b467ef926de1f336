"""The data, initial weights and measure of learning that all frameworks share."""

import gzip
import math
from pathlib import Path

import numpy as np
from workloads import QUANTILE, Workload


def training_data(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Float32 rows, with class numbers for the cross-entropy and float32 targets for other losses."""
    if workload.data in ("random", "tokens"):
        return synthetic(workload)
    if workload.data == "signals":
        return signals(workload)
    if workload.data in ("any-tokens", "any-pixels"):  # only to predict from
        x = np.random.default_rng(0).random((workload.rows, *workload.shape), np.float32)
        return (x * workload.outputs).astype(np.int64) if "tokens" in workload.data else x, np.zeros(len(x))

    # Imported here so that a peer's whole-process run, which also uses this module, does not pay for it.
    from minidl.data import load_fashion_mnist, load_mnist, load_shakespeare

    if workload.data == "shakespeare":
        codes = np.unique(np.frombuffer(load_shakespeare().encode(), np.uint8), return_inverse=True)[1]
        windows = codes[: workload.rows * (workload.shape[0] + 1)].reshape(workload.rows, -1)
        return windows[:, :-1].copy(), windows[:, 1:].copy()

    (x, y), _ = load_fashion_mnist() if "fashion" in workload.data else load_mnist()
    x, y = x[: workload.rows], y[: workload.rows].astype(np.int64)
    if workload.data == "halved-fashion":
        x = x[:, ::2, ::2]
    x = x.reshape(len(x), *workload.shape).astype(np.float32)
    if workload.data == "mnist-to-itself":
        return x, x
    return x, y if workload.loss == "CrossEntropy" else np.eye(10, dtype=np.float32)[y]


def synthetic(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Random rows, with classes or targets of variance 1 that are a simple function of them."""
    rng, size = np.random.default_rng(0), (workload.rows, math.prod(workload.shape))
    if workload.data == "tokens":
        x = rng.integers(100, size=size)
        features = rng.normal(size=100)[x]
    else:
        x = features = rng.standard_normal(size, dtype=np.float32)
    y = np.tanh(features @ rng.normal(size=(size[1], workload.outputs)) / math.sqrt(size[1]))
    y = ((y - y.mean(axis=0)) / y.std(axis=0)).astype(np.float32)
    return x.reshape(-1, *workload.shape), y.argmax(axis=1) if workload.loss == "CrossEntropy" else y


def signals(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Sequences of noise, in which the class shifts the mean of each channel."""
    rng = np.random.default_rng(0)
    y = rng.integers(workload.outputs, size=workload.rows)
    means = rng.normal(0, 0.5, (workload.outputs, 1, workload.shape[1]))
    return rng.normal(means[y], size=(workload.rows, *workload.shape)).astype(np.float32), y


def initial_weight(*shape: int) -> np.ndarray:
    """A Glorot-uniform kernel, laid out (..., in, out), that depends on its shape alone."""
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return np.random.default_rng(shape).uniform(-limit, limit, shape).astype(np.float32)


def loss_of(workload: Workload, predictions: np.ndarray, y: np.ndarray) -> float:
    if workload.loss == "CrossEntropy":
        return float(-np.log(np.take_along_axis(predictions, y[..., None], axis=-1)).mean())
    if workload.loss == "BinaryCrossEntropy":
        p = predictions.clip(1e-7, 1 - 1e-7)
        return float(-(y * np.log(p) + (1 - y) * np.log1p(-p)).mean())
    error = y - predictions.reshape(y.shape)
    if workload.loss == "Quantile":
        return float(np.maximum(QUANTILE * error, (QUANTILE - 1) * error).mean())
    squares = error**2
    return float(squares.sum(axis=1).mean() / 2 if workload.loss == "QuadraticCost" else squares.mean())


def write_mnist(folder: Path, rows: int | None = None) -> None:
    """Write MNIST, or the first rows of each part, as four gzipped IDX files that any framework can read."""
    from minidl.data import load_mnist, write_idx

    folder.mkdir()
    for part, (x, y) in zip(("train", "t10k"), load_mnist(), strict=True):
        for name, array in (("images-idx3", np.rint(x[:rows, :, :, 0] * 255)), ("labels-idx1", y[:rows])):
            plain = folder / f"{part}-{name}-ubyte"
            write_idx(plain, array.astype(np.uint8))
            plain.with_suffix(".gz").write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1))
            plain.unlink()
