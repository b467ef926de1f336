"""IDX, MNIST's file format: two zero bytes, a type byte, the number of axes, their sizes, then the values."""

import gzip
import importlib
import math
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minidl.support.files import write_atomically

MAX_BYTES = 2**28  # 256 MiB once unpacked: over five times MNIST's training images
CHUNK_BYTES = 2**19
TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
#: By a packed file's suffix: the bytes that it starts with, and the standard module that unpacks it.
PACKINGS = {".gz": (b"\x1f\x8b", "gzip"), ".bz2": (b"BZh", "bz2"), ".xz": (b"\xfd7zXZ", "lzma")}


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
    """Read an IDX file into an array of the shape and type that it declares.

    Args:
        path: The file: plain, packed by gzip, bzip2 or xz, or alone in a zip. Its content, not its name, tells which.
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
    """Write an array as an IDX file, packed if the name ends in `.gz`, `.bz2` or `.xz`.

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
    if (suffix := Path(path).suffix.lower()) == ".gz":
        content = gzip.compress(content, compresslevel=6, mtime=0)  # the same array gives the same file
    elif suffix in PACKINGS:
        content = importlib.import_module(PACKINGS[suffix][1]).compress(content)
    write_atomically(path, content)


def open_idx(path: Path, max_bytes: int = MAX_BYTES) -> StoredArray:
    """Check an IDX file's header, leaving its values on disk."""
    with _unpacked(path) as file:
        start = file.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in TYPES or start[3] > 32:
            start += file.read(20)
            found = "a web page" if b"<" in start[:8] else f"it starts with {start!r}" if start else "empty"
            raise ValueError(f"{path} is not an IDX file ({found}). Unpack it, or download the data file itself.")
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
        if file.read(1):  # reaching the end also verifies a packed file's checksum
            raise ValueError(f"{path} is damaged: {promise}, but it has more. Download it again.")


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, ExitStack() as stack:
        start = file.peek(8)
        packers = [importlib.import_module(name) for sign, name in PACKINGS.values() if start.startswith(sign)]
        try:
            if start.startswith(b"PK"):
                yield stack.enter_context(_only_member(file, path))
            else:
                yield stack.enter_context(packers[0].open(file)) if packers else file
        except ValueError:
            raise
        except Exception as error:  # each packer reports damage with errors of its own
            raise ValueError(f"{path} is cut short or damaged ({error}). Download it again.") from None


def _only_member(file: IO[bytes], path: Path) -> IO[bytes]:
    import zipfile

    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValueError(f"{path} is a zip of {len(names)} files, not of one IDX file. Unpack it first.")
    return archive.open(names[0])
