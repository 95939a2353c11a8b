"""Agree with the other processes of `jax.distributed`, which would hang on different programs."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jaxmem._src import compat, progress
from jaxmem._src.compat import Aval
from jaxmem._src.cost import cache
from jaxmem._src.errors import JaxmemError

T = TypeVar("T")

PATIENCE = 1800  # seconds; another host may still be loading its data

_requests: dict[str, list[Hashable]] = {}  # for each kind of program, in the order of their asking


@dataclasses.dataclass
class Hosts:
    """The processes that plan one program together. By default this one is alone."""

    processes: Sequence[int] = ()
    name: str = ""
    topic: str = ""

    def __post_init__(self) -> None:
        self._rounds = itertools.count()

    @classmethod
    def of(
        cls, name: str, types: Sequence[Aval], shardings: Sequence[Any], request: Hashable
    ) -> "Hosts":
        """Returns the processes that run a program with such inputs.

        Args:
          request: what this process asks for, which may differ between them. If it has asked that
            before, it gets the same answers, and the others need not take part.
        """
        if len(processes := _processes(types, shardings)) < 2:
            return cls()
        shapes = [getattr(aval, "shape", ()) for aval in types]
        kind = hashlib.sha256(repr((name, shapes, processes)).encode()).hexdigest()
        if request not in (earlier := _requests.setdefault(kind, [])):
            earlier.append(request)
        return cls(processes, name, f"jaxmem/{kind}/{earlier.index(request)}")

    def gather(self, value: T) -> list[T]:
        """Returns each process's `value`, which is plain data. All of them have to call this."""
        if not self.processes:
            return [value]
        folder = f"{self.topic}/{next(self._rounds)}"
        compat.publish(f"{folder}/{jax.process_index()}", json.dumps(value))
        progress.announce(f"Waiting for the other processes to plan {self.name}")
        try:
            texts = [compat.published(f"{folder}/{each}", PATIENCE) for each in self.processes]
        except jax.errors.JaxRuntimeError as error:
            raise JaxmemError(
                f"{self.name} runs in {len(self.processes)} processes, and not all of them have "
                "planned it. Make the same calls in each, so that they agree on one plan."
            ) from error
        return [*map(cache.decoded, texts)]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails in one process, it fails in all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        if failure := next(filter(None, self.gather("")), None):
            raise JaxmemError(f"Another process could not plan {self.name}. {failure}")


def _processes(types: Sequence[Aval], shardings: Sequence[Any]) -> list[int]:
    if jax.process_count() == 1:
        return []
    placed = (each.mesh for each in shardings if each and isinstance(each.mesh, jax.sharding.Mesh))
    if known := {device.process_index for mesh in placed for device in mesh.devices.flat}:
        return sorted(known)
    typed = (aval.sharding.mesh for aval in types if hasattr(aval, "sharding"))
    sizes = (mesh.size for mesh in (*typed, jax.sharding.get_abstract_mesh()))
    is_spread = max(*sizes, compat.devices_of_old_pmap()) > jax.local_device_count()
    return [*range(jax.process_count())] if is_spread else []


def least_budget(name: str, types: Sequence[Aval], nbytes: int) -> int:
    """Returns the least of the budgets that the processes have for a loop or a map."""
    return min(Hosts.of(name, types, (), nbytes).gather(nbytes))
