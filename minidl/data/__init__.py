"""MNIST, Fashion-MNIST, their IDX file format, Tiny Shakespeare, and pictures of your own handwriting."""

from minidl.data.datasets import load_fashion_mnist, load_mnist, load_mnist_sample, load_shakespeare, one_hot
from minidl.data.download import DownloadError
from minidl.data.idx import read_idx, write_idx
from minidl.data.pictures import read_digit

__all__ = [
    "DownloadError", "load_fashion_mnist", "load_mnist", "load_mnist_sample", "load_shakespeare", "one_hot",
    "read_digit", "read_idx", "write_idx",
]  # fmt: skip
