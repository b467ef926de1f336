"""The data, initial weights and measure of learning that all frameworks share."""

import gzip
import math
from pathlib import Path
from typing import Any

import numpy as np
from workloads import QUANTILE, Llama, Workload

TELLING = 20  # how many tokens or columns belong to each class


def training_data(workload: Workload | Llama) -> tuple[Any, Any]:
    """Float32 rows, with class numbers for the cross-entropy and float32 targets for other losses."""
    made_up = {"random": synthetic, "tokens": synthetic, "signals": signals, "texts": texts}
    made_up |= {"sparse": sparse_rows, "codes": codes_and_points}
    if workload.data in made_up:
        return made_up[workload.data](workload)
    if workload.data == "one-text":
        return np.random.default_rng(0).integers(workload.tokens, size=(1, workload.prompt + workload.calls)), None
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
    """Sequences or pictures of noise, in which the class shifts the mean of each channel."""
    rng = np.random.default_rng(0)
    y = rng.integers(workload.outputs, size=workload.rows)
    means = rng.normal(0, 0.5, (workload.outputs, *[1] * (len(workload.shape) - 1), workload.shape[-1]))
    return rng.normal(means[y], size=(workload.rows, *workload.shape)).astype(np.float32), y


def texts(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, of which a quarter come from a few that belong to the class."""
    rng, size = np.random.default_rng(0), (workload.rows, *workload.shape)
    y = rng.integers(workload.outputs, size=workload.rows)
    telling, common = (
        TELLING * y[:, None] + rng.integers(TELLING, size=size),
        rng.integers(workload.layers[0][1], size=size),
    )
    return np.where(rng.random(size) < 0.25, telling, common), y


def sparse_rows(workload: Workload) -> tuple[Any, np.ndarray]:
    """Rows with one value in each of `filled` bands of columns. In the first few bands, the class decides where."""
    import scipy.sparse

    rng, size = np.random.default_rng(0), (workload.rows, workload.filled)
    y, band = rng.integers(workload.outputs, size=workload.rows), workload.shape[0] // workload.filled
    places = rng.integers(band, size=size)
    places[:, :5] = TELLING * y[:, None] + places[:, :5] % TELLING
    columns, starts = places + band * np.arange(workload.filled), np.arange(workload.rows + 1) * workload.filled
    values = rng.uniform(0.5, 1.5, size).astype(np.float32)
    parts = values.ravel(), columns.ravel().astype(np.int32), starts.astype(np.int32)
    return scipy.sparse.csr_array(parts, (workload.rows, *workload.shape)), y


def as_array(x: Any) -> np.ndarray:
    """An array as it is, or sparse rows as `(rows, 2, filled)`: their columns, and then their values."""
    if isinstance(x, np.ndarray):
        return x
    return np.stack([part.reshape(x.shape[0], -1) for part in (x.indices, x.data)], axis=1, dtype=np.float32)


def codes_and_points(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Noise for a generator, and real points for its judge, which lie about eight centres."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 2, (8, workload.outputs))
    points = rng.normal(rng.choice(centres, workload.rows), 0.2).astype(np.float32)
    return rng.standard_normal((workload.rows, *workload.shape), np.float32), points


def batches(workload: Workload, x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows in their order, with each batch cut to its length if the workload has `lengths`."""
    count = len(x) // workload.batch
    cut = zip(np.split(x, count), np.split(y, count), workload.lengths or [None] * count, strict=True)
    return [(rows[:, :length].copy(), targets) for rows, targets, length in cut]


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
