"""What a run holds beside its gradient: draws, the sampler's state, the optimiser's state.

The multiples here were counted in real runs. The benchmark numpyro_runs checks them.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from jaxmem._src.compat import PyTree
from jaxmem._src.cost.device import default_device
from jaxmem._src.cost.holders import Holder, Label, total_of
from jaxmem._src.errors import UsageError
from jaxmem._src.jaxprs import avals
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.abstract_run import AbstractRun
from jaxmem._src.numpyro.compat import Sampler
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.subjects import ModelCode
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.sizes import MIB, plural

# How many vectors of the size of the latent values each sampler holds. NUTS has two more for each
# level of its tree.
_STATE_VECTORS = {"NUTS": 30, "HMC": 17, "BarkerMH": 24}
_VECTORIZED_NUTS_VECTORS = 16  # a chain that has turned keeps its old tree beside the new one
_DENSE_MATRICES = 11
_STRETCHES_A_BUDGET, _LARGEST_STRETCH = 16, 32 * MIB

DRAWS, DETERMINISTIC_DRAWS = "draws", "draws, deterministic"


def size_of(tree: PyTree) -> int:
    return sum(map(avals.nbytes, jax.tree.leaves(tree)))


@dataclasses.dataclass(frozen=True)
class Draws:
    """The draws that a run stores.

    Attributes:
      collected: the buffers that this run fills.
      kinds: for each buffer, `DRAWS`, `DETERMINISTIC_DRAWS` or the name of an extra field.
      earlier: what the MCMC object still holds from its last run.
      count: how many draws each chain keeps.
    """

    collected: tuple[Holder, ...] = ()
    kinds: tuple[str, ...] = ()
    earlier: tuple[Holder, ...] = ()
    count: int = 0

    @property
    def nbytes(self) -> int:
        return total_of((*self.collected, *self.earlier))

    @property
    def collected_bytes(self) -> int:
        return total_of(self.collected)

    def stretch_rows(self, budget: int) -> int:
        """Returns the most draws of each chain in one stretch, when the draws leave the device."""
        room = min(budget // _STRETCHES_A_BUDGET, _LARGEST_STRETCH)
        return max(min(self.count * room // max(self.collected_bytes, 1), self.count), 1)

    def in_stretches(self, budget: int) -> "Draws":
        """Returns the draws that the device holds when the run samples a stretch at a time."""
        rows = self.stretch_rows(budget)
        label = Label("a stretch of draws", f"{rows:,} of each chain")
        stretch = Holder(self.collected_bytes * rows // max(self.count, 1), label)
        return Draws((stretch,), (DRAWS,), self.earlier, rows)

    @classmethod
    def of(cls, mcmc: MCMC, shapes: AbstractRun, extra_fields: Sequence[str]) -> "Draws":
        chains, count = Chains.of_run(mcmc).stored, numpyro_compat.draws_a_chain(mcmc)
        user = ModelCode.of(mcmc.sampler).user
        times = f"{plural(chains, 'chain')} x {plural(count, 'draw')}"
        holders, kinds = [], []
        for kind, site, one in _fields(mcmc.sampler, shapes, extra_fields):
            leaves = jax.tree.leaves(one)
            what = avals.describe(leaves[0]) if len(leaves) == 1 else plural(len(leaves), "array")
            stack = user.stack(shapes.sites[site]) if site and site in shapes.sites else ()
            nbytes = chains * count * size_of(one)
            label = Label(kind, f"{times} x {what}")
            holders.append(Holder(nbytes, label, site, chains, count, stack))
            kinds.append(kind)
        label = Label("the draws of the last run or warm-up")
        held = filter(takes_device_memory, jax.tree.leaves(numpyro_compat.earlier_draws(mcmc)))
        return cls(tuple(holders), tuple(kinds), (Holder(size_of([*held]), label),), count)


def takes_device_memory(array: Any) -> bool:
    """Whether an array counts against the device's memory.

    A NumPy array counts only if the device shares the host's memory. A memory-mapped one never
    does, since the operating system can drop its pages.
    """
    if isinstance(array, np.ndarray):
        return default_device().shares_host_memory and not isinstance(array, np.memmap)
    return True


def _fields(
    kernel: Any, shapes: AbstractRun, extra_fields: Sequence[str]
) -> Iterator[tuple[str, str | None, Any]]:
    """Yields the kind, the site and the shapes of each field that is kept of a draw."""
    if not isinstance(extra_fields, tuple | list):
        raise UsageError(f"extra_fields is a tuple of names, not {extra_fields!r}.")
    drop = f"~{kernel.sample_field}."
    if isinstance(shapes.draw, Mapping):
        latent = getattr(shapes.state, kernel.sample_field)
        for site, one in shapes.draw.items():
            if drop + str(site) not in extra_fields:
                yield DRAWS if site in latent else DETERMINISTIC_DRAWS, str(site), one
    else:
        yield DRAWS, None, shapes.draw
    for name in dict.fromkeys([*kernel.default_fields, *extra_fields]):
        if name != kernel.sample_field and not name.startswith(drop):
            try:
                yield f"extra field {name}", None, numpyro_compat.field_of(shapes.state, name)
            except (AttributeError, KeyError):
                raise UsageError(f"{type(kernel).__name__} has no extra field {name!r}.") from None


def of_mcmc(
    budget: int, sampler: Sampler | None, chains: Chains, parameters: PyTree, draws: Draws
) -> Allowance:
    state = _sampler_state(sampler, chains, parameters) if sampler else []
    # NumPyro copies the draws when it adds the chains' axis, and again for `get_samples`.
    twice = [
        dataclasses.replace(
            holder.times(2), label=Label(holder.label.heading, f"{holder.label.detail}, and a copy")
        )
        for holder in draws.collected
    ]
    return Allowance(
        budget,
        chains.programs,
        beside=(*state, *draws.collected, *draws.earlier),
        at_another_time=(*twice, *draws.earlier),
        purpose="run",
    )


def _sampler_state(sampler: Sampler, chains: Chains, parameters: PyTree) -> list[Holder]:
    count = sum(map(avals.elements, jax.tree.leaves(parameters)))
    vectors = _STATE_VECTORS[sampler.algorithm] + 2 * sampler.tree_depth
    if chains.batch > 1 and sampler.tree_depth:
        vectors += _VECTORIZED_NUTS_VECTORS
    label = Label(
        f"the state of {sampler.algorithm}", f"{vectors} x {plural(count, 'latent value')}"
    )
    return [
        _in_each_chain(vectors * count, label, chains, parameters),
        *dense_mass(sampler, chains, parameters),
    ]


def dense_mass(sampler: Sampler, chains: Chains, parameters: PyTree) -> Iterator[Holder]:
    for size, copies in collections.Counter(dense_blocks(sampler, parameters)).items():
        matrices = copies * _DENSE_MATRICES
        label = Label("dense mass matrix", f"{matrices} arrays of {size:,} x {size:,}")
        yield _in_each_chain(matrices * size**2, label, chains, parameters)


def _in_each_chain(numbers: int, label: Label, chains: Chains, parameters: PyTree) -> Holder:
    itemsize = max(leaf.dtype.itemsize for leaf in jax.tree.leaves(parameters))
    each = f"{chains.at_once} chains x " if chains.at_once > 1 else ""
    return Holder(chains.at_once * numbers * itemsize, Label(label.heading, each + label.detail))


def dense_blocks(sampler: Sampler, parameters: PyTree) -> list[int]:
    """How many latent values each dense block of the mass matrix couples."""
    if isinstance(sampler.dense_mass, list) and isinstance(parameters, Mapping):
        blocks = [[parameters.get(site) for site in block] for block in sampler.dense_mass]
    else:
        blocks = [parameters] if sampler.dense_mass else []
    return [sum(map(avals.elements, jax.tree.leaves(block))) for block in blocks]


def of_svi(budget: int, state: PyTree, parameters: PyTree) -> Allowance:
    """Returns the allowance for SVI's gradient, with the optimiser's state held beside it.

    `SVI.run` holds three states: the first, the old and the new. One copy of the parameters is
    subtracted, since the gradient's peak already counts it.
    """
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(parameters))
    label = f"the optimiser's state, three times over, for {plural(count, 'parameter')}"
    nbytes = max(3 * size_of(state) - size_of(parameters), 0)
    return Allowance(budget, beside=(Holder(nbytes, Label(label)),), purpose="fit")
