"""IDX, MNIST's file format: two zero bytes, a type byte, the number of axes, their sizes, then the values."""

import gzip
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minidl.files import write_atomically

MAX_BYTES = 2**28  # 256 MiB once unpacked: over five times MNIST's training images
CHUNK_BYTES = 2**19
TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class StoredArray(NamedTuple):
    """An array on disk: what its header declares, and its bytes, which are read only when iterated."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Iterable[bytes]

    def read(self) -> np.ndarray:
        content = bytearray()  # grows with the data, so a lying header reserves nothing
        for chunk in self.chunks:
            content += chunk
        values = np.frombuffer(content, self.dtype).reshape(self.shape)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def read_idx(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> np.ndarray:
    """Read an IDX file, gzipped or not, into an array of the shape and type that it declares.

    Args:
        path: The file. Its content, not its name, tells whether it is gzipped.
        max_bytes: The largest array to accept, by default 256 MiB.

    Raises:
        ValueError: The file is not IDX, is cut short or damaged, or declares more than `max_bytes`.

    Examples:
        >>> from minidl.data import read_idx, write_idx
        >>> write_idx("labels.idx", [7, 2, 1])
        >>> read_idx("labels.idx")
        array([7, 2, 1], dtype=uint8)
    """
    return open_idx(Path(path).expanduser(), max_bytes).read()


def write_idx(path: str | os.PathLike[str], array: ArrayLike) -> None:
    """Write an array as an IDX file, gzipped if the name ends in `.gz`.

    IDX holds uint8, int8, int16, int32, float32 and float64. Other integers are stored in the first of
    those integer types that holds their values.

    Examples:
        >>> import numpy as np
        >>> from minidl.data import read_idx, write_idx
        >>> write_idx("images.idx.gz", np.zeros((5, 28, 28), np.uint8))
        >>> read_idx("images.idx.gz").shape
        (5, 28, 28)
    """
    array = np.asarray(array)
    codes = [code for code, stored in TYPES.items() if array.dtype.newbyteorder(">") == stored]
    if not codes and array.dtype.kind in "biu":
        codes = [code for code in (0x08, 0x09, 0x0B, 0x0C) if (array.astype(TYPES[code]) == array).all()]
    if not codes:
        raise ValueError(
            f"IDX holds integers that fit int32, float32 and float64, but got other values ({array.dtype}). "
            "Convert them with .astype()."
        )
    header = struct.pack(f">HBB{array.ndim}I", 0, codes[0], array.ndim, *array.shape)
    content = header + array.astype(TYPES[codes[0]], copy=False).tobytes()
    zipped = Path(path).suffix.lower() == ".gz"
    write_atomically(path, gzip.compress(content, compresslevel=6, mtime=0) if zipped else content)


def open_idx(path: Path, max_bytes: int = MAX_BYTES) -> StoredArray:
    """Check an IDX file's header, leaving its values on disk."""
    with _unpacked(path) as file:
        start = file.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in TYPES or start[3] > 32:
            start += file.read(20)
            found = "a web page" if b"<" in start[:8] else f"it starts with {start!r}" if start else "empty"
            raise ValueError(f"{path} is not an IDX file ({found}). Download the data file itself again.")
        sizes = file.read(4 * start[3])
    if len(sizes) < 4 * start[3]:
        raise ValueError(f"{path} is cut short inside its header. Download it again.")
    shape, dtype = struct.unpack(f">{start[3]}I", sizes), np.dtype(TYPES[start[2]])
    check_size(str(path), shape, dtype, max_bytes)
    chunks = _read_chunks(path, offset=4 + len(sizes), size=math.prod(shape) * dtype.itemsize)
    return StoredArray(str(path), shape, dtype, chunks)


def check_size(name: str, shape: tuple[int, ...], dtype: np.dtype, max_bytes: int = MAX_BYTES) -> None:
    """Refuse a header that declares too much. An empty axis does not excuse the others."""
    if math.prod(max(size, 1) for size in shape) * dtype.itemsize > max_bytes:
        raise ValueError(
            f"{name} declares {dtype.name} values of shape {shape}, past the limit of {max_bytes:,} bytes. "
            "Its header may be damaged; read_idx takes max_bytes= for a file that really is so large."
        )


def _read_chunks(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with _unpacked(path) as file:
        file.read(offset)
        left = size
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
        promise = f"its header promises {size:,} bytes of values"
        if left:
            raise ValueError(f"{path} is cut short: {promise}, but it has {size - left:,}. Download it again.")
        if file.read(1):  # reaching the end also makes gzip verify its checksum
            raise ValueError(f"{path} is damaged: {promise}, but it has more. Download it again.")


@contextmanager
def _unpacked(path: Path) -> Iterator[BufferedIOBase]:
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is cut short or damaged ({error}). Download it again.") from None
