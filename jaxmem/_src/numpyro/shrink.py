"""`jaxmem.numpyro.shrink`: a kernel, an MCMC, an SVI or a Predictive that keeps to a budget."""

import os
from collections.abc import Sequence
from typing import TypeVar

from numpyro.infer import MCMC, SVI, Predictive
from numpyro.infer.mcmc import MCMCKernel

from jaxmem._src.cost.device import Target, check_budget, check_target
from jaxmem._src.errors import UsageError
from jaxmem._src.numpyro.draws.folder import path_of
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.prediction.shrunk import ShrunkPredictive
from jaxmem._src.numpyro.sampling.kernels import shrink_kernel
from jaxmem._src.numpyro.sampling.runs import shrink_mcmc
from jaxmem._src.numpyro.subjects import ModelCode, stock_twin
from jaxmem._src.numpyro.svi.shrunk import ShrunkSVI
from jaxmem._src.rewrites.registry import remedies_named
from jaxmem._src.sizes import Budget

T = TypeVar("T", bound=MCMCKernel | MCMC | SVI | Predictive)


def shrink(
    subject: T,
    budget: Budget | None = None,
    *,
    remedies: Sequence[str] | None = None,
    device: Target = None,
    draws: str | os.PathLike[str] | None = None,
    measure: bool = False,
) -> T:
    """A copy of a kernel, an MCMC, an SVI or a Predictive, with the same results within `budget`.

        mcmc = MCMC(jaxmem.numpyro.shrink(NUTS(model), "2GiB"), num_warmup=500, num_samples=1000)

    It plans when it first sees the data, and logs one line on what it did. A model that already
    fits runs as it is.

    Args:
      subject: for a kernel, the budget covers the gradients and the sampler's state of all the
        chains that run at once. For an MCMC it covers the stored draws and their summary too. For
        an SVI it covers the gradient and the optimiser's state, and for a Predictive its results.
        The set-up of each keeps to it too.
      budget: bytes, or text such as "2GiB" or "50%" of the device. With none, it takes any large
        saving of memory or of time, and stays within 80% of the device.
      remedies: which rewrites it may use, as for `jaxmem.shrink`. The default is all.
      device: the one to plan for, as in `jaxmem.inspect`. The run stays where NumPyro puts it.
      draws: a folder for the draws of an MCMC or a Predictive, which then take no memory. Each run
        makes a new folder inside it. With none, what does not fit an accelerator goes to the host.
      measure: whether to time the best few plans and keep the fastest, as for `jaxmem.shrink`.
    Returns:
      An instance of a subclass of the subject's class. The subject is left as it is, but a shrunk
      SVI shares its guide. Its method `plan` takes the model's arguments, runs nothing, and
      returns a `jaxmem.Plan`.

    Raises:
      BudgetError: when the run starts and before its first gradient, if nothing fits.
      JaxmemError: at the same time, if the disk has too little room for the draws.
    """
    check_budget(budget)
    check_target(device)
    names = tuple(remedy.name for remedy in remedies_named(remedies))
    if not isinstance(subject, MCMCKernel | MCMC | SVI | Predictive):
        raise UsageError(
            "jaxmem.numpyro.shrink takes a kernel, an MCMC, an SVI or a Predictive, not a "
            f"{type(subject).__name__}. For a model, write jaxmem.numpyro.shrink(NUTS(model))."
        )
    fitter = Fitter(ModelCode.of(subject), budget, names, device, measure)
    folder = None if draws is None else path_of(draws)
    if isinstance(subject, MCMC):
        return shrink_mcmc(subject, fitter, folder)
    if isinstance(subject, Predictive):
        return ShrunkPredictive.of(stock_twin(subject), jaxmem_fitter=fitter, jaxmem_folder=folder)
    if folder:
        raise UsageError(
            f"draws= is for an MCMC or a Predictive, not a {type(subject).__name__}. Write "
            'jaxmem.numpyro.shrink(MCMC(...), budget, draws="draws").'
        )
    if isinstance(subject, MCMCKernel):
        return shrink_kernel(subject, fitter)
    # An SVI's copy shares its guide: the copy sets that up, and the user then asks it for samples.
    return ShrunkSVI.of(stock_twin(subject), jaxmem_fitter=fitter)
