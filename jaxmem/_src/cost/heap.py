"""The freed memory that the process's allocator keeps for reuse."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any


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
    malloc_info = _in_libc("mallinfo2", _MallocInfo)
    return malloc_info().free_bytes if malloc_info else 0


def give_back() -> None:
    """Asks glibc to return its freed memory to the operating system.

    It is called between the stages of a run. What the compiler has freed lies in the heaps of other
    threads, where the next stage would not reuse it.
    """
    if trim := _in_libc("malloc_trim", ctypes.c_int):
        trim(0)


@functools.cache
def _in_libc(name: str, result: type) -> Callable[..., Any] | None:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = result
    return function
