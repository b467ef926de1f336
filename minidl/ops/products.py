"""The matrix product, on minidl's threads."""

import numpy as np

from minidl.support.threads import has_idle_threads, in_parallel

PIECE = 16_000_000  # the fewest multiplications that are worth waking a helper for
NARROWEST_PIECE, MOST_PIECES = 192, 8  # each piece reads the whole of one operand again


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`. While BLAS is held to one thread, minidl's threads share a large one: they do not stall."""
    is_plain = type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2
    if not is_plain or a.size * b.shape[1] < 2 * PIECE or not has_idle_threads():
        return a @ b
    result = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    # The pieces depend on the shapes alone, so the bits do not depend on the number of threads.
    length = max(result.shape)
    most = min(a.size * b.shape[1] // PIECE, length // NARROWEST_PIECE, MOST_PIECES)
    count = 2 ** (max(most, 1).bit_length() - 1)  # a power of two shares out evenly
    size = -(-length // (16 * count)) * 16

    def multiply(index: int) -> None:
        piece = slice(index * size, (index + 1) * size)
        if length == len(a):
            np.matmul(a[piece], b, out=result[piece])
        else:
            np.matmul(a, b[:, piece], out=result[:, piece])

    in_parallel(multiply, count)
    return result
