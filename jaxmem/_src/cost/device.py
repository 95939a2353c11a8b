"""How much memory the device has, and what a budget comes to on it."""

import contextlib
import sys
from pathlib import Path

import jax
import psutil

from jaxmem._src import sizes

DEFAULT_BUDGET = "80%"

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def budget_bytes(budget: sizes.Budget | None) -> int:
    return sizes.parse_size(DEFAULT_BUDGET if budget is None else budget, capacity)


def check_budget(budget: sizes.Budget | None) -> None:
    """Raise if it is no size, without asking the device, which would start JAX's backend."""
    sizes.parse_size(DEFAULT_BUDGET if budget is None else budget, lambda: sys.maxsize)


def capacity() -> int:
    """The accelerator's memory. On CPU: RAM, or the container's limit if that is lower."""
    if limit := _accelerator_stats().get("bytes_limit"):
        return limit
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no container, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def working_set_bytes() -> int:
    """How much work at once is enough to keep the device busy. On CPU more is slower."""
    return (32 if jax.default_backend() == "cpu" else 1024) * sizes.MIB


def free_bytes() -> int:
    stats = _accelerator_stats()
    if "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    unused = max(capacity() - psutil.Process().memory_info().rss, 0)
    return min(psutil.virtual_memory().available, unused)


def _accelerator_stats() -> dict[str, int]:
    return jax.local_devices()[0].memory_stats() or {}
