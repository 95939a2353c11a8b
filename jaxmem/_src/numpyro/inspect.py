"""`jaxmem.numpyro.inspect`: the memory of a model's gradient, or of a whole run."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpyro.infer import MCMC, NUTS, SVI, Predictive
from numpyro.infer.mcmc import MCMCKernel

from jaxmem._src.calls.arguments import Args
from jaxmem._src.cost.device import Target, default_device, planning_for
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.numpyro import abstract_run, draw_reports, run_costs, run_findings, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.abstract_run import AbstractRun
from jaxmem._src.numpyro.case import AlgorithmSpelling, Case, with_postprocessing
from jaxmem._src.numpyro.chains import Chains
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.kernels import first_chain
from jaxmem._src.numpyro.predictive_report import inspect_predictive
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.inspect import check_arguments
from jaxmem._src.reports.report import Report
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.sizes import MIB, Budget, format_size, plural

_FLAG = "forward_mode_differentiation=True"


def inspect(
    subject: Any,
    args: Args = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: Budget | None = None,
    confirm: bool | None = None,
    device: Target = None,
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
        request = _Request(default_device().budget_bytes(budget), confirm, device)
        return _inspect(subject, args, dict(kwargs or {}), request)


class _Request(NamedTuple):
    budget: int
    confirm: bool | None
    device: Target


def _inspect(subject: Any, args: Args, kwargs: dict[str, Any], request: _Request) -> Report:
    if isinstance(subject, SVI):
        return _inspect_svi(subject, args, kwargs, request)
    if isinstance(subject, MCMC):
        return _inspect_mcmc(subject.sampler, subject, args, kwargs, request)
    if isinstance(subject, MCMCKernel):
        return _inspect_mcmc(subject, None, args, kwargs, request)
    if isinstance(subject, Predictive):
        return inspect_predictive(subject, args, kwargs, *request)
    if isinstance(subject, type) or not callable(subject):
        raise UsageError(
            "jaxmem.numpyro.inspect takes a model function, a kernel such as NUTS(model), an MCMC, "
            f"an SVI or a Predictive, not a {type(subject).__name__}."
        )
    return _inspect_model(subject, args, kwargs, request)


def _inspect_model(model: Any, args: Args, kwargs: dict[str, Any], request: _Request) -> Report:
    budget, confirm, device = request
    subjects.check_is_model(model, args, kwargs)
    shapes = abstract_run.of_kernel(kernel := NUTS(model), args, kwargs, None)
    gradient = _largest(shapes)
    name = _variable(gradient)
    spelling = AlgorithmSpelling(f"NUTS({name})", device=device, flag=f"NUTS({name}, {_FLAG})")
    sampler = numpyro_compat.sampler_in(kernel)
    allowance = run_costs.of_mcmc(budget, sampler, Chains(), gradient.parameters, Draws())
    chain = Case(
        gradient.problem.within(_with_draw(allowance, shapes, None)),
        spelling,
        confirm,
        starts_uncompiled=True,
        forward_runs=shapes.forward_runs,
    )
    count = plural(chain.parameter_count, "latent value")
    notes = [f"It has {count}. NUTS takes this gradient at each step."]
    if (first := chain.first_gradient()) is not None and first.peak_bytes > 64 * MIB:
        notes.append(
            f"NumPyro takes the first one uncompiled, which needs {format_size(first.peak_bytes)}."
        )
    report = Case(gradient.problem.within(Allowance(budget)), spelling, confirm).report(
        "gradient", [*notes]
    )
    if report.fits and chain.peak_bytes > budget:  # a gradient that fits is then of no use
        return chain.report("mcmc", [f"One chain of NUTS, over {count}."])
    return report


def _with_draw(allowance: Allowance, shapes: AbstractRun, fitter: Fitter | None) -> Allowance:
    assert shapes.postprocess is not None
    return with_postprocessing(
        allowance, shapes.postprocess, fitter.remedies if fitter else REMEDIES
    )


def _inspect_mcmc(
    kernel: Any, mcmc: MCMC | None, args: Args, kwargs: dict[str, Any], request: _Request
) -> Report:
    budget, confirm, device = request
    fitter, chains = subjects.fitter_of(kernel), Chains.of_run(mcmc) if mcmc else Chains()
    kernel, extra_fields = subjects.stock_copy(kernel), kwargs.pop("extra_fields", ())
    start = first_chain(kwargs.pop("init_params", None), bool(mcmc and mcmc.num_chains > 1))
    if numpyro_compat.potential_fn_of(kernel) and start is None:
        if len(args) != 1:
            raise UsageError(
                'A kernel with a potential_fn needs its start: kwargs={"init_params": ...}.'
            )
        start, args = args[0], []
    if mcmc:
        shapes = abstract_run.of_mcmc(mcmc, args, kwargs, start)
    else:
        shapes = abstract_run.of_kernel(kernel, args, kwargs, start)
    gradient, sampler = _largest(shapes), numpyro_compat.sampler_in(kernel)

    keyword = "potential_fn=" if numpyro_compat.potential_fn_of(kernel) else ""
    heeds = sampler is not None and sampler.heeds_forward_mode
    flag = f"{sampler.algorithm}({keyword}{_variable(gradient)}, {_FLAG})" if sampler else None
    spelling = AlgorithmSpelling(
        "mcmc" if mcmc else "kernel", device=device, flag=flag if heeds else None
    )

    def case_for(draws: Draws, fitter: Fitter | None) -> Case:
        allowance = run_costs.of_mcmc(budget, sampler, chains, gradient.parameters, draws)
        return Case(
            gradient.problem.within(_with_draw(allowance, shapes, fitter)),
            spelling,
            confirm,
            fitter,
            has_flag=heeds and sampler is not None and sampler.forward_mode,
            takes_gradient=subjects.takes_gradients(kernel),
            starts_uncompiled=chains.at_once == 1,
            forward_runs=shapes.forward_runs,
        )

    notes = [_describe_run(mcmc, type(kernel).__name__)]
    notes += [run_findings.PROXY_NOTE] if numpyro_compat.has_proxy(kernel) else []
    if mcmc:
        draws = Draws.of(mcmc, shapes, extra_fields)
        report = draw_reports.report(mcmc, draws, case_for, notes)
    else:
        report = case_for(Draws(), fitter).report("mcmc", notes)
    if report.fits and numpyro_compat.has_proxy(kernel):  # it has not been counted
        report = dataclasses.replace(report, fits=None)
    peak = decisive_bytes(report) or 0
    found = sampler and run_findings.about_dense_mass(
        sampler, chains, gradient.parameters, peak, budget
    )
    return _with_findings(report, [*(found or ())])


def _describe_run(mcmc: MCMC | None, algorithm: str) -> str:
    if mcmc is None:
        return f"One chain of {algorithm}. To count the chains and the draws, inspect the MCMC."
    method = getattr(mcmc.chain_method, "__name__", mcmc.chain_method)
    draws = plural(numpyro_compat.draws_a_chain(mcmc), "draw")
    how = f", {method}" if mcmc.num_chains > 1 else ""
    return f"{algorithm}: {plural(mcmc.num_chains, 'chain')} x {draws}{how}."


def _inspect_svi(svi: SVI, args: Args, kwargs: dict[str, Any], request: _Request) -> Report:
    budget, confirm, device = request
    has_flag = kwargs.pop("forward_mode_differentiation", False)
    start = kwargs.pop("init_params", None)
    for keyword in "progress_bar", "stable_update", "init_state":
        kwargs.pop(keyword, None)

    def case_for(loss: Any) -> tuple[Case, Any]:
        stock = subjects.stock_twin(svi)
        stock.loss = loss
        shapes = abstract_run.of_svi(stock, args, kwargs, start)
        gradient = _largest(shapes)
        set_up = [each.problem for each in shapes.set_up]
        # The flag of `run` does not reach an autoguide's set-up.
        is_enough = all(each.unchanged_peak <= budget for each in set_up)
        flag = f"svi.run(..., {_FLAG})" if is_enough else None
        spelling = AlgorithmSpelling("svi", device=device, flag=flag)
        allowance = run_costs.of_svi(budget, shapes.state, gradient.parameters)
        fitter = subjects.fitter_of(svi)
        case = Case(
            gradient.problem.within(allowance),
            spelling,
            confirm,
            fitter,
            has_flag,
            set_up=set_up,
            forward_runs=shapes.forward_runs,
        )
        return case, gradient.parameters

    case, parameters = case_for(svi.loss)
    particles = plural(getattr(svi.loss, "num_particles", 1), "particle")
    notes = [f"{type(svi.loss).__name__} with {particles}."]
    report = case.report("svi", notes)
    is_stuck = report.fits is False and not any(option.recommended for option in report.options)
    if is_stuck and (in_turn := numpyro_compat.with_particles_in_turn(svi.loss)):
        other = case_for(in_turn)[0].report("svi", [*notes])
        cures = [
            dataclasses.replace(each, summary=subjects.IN_TURN, how=case.shrink_line())
            for each in other.options
            if each.recommended
        ]
        if case.fitter and other.fits:
            report = other
        report = dataclasses.replace(report, options=(*cures, *report.options))
    peak = decisive_bytes(report) or 0
    return _with_findings(report, [*run_findings.about_full_rank_guide(parameters, peak, budget)])


def _largest(shapes: abstract_run.AbstractRun) -> abstract_run.Gradient:
    if not shapes.gradients:
        raise JaxmemError(
            "jaxmem cannot reach this kernel's potential. Inspect the model instead, or give its "
            "potential to jaxmem.inspect."
        )
    return max(shapes.gradients, key=lambda gradient: gradient.problem.unchanged_peak)


def _variable(gradient: abstract_run.Gradient) -> str:
    name = gradient.problem.program.name
    return name if name.isidentifier() else "model"


def _with_findings(report: Report, found: list[Any]) -> Report:
    """A mistake comes first, and then the largest cause."""
    findings = sorted(
        [*report.findings, *found],
        key=lambda each: (each.code != "accidental-broadcast", -(each.bytes or float("inf"))),
    )
    return dataclasses.replace(report, findings=tuple(findings))
