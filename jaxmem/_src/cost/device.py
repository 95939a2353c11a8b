"""A device as a value: how much memory it has, and how XLA compiles for it.

Nothing else asks JAX which backend it runs on. So the rules of any device can be tested on a CPU.
"""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from jaxmem._src import compat, sizes
from jaxmem._src.sizes import MIB

DEFAULT_BUDGET = "80%"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Speeds(NamedTuple):
    """The seconds that each of these takes."""

    kernel: float
    operation: float
    cached_byte: float  # of an array that fits in `Device.cache_bytes`
    byte: float
    fresh_byte: float  # the first touch of a page, which is why storing is often slower on CPU


@dataclasses.dataclass(frozen=True)
class Device:
    """What the estimate and the rewrites need to know of a device.

    Attributes:
      platforms: the names under which `lax.platform_dependent` knows it.
      working_set_bytes: how much work at once is enough to keep it busy.
      widest_pair_tile: the most rows for a side of a tile of `pairwise_sum`, if there is a limit.
      shares_host_memory: whether all devices of this kind keep their arrays in the process's RAM.
      has_reduction_library: whether large reductions, and their neighbours, run in a library.
      wants_features_last: whether a convolution's operands are copied into that order, which XLA
        itself does only outside loops and branches.
      unpools_by_index: whether the gradient of max pooling stores the index of each maximum.
      keeps_checkpoint_barriers: whether what `jax.checkpoint` recomputes stays apart from the
        original, outside loops too.
      recomputes_in_branches: whether a segment has to be recomputed in a `cond` to save memory.
      quick_compile_options: XLA's options that shorten a compile and change no buffer.
      handle: JAX's own device. Without one, nothing is compiled and the estimate decides.
    """

    platforms: frozenset[str]
    speeds: Speeds
    cache_bytes: int
    working_set_bytes: int
    widest_pair_tile: int | None = None
    shares_host_memory: bool = False
    has_reduction_library: bool = False
    wants_features_last: bool = False
    unpools_by_index: bool = False
    keeps_checkpoint_barriers: bool = True
    recomputes_in_branches: bool = False
    quick_compile_options: tuple[tuple[str, int], ...] = ()
    handle: jax.Device | None = None

    def budget_bytes(self, budget: sizes.Budget | None) -> int:
        return sizes.parse_size(DEFAULT_BUDGET if budget is None else budget, self.capacity)

    def capacity(self) -> int:
        """An accelerator's memory. On CPU: RAM, or the container's limit if that is lower."""
        if limit := self._memory_stats().get("bytes_limit"):
            return limit
        limits = [psutil.virtual_memory().total]
        for path in _CONTAINER_LIMITS:
            with contextlib.suppress(OSError, ValueError):  # no container, or "max"
                limits.append(int(Path(path).read_text()))
        return min(limits)

    def free_bytes(self) -> int:
        stats = self._memory_stats()
        if "bytes_limit" in stats:
            return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
        unused = max(self.capacity() - psutil.Process().memory_info().rss, 0)
        return min(psutil.virtual_memory().available, unused)

    def _memory_stats(self) -> dict[str, int]:
        return (self.handle and self.handle.memory_stats()) or {}


CPU = Device(
    frozenset({"cpu"}),
    # Fitted to the programs in benchmarks/ on two cores. predicted_time.py checks the outcome.
    Speeds(kernel=1.2e-6, operation=8.5e-11, cached_byte=1.2e-11, byte=8e-11, fresh_byte=4.5e-10),
    cache_bytes=8 * MIB,
    working_set_bytes=32 * MIB,  # more at once was slower
    widest_pair_tile=512,  # a wider tile of the simplest terms no longer stays in the cache
    shares_host_memory=True,
    has_reduction_library=True,
    wants_features_last=True,
    unpools_by_index=True,
    keeps_checkpoint_barriers=compat.cpu_keeps_checkpoint_barriers(),
    recomputes_in_branches=True,
    # Buffers are assigned before the machine code is polished.
    quick_compile_options=(
        ("xla_backend_optimization_level", 0),
        ("xla_llvm_disable_expensive_passes", True),
    ),
)

GPU = Device(
    frozenset({"cuda", "rocm"}),
    # Round figures for a data-centre card, not fitted: a 5 us launch, 20 TFLOP/s and 2 TB/s.
    Speeds(kernel=5e-6, operation=5e-14, cached_byte=2e-13, byte=5e-13, fresh_byte=0),
    cache_bytes=32 * MIB,
    working_set_bytes=1024 * MIB,
)

_BY_BACKEND = {"cpu": CPU, "gpu": GPU}


def default_device() -> Device:
    """JAX's own. Asking starts its backend. One that is not in the table gets a GPU's rules."""
    backend = jax.default_backend()
    rules = _BY_BACKEND.get(backend) or dataclasses.replace(GPU, platforms=frozenset({backend}))
    return dataclasses.replace(rules, handle=jax.local_devices()[0])


def check_budget(budget: sizes.Budget | None) -> None:
    """Raise if it is no size, without asking the device."""
    if budget is not None:
        sizes.parse_size(budget, lambda: sys.maxsize)
