"""The causes of a run's memory that are not its gradient."""

import math
from collections.abc import Iterator, Mapping

import jax
from numpyro.infer import MCMC

from jaxmem._src.compat import PyTree
from jaxmem._src.jaxprs import avals
from jaxmem._src.numpyro import run_costs
from jaxmem._src.numpyro.chains import Chains
from jaxmem._src.numpyro.compat import Sampler
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import MIB, format_size, plural

PROXY_NOTE = (
    "The Taylor proxy of HMCECS differentiates the model on all the data, outside the potential. "
    "jaxmem neither counts nor shrinks that."
)

_LARGE = 128 * MIB
_LARGE_SHARE = 0.2  # of the peak
_SMALL_BLOCK = 500  # latent values


def _matters(nbytes: int, peak: int, budget: int) -> bool:
    return nbytes >= _LARGE_SHARE * peak and (peak > budget or nbytes >= _LARGE)


def about_draws(mcmc: MCMC, draws: Draws, peak: int, budget: int = 0) -> Iterator[Finding]:
    total = sum(holder.bytes for holder in draws.collected)
    if not total or not _matters(2 * total, peak, budget):
        return
    largest, kind = max(
        zip(draws.collected, draws.kinds, strict=True), key=lambda pair: pair[0].bytes
    )
    cures = [f"keep one draw in ten with MCMC(..., thinning={10 * mcmc.thinning})"]
    if largest.site is not None:
        what = f'The site "{largest.site}"'
        field = f'"~{mcmc.sampler.sample_field}.{largest.site}"'
        cures.insert(0, f"leave it out with mcmc.run(..., extra_fields=({field},))")
    else:
        what = f"The {kind}"
        cures[:0] = [] if kind == run_costs.DRAWS else ["take it out of extra_fields"]
    if kind == run_costs.DETERMINISTIC_DRAWS:
        cures[0] += " and compute it later with Predictive"
    cure = ", or ".join(cures)
    message = (
        f"The draws take {format_size(total)}, and twice that when NumPyro gathers them. {what} "
        f"is {largest.bytes / total:.0%} of them. {cure[0].upper()}{cure[1:]}."
    )
    yield Finding("stored-draws", message, 2 * total, largest.stack)


def about_dense_mass(
    sampler: Sampler, chains: Chains, parameters: PyTree, peak: int, budget: int
) -> Iterator[Finding]:
    total = sum(holder.bytes for holder in run_costs.dense_mass(sampler, chains, parameters))
    if not total or not _matters(total, peak, budget):
        return
    cure = "Use dense_mass=False."
    if isinstance(parameters, Mapping) and sampler.algorithm != "BarkerMH":
        small, room = [], _SMALL_BLOCK
        for site in sorted(parameters, key=lambda site: _count(parameters[site])):
            if (room := room - _count(parameters[site])) >= 0:
                small.append(site)
        if sum(_count(parameters[site]) for site in small) > 1:
            cure = f"Couple only the small sites, with dense_mass={[tuple(small)]}, or use False."
    size = max(run_costs.dense_blocks(sampler, parameters))
    message = (
        f"A dense mass matrix over {plural(size, 'latent value')} grows with their square, and "
        f"adapting it takes {format_size(total)}. {cure}"
    )
    yield Finding("dense-mass", message, total)


def about_full_rank_guide(parameters: PyTree, peak: int, budget: int) -> Iterator[Finding]:
    """A guide's Cholesky factor is to SVI what a dense mass matrix is to NUTS."""
    for name, shape in parameters.items():
        # The factor, its gradient and the optimiser's copies, spread out to full squares.
        nbytes = min(10 * run_costs.size_of(shape), peak)
        if str(name).endswith("scale_tril") and _matters(nbytes, peak, budget):
            size = math.isqrt(2 * _count(shape))
            message = (
                f'The parameter "{name}" couples about {plural(size, "latent value")}, and grows '
                "with their square. Use AutoLowRankMultivariateNormal(model) or AutoNormal(model)."
            )
            yield Finding("dense-mass", message, nbytes)


def _count(tree: PyTree) -> int:
    return sum(map(avals.elements, jax.tree.leaves(tree)))
