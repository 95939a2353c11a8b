"""How much RAM this process may use."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def capacity() -> int:
    """The machine's RAM, or the limit of a container, a SLURM job or a systemd unit."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def free_bytes() -> int:
    unused = max(capacity() - resident_bytes(), 0)
    return min(psutil.virtual_memory().available, unused)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


_process = functools.cache(psutil.Process)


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
