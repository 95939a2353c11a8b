"""How much RAM this process may use."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from jaxmem._src.sizes import UNLIMITED

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def capacity() -> int:
    """The machine's RAM, or the limit of a container, a SLURM job or a systemd unit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_bytes() -> int:
    return min(psutil.virtual_memory().available, obtainable_bytes())


def obtainable_bytes() -> int:
    """What this process can take before it is killed, given what all the others have taken."""
    # Other systems make swap space as they need it.
    free = (
        psutil.virtual_memory().available + psutil.swap_memory().free if psutil.LINUX else UNLIMITED
    )
    return max(min([free, *(limit - _used_in(folder) for limit, folder in _limits())]), 0)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


_process = functools.cache(psutil.Process)


def _limits() -> Iterator[tuple[int, Path]]:
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            yield int(path.read_text()), path.parent


def _used_in(cgroup: Path) -> int:
    """Returns the bytes of the cgroup's processes, without cached files, which the kernel drops."""
    for name, prefix in ("memory.current", ""), ("memory.usage_in_bytes", "total_"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            stats = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
            cached = int(stats[f"{prefix}active_file"]) + int(stats[f"{prefix}inactive_file"])
            cached += int(stats.get("slab_reclaimable", 0))
            return int((cgroup / name).read_text()) - cached
    return resident_bytes()


def _limit_files() -> Iterator[Path]:
    """Yields the files that may hold a memory limit for this process's cgroup or its ancestors.

    A limit on any ancestor applies too. In a container, the root cgroup is the container's own.
    """
    groups: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, group = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), group)
    # Version 2 of cgroups has one hierarchy, with no name. Version 1 has one for each controller.
    for controller, file in ("", "memory.max"), ("memory", "memory.limit_in_bytes"):
        own = PurePosixPath(groups.get(controller, "").lstrip("/"))
        yield from (_CGROUPS / controller / each / file for each in (own, *own.parents))
