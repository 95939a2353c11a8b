"""A rough model of run time, good for ranking the rewrites of one program."""

from typing import NamedTuple

import jax

from jaxmem._src.cost import primitives
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.jaxprs.avals import nbytes
from jaxmem._src.sizes import MIB


class _Speeds(NamedTuple):
    """In seconds."""

    kernel: float
    operation: float
    cached_byte: float
    byte: float
    fresh_byte: float  # the first touch of a page, which is why storing is often slower on CPU
    cache_bytes: int


# Fitted to the programs in benchmarks/ on a two-core CPU. predicted_time.py checks the outcome.
_CPU = _Speeds(1.2e-6, 8.5e-11, 1.2e-11, 8e-11, 4.5e-10, 8 * MIB)
# Round figures for a data-centre GPU, not fitted: a 5 us launch, 20 TFLOP/s and 2 TB/s.
_ACCELERATOR = _Speeds(5e-6, 5e-14, 2e-13, 5e-13, 0, 32 * MIB)


def _speeds() -> _Speeds:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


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
    speeds = _speeds()
    traffic = sum(
        n * (speeds.cached_byte if n <= speeds.cache_bytes else speeds.byte) for n in moved
    )
    return speeds.kernel + operations * speeds.operation + traffic


def allocation_seconds(temp_bytes: int) -> float:
    return temp_bytes * _speeds().fresh_byte
