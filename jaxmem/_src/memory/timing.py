"""A rough model of run time, good for ranking the rewrites of one program."""

from jaxmem._src.memory import primitives
from jaxmem._src.memory.fusion import Kernel
from jaxmem._src.program.avals import nbytes
from jaxmem._src.sizes import MIB

# Fitted to loop programs on a two-core CPU. benchmarks/predicted_time.py checks the outcome.
_SECONDS_PER_KERNEL = 5e-7
_SECONDS_PER_OPERATION = 1e-10
_SECONDS_PER_CACHED_BYTE = 1e-11
_SECONDS_PER_BYTE = 1.4e-10
_SECONDS_PER_FRESH_BYTE = 4e-10  # the first touch of a page, which is why storing is often slower
_CACHE_BYTES = 2 * MIB


def kernel_seconds(kernel: Kernel) -> float:
    operations = sum(map(primitives.work, kernel.members))
    root = kernel.root
    if root.op in primitives.UPDATES:
        moved = [value.nbytes for value in root.inputs[1:] or root.inputs]
    else:
        moved = [nbytes(value.aval) for value in root.outputs]
        sliced = any(node.op in ("dynamic_slice", "slice", "gather") for node in kernel.members)
        most = max(moved, default=0) if sliced else float("inf")
        moved += [int(min(value.nbytes, most)) for value in kernel.reads]
    traffic = sum(
        size * (_SECONDS_PER_CACHED_BYTE if size <= _CACHE_BYTES else _SECONDS_PER_BYTE)
        for size in moved
    )
    return _SECONDS_PER_KERNEL + operations * _SECONDS_PER_OPERATION + traffic


def allocation_seconds(temp_bytes: int) -> float:
    return temp_bytes * _SECONDS_PER_FRESH_BYTE
