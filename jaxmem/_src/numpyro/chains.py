"""How the chains of a run share a device."""

import dataclasses
import math

import jax
from numpyro.infer import MCMC

from jaxmem._src import compat
from jaxmem._src.compat import Array
from jaxmem._src.cost.device import default_device


@dataclasses.dataclass(frozen=True)
class Chains:
    """Counts of chains.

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
        return cls(count, 1, count)

    @classmethod
    def of_key(cls, rng_key: Array) -> "Chains":
        """All that a kernel can tell, from the key that its `init` is given."""
        batch = math.prod(key_batch_shape(rng_key)) * compat.vmapped_size(rng_key)
        mesh = jax.sharding.get_abstract_mesh()
        return cls(batch, _sharing(math.prod(mesh.shape[axis] for axis in mesh.manual_axes)))


def key_batch_shape(rng_key: Array) -> tuple[int, ...]:
    is_typed = jax.dtypes.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
    return rng_key.shape if is_typed else rng_key.shape[:-1]


def _sharing(devices: int) -> int:
    """CPU devices all draw on the same RAM. An accelerator has memory of its own."""
    return devices if default_device().shares_host_memory else 1
