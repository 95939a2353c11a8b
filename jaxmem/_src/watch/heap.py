"""How much freed memory the process's allocator keeps for reuse."""

import ctypes
import functools
import sys
from collections.abc import Callable


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("after", ctypes.c_size_t),
    )


def freed_bytes() -> int:
    """The bytes that are free inside the allocator's heaps, or zero if it does not tell.

    glibc has a heap for each thread, and keeps what is freed. So resident memory climbs for as
    long as XLA's threads take their first turns at a step, though nothing leaks.
    """
    malloc_info = _find_malloc_info()
    return malloc_info().free_bytes if malloc_info else 0


@functools.cache
def _find_malloc_info() -> Callable[[], _MallocInfo] | None:
    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = _MallocInfo
    return function
