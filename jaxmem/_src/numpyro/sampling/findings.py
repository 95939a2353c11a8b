"""The causes of a run's memory that are not its gradient."""

import json
import math
from collections.abc import Iterator, Mapping

import jax
from numpyro import handlers
from numpyro.infer import MCMC, log_likelihood

from jaxmem._src.calls import tracing
from jaxmem._src.calls.arguments import Args, Kwargs
from jaxmem._src.compat import PyTree
from jaxmem._src.cost import host
from jaxmem._src.cost.device import default_device
from jaxmem._src.cost.holders import total_of
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import run_costs, subjects
from jaxmem._src.numpyro.abstract_run import AbstractRun
from jaxmem._src.numpyro.compat import Sampler
from jaxmem._src.numpyro.draws import summaries
from jaxmem._src.numpyro.run_costs import DETERMINISTIC_DRAWS, DRAWS, Draws
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.subjects import ModelCode
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import MIB, format_size, plural

PROXY_NOTE = "jaxmem neither counts nor shrinks a proxy for HMCECS other than NumPyro's own."

_LARGE = 128 * MIB
_LARGE_SHARE = 0.2  # of the peak
_SMALL_BLOCK = 500  # latent values


def _matters(nbytes: int, peak: int, budget: int) -> bool:
    return nbytes >= _LARGE_SHARE * peak and (peak > budget or nbytes >= _LARGE)


def about_draws(mcmc: MCMC, draws: Draws, peak: int, budget: int, room: int) -> Iterator[Finding]:
    """Yields a finding if the stored draws are a large part of the peak, with ways to store less.

    `room` is the most bytes that the draws may take for the run to fit.
    """
    total = draws.collected_bytes
    if not total or not _matters(2 * total, peak, budget):
        return
    largest, kind = max(
        zip(draws.collected, draws.kinds, strict=True), key=lambda pair: pair[0].bytes
    )
    what = f"The {kind}" if largest.site is None else f'The site "{largest.site}"'
    cures = []
    if total - largest.bytes <= room:
        if largest.site is not None:
            field = json.dumps(f"~{mcmc.sampler.sample_field}.{largest.site}", ensure_ascii=False)
            later = " and compute it later with Predictive" * (kind == DETERMINISTIC_DRAWS)
            cures.append(f"leave it out with mcmc.run(..., extra_fields=({field},)){later}")
        elif kind != DRAWS:
            cures.append("take it out of extra_fields")
    if total > room > 0 and (most := draws.count * room // total):
        thinning = numpyro_compat.steps_kept(mcmc) // (most + 1) + 1
        left = plural(numpyro_compat.steps_kept(mcmc) // thinning, "draw")
        cures.append(f"keep {left} a chain with MCMC(..., thinning={thinning})")
    message = (
        f"The draws take {format_size(total)}, and twice that when NumPyro gathers them. {what} "
        f"is {largest.bytes / total:.0%} of them."
    )
    cure = ", or ".join(cures)
    message += f" {cure[0].upper()}{cure[1:]}." if cures else ""
    yield Finding("stored-draws", message, 2 * total, largest.stack)


def summary_bytes(draws: Draws) -> int:
    """Returns the host memory that `print_summary` needs beside the draws, or 0 if it is small.

    Deterministic sites do not count, since `print_summary` leaves them out by default.
    """
    sizes = [h.bytes for h, kind in zip(draws.collected, draws.kinds, strict=True) if kind == DRAWS]
    nbytes = summaries.TIMES_THE_DRAWS * max(sizes, default=0)
    return nbytes if nbytes >= _LARGE else 0


def about_summary(draws: Draws, budget: int) -> Iterator[Finding]:
    room = budget if default_device().shares_host_memory else host.capacity()
    if (nbytes := summary_bytes(draws)) and nbytes + draws.collected_bytes > room:
        message = (
            f"print_summary would need {format_size(nbytes + draws.collected_bytes)} with the "
            "draws. That of jaxmem.numpyro.shrink(mcmc) goes a block at a time."
        )
        yield Finding("large-summary", message, nbytes)


def about_log_likelihood(
    mcmc: MCMC, shapes: AbstractRun, args: Args, kwargs: Kwargs, budget: int
) -> Iterator[Finding]:
    """Yields a finding if the table of draws by observations, which LOO needs, would not fit."""
    model, code = numpyro_compat.model_of(subjects.stock_copy(mcmc.sampler)), ModelCode.of(mcmc)
    if model is None or numpyro_compat.has_proxy(mcmc.sampler):
        return

    def one_row(draw: PyTree, args: Args, kwargs: Kwargs) -> PyTree:
        return log_likelihood(handlers.seed(model, 0), draw, *args, batch_ndims=0, **kwargs)

    try:
        inputs = jax.tree.map(avals.as_shape, shapes.draw), tuple(args), dict(kwargs)
        program = tracing.trace(subjects.call_on_shapes(one_row, inputs, code.name), code.user)
    except JaxmemError:  # then ArviZ cannot make the table either
        return
    count, row = mcmc.num_chains * numpyro_compat.draws_a_chain(mcmc), program.output_avals
    columns = sum(map(avals.elements, row))
    if (nbytes := count * run_costs.size_of(row)) > budget:
        message = (
            f"Afterwards, ArviZ with log_likelihood=True would make a table of "
            f"{format_size(nbytes)}: {plural(count, 'draw')} x {plural(columns, 'observation')}. "
            "For LOO, take a slice of the observations at a time, as jaxmem's manual shows."
        )
        yield Finding("large-log-likelihood", message, nbytes)


def about_dense_mass(
    sampler: Sampler, chains: Chains, parameters: PyTree, peak: int, budget: int
) -> Iterator[Finding]:
    total = total_of(run_costs.dense_mass(sampler, chains, parameters))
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
    """Yields a finding for each large Cholesky factor (`scale_tril`) among a guide's parameters.

    Like a dense mass matrix, it grows with the square of the number of latent values.
    """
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
