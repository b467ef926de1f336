"""The matrix product, on minidl's threads."""

import numpy as np

from minidl.support.threads import has_idle_threads, share_out

PIECE = 5_000_000  # the fewest multiplications that are worth waking a helper for
NARROWEST_PIECE, MOST_PIECES = 128, 8  # each piece reads the whole of one operand again


def piece_count(multiplications: int, most: int = MOST_PIECES) -> int:
    """How many pieces this much work is cut into: a power of two, which shares out evenly."""
    return 2 ** (max(min(multiplications // PIECE, most, MOST_PIECES), 1).bit_length() - 1)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`. While BLAS is held to one thread, minidl's threads share a large one: they do not stall."""
    is_plain = type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2
    if not is_plain or a.size * b.shape[1] < 2 * PIECE or not has_idle_threads():
        return a @ b
    result = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    # The pieces depend on the shapes alone, so the bits do not depend on the number of threads.
    length = max(result.shape)
    size = -(-length // (16 * piece_count(a.size * b.shape[1], length // NARROWEST_PIECE))) * 16

    def multiply(start: int) -> None:
        piece = slice(start, start + size)
        if length == len(a):
            np.matmul(a[piece], b, out=result[piece])
        else:
            np.matmul(a, b[:, piece], out=result[:, piece])

    share_out(multiply, range(0, length, size))
    return result
