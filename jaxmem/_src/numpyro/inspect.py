"""`jaxmem.numpyro.inspect`: the memory of a model's gradient, or of a whole run."""

from collections.abc import Mapping
from typing import Any

from numpyro.infer import MCMC, SVI, Predictive
from numpyro.infer.mcmc import MCMCKernel

from jaxmem._src.calls.arguments import Args
from jaxmem._src.cost.device import Target, default_device, planning_for
from jaxmem._src.errors import UsageError
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.inspection import Request
from jaxmem._src.numpyro.prediction.report import inspect_predictive
from jaxmem._src.numpyro.sampling.report import inspect_mcmc, inspect_model
from jaxmem._src.numpyro.svi.report import inspect_svi
from jaxmem._src.reports.inspect import check_arguments
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import Budget


def inspect(
    subject: Any,
    args: Args = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: Budget | None = None,
    confirm: bool | None = None,
    device: Target = None,
    measure: bool = False,
) -> Report:
    """Report on the memory of a NumPyro model or of a whole run, without running anything.

    >>> import jax, numpyro, numpyro.distributions as dist
    >>> from numpyro.infer import MCMC, NUTS
    >>> def model(x):
    ...     slope = numpyro.sample("slope", dist.Normal())
    ...     numpyro.deterministic("line", slope * x)
    >>> mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=10_000)
    >>> report = inspect(mcmc, (jax.ShapeDtypeStruct((10**7,), "float32"),))
    >>> round(report.peak_bytes / 1e9), report.holders[0].site, report.findings[0].code
    (800, 'line', 'stored-draws')

    Args:
      subject: a model, for the gradient that NUTS would take; a kernel, for one chain without
        its draws; an MCMC or an SVI, for the whole run; or a Predictive, for one call. It is left
        as it is.
      args: the model's arguments, with no key. A `jax.ShapeDtypeStruct` can stand in for an
        array.
      kwargs: the model's keyword arguments, and those of `run`, such as `extra_fields` and
        `init_params`.
      budget: bytes, or text such as "2GiB" or "50%" of the device. The default is 80%, or the
        subject's own if it came from `jaxmem.numpyro.shrink`.
      confirm: whether to compile the gradient too, and report the total with XLA's own figure
        for it. The default is as for `jaxmem.inspect`.
      device: as for `jaxmem.inspect`. The default is the one that the subject was shrunk for.
      measure: whether to run the options for the gradient after all, and give their times.
    Returns:
      A `jaxmem.Report`, whose holders name the model's sites.

    Raises:
      JaxmemError: if the model cannot be traced.
    """
    check_arguments(args, kwargs, "jaxmem.numpyro.inspect(model, (x,))")
    if fitter := subjects.fitter_of(subject):
        budget = fitter.given_budget if budget is None else budget
        device = fitter.device if device is None else device
    with numpyro_compat.taking_turns, planning_for(device):
        request = Request(default_device().budget_bytes(budget), confirm, device, measure)
        return _inspect(subject, args, dict(kwargs or {}), request)


def _inspect(subject: Any, args: Args, kwargs: dict[str, Any], request: Request) -> Report:
    if isinstance(subject, SVI):
        return inspect_svi(subject, args, kwargs, request)
    if isinstance(subject, MCMC):
        return inspect_mcmc(subject.sampler, subject, args, kwargs, request)
    if isinstance(subject, MCMCKernel):
        return inspect_mcmc(subject, None, args, kwargs, request)
    if isinstance(subject, Predictive):
        return inspect_predictive(subject, args, kwargs, *request[:3])
    if isinstance(subject, type) or not callable(subject):
        raise UsageError(
            "jaxmem.numpyro.inspect takes a model function, a kernel such as NUTS(model), an MCMC, "
            f"an SVI or a Predictive, not a {type(subject).__name__}."
        )
    return inspect_model(subject, args, kwargs, request)
