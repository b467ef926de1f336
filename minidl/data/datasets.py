"""Finding the data sets on disk, however they were unpacked, and reading them."""

import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.data.download import SHA256, download
from minidl.data.idx import StoredArray, check_size, open_idx

Split = tuple[np.ndarray, np.ndarray]
FILES = tuple(SHA256["mnist"])  # Fashion-MNIST's have the same names


def load_mnist(path: str | os.PathLike[str] | None = None, *, dtype: DTypeLike = "float32") -> tuple[Split, Split]:
    """Load MNIST's handwritten digits: 60,000 to train on and 10,000 to test on.

    Args:
        path: A folder with the four IDX files (packed or not, also under `mnist/` or `MNIST/raw/`), or
            Keras's `mnist.npz`. Without it the data is read from `$MINIDL_DATA/mnist`, by default in the
            user's cache folder, and downloaded there if it is missing.
        dtype: The floating-point type of the images.

    Returns:
        `(x, y), (x_test, y_test)`: images `(n, 28, 28, 1)` holding `pixel / 255`, and int64 labels `(n,)`.

    Raises:
        ValueError: `path` does not hold the data, or a file is damaged or unpacks to over 256 MiB.
        DownloadError: No `path` was given, the data is missing, and every mirror failed.

    Examples:
        >>> from minidl.data import load_mnist
        >>> (x, y), (x_test, y_test) = load_mnist()  # doctest: +SKIP
    """
    return _load("mnist", path, dtype)


def load_fashion_mnist(
    path: str | os.PathLike[str] | None = None, *, dtype: DTypeLike = "float32"
) -> tuple[Split, Split]:
    """Load Fashion-MNIST, Zalando's pictures of ten kinds of clothing, from `$MINIDL_DATA/fashion-mnist`.

    The arguments, shapes and errors are those of `load_mnist`.

    Examples:
        >>> from minidl.data import load_fashion_mnist
        >>> (x, y), (x_test, y_test) = load_fashion_mnist()  # doctest: +SKIP
    """
    return _load("fashion-mnist", path, dtype)


def load_mnist_sample(*, dtype: DTypeLike = "float32") -> tuple[Split, Split]:
    """Load the part of MNIST that comes with minidl: every 6th training digit and every 5th test digit.

    Examples:
        >>> from minidl.data import load_mnist_sample
        >>> (x, y), (x_test, y_test) = load_mnist_sample()
        >>> x.shape, y_test.shape
        ((10000, 28, 28, 1), (2000,))
    """
    return _load("mnist", Path(__file__).with_name("mnist-sample"), dtype)


def load_shakespeare() -> str:
    """Load Tiny Shakespeare: 1,115,394 characters of the plays, gathered by Andrej Karpathy.

    It is read from `$MINIDL_DATA/shakespeare/input.txt`, and like MNIST is downloaded there if it is missing.

    Raises:
        DownloadError: The file is missing and could not be downloaded.

    Examples:
        >>> from minidl.data import load_shakespeare
        >>> load_shakespeare()[:14]  # doctest: +SKIP
        'First Citizen:'
    """
    file = _data_folder() / "shakespeare" / "input.txt"
    if not file.is_file():
        download("shakespeare", [file.name], file.parent)
    return file.read_text(encoding="utf-8-sig")


def one_hot(labels: ArrayLike, classes: int | None = None, dtype: DTypeLike = "float32") -> np.ndarray:
    """Turn class numbers, `(n,)` or `(n, 1)`, into `(n, classes)` rows with a single 1 each.

    `classes` is by default the largest label plus one.

    Examples:
        >>> from minidl.data import one_hot
        >>> one_hot([2, 0]).tolist()
        [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biuf" or labels.ndim == 0 or labels.shape[1:] not in [(), (1,)]:
        raise ValueError(
            f"one_hot takes class numbers of shape (n,) or (n, 1), but got {labels.dtype} of shape "
            f"{labels.shape}. To number text labels, use np.unique(labels, return_inverse=True)[1]."
        )
    if classes is not None and (not isinstance(classes, int | np.integer) or classes < 1):
        raise ValueError(f"classes must be a whole number of at least 1, but got {classes!r}.")
    numbers, limit = labels.ravel().astype(np.float64), classes or 2**20
    valid = (numbers >= 0) & (numbers < limit) & (numbers == np.floor(numbers))
    if not valid.all():
        row = valid.argmin()
        raise ValueError(f"Labels must be whole numbers from 0 to {limit - 1}, but row {row} is {numbers[row]:g}.")
    rows = np.zeros((len(numbers), classes or int(numbers.max(initial=-1)) + 1), dtype)
    rows[np.arange(len(numbers)), numbers.astype(np.intp)] = 1
    return rows


def _load(dataset: str, path: str | os.PathLike[str] | None, dtype: DTypeLike) -> tuple[Split, Split]:
    if np.dtype(dtype).kind != "f":
        raise ValueError(f"Pixels are scaled to [0, 1], so dtype must be a float type, but got {dtype!r}.")
    place = _data_folder() / dataset if path is None else Path(path).expanduser()
    files = _find_idx_files(place, dataset)
    missing = [name for name in FILES if name not in files]
    archive = place if place.suffix.lower() == ".npz" else place / f"{dataset}.npz"
    if not missing:
        arrays = [open_idx(files[name]) for name in FILES]
    elif archive.is_file():
        arrays = [_open_npz(archive, key) for key in ("x_train", "y_train", "x_test", "y_test")]
    elif path is None:
        download(dataset, missing, place)
        return _load(dataset, place, dtype)
    else:
        problem = "is a file" if place.is_file() else "does not exist"
        problem = f"lacks {', '.join(missing)}" if place.is_dir() else problem
        raise ValueError(
            f"{place} {problem}. Give the folder with the four IDX files of {dataset} (packed or not) or a "
            "Keras .npz file, or give no path to download the data."
        )
    return _read_split(arrays[0], arrays[1], dtype), _read_split(arrays[2], arrays[3], dtype)


def _data_folder() -> Path:
    if folder := os.environ.get("MINIDL_DATA"):
        return Path(folder).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("minidl", appauthor=False)


def _find_idx_files(folder: Path, dataset: str, depth: int = 3) -> dict[str, Path]:
    """Map published names to files, looking only into folders named for the data set, a file, or `raw`."""
    names = {_plain_name(name): name for name in FILES}
    here: dict[str, Path] = {}
    below: dict[str, Path] = {}
    for entry in sorted(folder.iterdir()) if folder.is_dir() else []:  # sorts a plain file before its .gz
        name = _plain_name(entry.name)
        if name in names and entry.is_file():
            here.setdefault(names[name], entry)
        elif depth and name in [*names, _plain_name(dataset), "raw"]:
            below |= _find_idx_files(entry, dataset, depth - 1)
    # Both data sets use the same file names, so a folder named for this one outranks loose files.
    return here | below


def _plain_name(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zip)$|[-._]", "", name.lower())


def _open_npz(path: Path, key: str) -> StoredArray:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            check_size(key, shape, dtype)
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # zipfile and NumPy report damage with a dozen types of error
        raise ValueError(f"{path} is damaged, or is not Keras's mnist.npz: {error}") from None
    return StoredArray(f"{key} in {path}", array.shape, array.dtype, [array.tobytes()])


def _read_split(images: StoredArray, labels: StoredArray, dtype: DTypeLike) -> Split:
    if images.shape[1:] not in [(28, 28), (28, 28, 1)] or images.dtype != np.uint8:
        raise _wrong_content(images, "uint8 images of shape (n, 28, 28)")
    if len(labels.shape) != 1 or labels.dtype.kind not in "iu":
        raise _wrong_content(labels, "integer labels of shape (n,)")
    if images.shape[0] != labels.shape[0]:
        raise ValueError(
            f"{images.name} has {images.shape[0]} images, but {labels.name} has {labels.shape[0]} labels. "
            "Are training and test files mixed up?"
        )
    y = labels.read().astype(np.int64)
    if (unknown := y[(y < 0) | (y > 9)]).size:
        raise ValueError(f"{labels.name} should hold labels from 0 to 9, but has {unknown[0]}.")
    x = np.empty((len(y), 28, 28, 1), dtype)
    unfilled = x.reshape(-1)
    for chunk in images.chunks:  # scaled as they arrive, so the pixels are never in memory twice
        np.divide(np.frombuffer(chunk, np.uint8), x.dtype.type(255), out=unfilled[: len(chunk)])
        unfilled = unfilled[len(chunk) :]
    return x, y


def _wrong_content(array: StoredArray, wanted: str) -> ValueError:
    return ValueError(
        f"{array.name} should hold {wanted}, but has {array.dtype.name} of shape {array.shape}. "
        "Are images and labels swapped?"
    )
