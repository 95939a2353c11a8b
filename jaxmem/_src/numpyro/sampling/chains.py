"""How the chains of a run share a device."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from numpyro.infer import MCMC

from jaxmem._src import compat
from jaxmem._src.compat import Array
from jaxmem._src.cost.device import default_device
from jaxmem._src.errors import optional


@dataclasses.dataclass(frozen=True)
class Chains:
    """How many chains of a run use one device's memory.

    Attributes:
      batch: how many advance in one vectorized program.
      programs: how many such programs run at once in the same memory.
      stored: how many keep their draws in that memory.
    """

    batch: int = 1
    programs: int = 1
    stored: int = 1

    @property
    def at_once(self) -> int:
        return self.batch * self.programs

    @classmethod
    def of_run(cls, mcmc: MCMC) -> "Chains":
        count = mcmc.num_chains
        if mcmc.chain_method == "sequential":
            return cls(stored=count)
        if mcmc.chain_method in ("parallel", jax.pmap):
            return cls(1, _sharing(count), _sharing(count))
        if callable(mcmc.chain_method) and count > 1:
            return cls._of_transform(mcmc.chain_method, count)
        return cls(count, 1, count)

    @classmethod
    def _of_transform(cls, transform: Callable[..., Any], count: int) -> "Chains":
        """Traces a `chain_method` on a dummy chain, to see how many run at once, and where."""
        seen: list[tuple[Chains, int]] = []

        def chain(start: tuple[Array, None, None]) -> tuple[Array, Array]:
            seen.append((cls.of_key(start[0]), _manual_devices()))
            return start[0], start[0]

        # NumPyro passes the chains' keys, last states and initial values, and gets a pair back.
        starts = jax.random.split(jax.random.key(0), count), None, None
        with optional("trace the chain_method, so all chains count at once"):
            jax.eval_shape(transform(chain), starts)
        chains, devices = max(seen, key=lambda each: each[0].at_once, default=(cls(count), 1))
        return dataclasses.replace(chains, stored=count * _sharing(devices) // devices)

    @classmethod
    def of_key(cls, rng_key: Array) -> "Chains":
        """Infers the counts from the key given to `init`, since a kernel cannot see its MCMC."""
        batch = math.prod(key_batch_shape(rng_key)) * compat.vmapped_size(rng_key)
        return cls(batch, _sharing(_manual_devices()))


def _manual_devices() -> int:
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[axis] for axis in mesh.manual_axes) * compat.devices_of_old_pmap()


def key_batch_shape(rng_key: Array) -> tuple[int, ...]:
    is_typed = jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
    return rng_key.shape if is_typed else rng_key.shape[:-1]


def _sharing(devices: int) -> int:
    """Returns how many of the devices share one memory: all on a CPU, and one on an accelerator."""
    return devices if default_device().shares_host_memory else 1
