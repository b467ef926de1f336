"""Having the C allocator reuse the memory of temporary arrays, so that layers need no scratch arrays."""

import ctypes
import functools
import os
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
LARGEST_REUSED, MOST_KEPT = 32 << 20, 512 << 20  # bytes


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's arrays to the system, only to fault them in again at the next step.

    It holds for the whole process, so whoever has set the allocator through the environment keeps their settings.
    """
    is_set = any(name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"))
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt and not is_set and mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED):
        mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
