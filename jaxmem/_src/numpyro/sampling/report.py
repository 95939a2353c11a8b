"""The report on a model, a kernel or a whole MCMC."""

import dataclasses
from typing import Any

from numpyro.infer import MCMC, NUTS

from jaxmem._src.calls.arguments import Args
from jaxmem._src.errors import UsageError
from jaxmem._src.numpyro import abstract_run, run_costs, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.abstract_run import AbstractRun
from jaxmem._src.numpyro.draws import report as draw_reports
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.inspection import (
    FLAG,
    AlgorithmSpelling,
    Inspection,
    Request,
    with_findings,
    with_other_program,
)
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.numpyro.sampling import findings as run_findings
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.numpyro.sampling.kernels import first_chain
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.sizes import MIB, format_size, plural


def inspect_model(model: Any, args: Args, kwargs: dict[str, Any], request: Request) -> Report:
    budget, confirm, device, measure = request
    subjects.check_is_model(model, args, kwargs)
    shapes = abstract_run.of_kernel(kernel := NUTS(model), args, kwargs, None)
    gradient = shapes.largest
    name = gradient.variable
    spelling = AlgorithmSpelling(
        f"NUTS({name})", device=device, measure=measure, flag=f"NUTS({name}, {FLAG})"
    )
    sampler = numpyro_compat.sampler_in(kernel)
    allowance = run_costs.of_mcmc(budget, sampler, Chains(), gradient.parameters, Draws())
    chain = Inspection(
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
    report = Inspection(gradient.problem.within(Allowance(budget)), spelling, confirm).report(
        "gradient", [*notes]
    )
    if report.fits and chain.peak_bytes > budget:  # the gradient fits, but a chain does not
        return chain.report("mcmc", [f"One chain of NUTS, over {count}."])
    return report


def inspect_mcmc(
    kernel: Any, mcmc: MCMC | None, args: Args, kwargs: dict[str, Any], request: Request
) -> Report:
    budget, confirm, device, measure = request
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
    gradient, sampler = shapes.largest, numpyro_compat.sampler_in(kernel)

    keyword = "potential_fn=" if numpyro_compat.potential_fn_of(kernel) else ""
    heeds = sampler is not None and sampler.heeds_forward_mode
    flag = f"{sampler.algorithm}({keyword}{gradient.variable}, {FLAG})" if sampler else None
    spelling = AlgorithmSpelling(
        "mcmc" if mcmc else "kernel", device=device, measure=measure, flag=flag if heeds else None
    )

    def inspection_for(draws: Draws, fitter: Fitter | None) -> Inspection:
        allowance = run_costs.of_mcmc(budget, sampler, chains, gradient.parameters, draws)
        return Inspection(
            gradient.problem.within(_with_draw(allowance, shapes, fitter)),
            spelling,
            confirm,
            fitter,
            has_flag=heeds and sampler is not None and sampler.forward_mode,
            takes_gradient=subjects.takes_gradients(kernel),
            starts_uncompiled=chains.at_once == 1,
            forward_runs=shapes.forward_runs,
            proxy=[each.jaxpr for each in shapes.proxy],
        )

    notes = [_describe_run(mcmc, type(kernel).__name__)]
    notes += [run_findings.PROXY_NOTE] if numpyro_compat.has_unknown_proxy(kernel) else []
    if mcmc:
        draws = Draws.of(mcmc, shapes, extra_fields)
        report = draw_reports.report(mcmc, draws, inspection_for, notes)
    else:
        report = inspection_for(Draws(), fitter).report("mcmc", notes)
    if report.fits and numpyro_compat.has_unknown_proxy(
        kernel
    ):  # the proxy's memory is not counted
        report = dataclasses.replace(report, fits=None)
    peak = decisive_bytes(report) or 0
    found = sampler and run_findings.about_dense_mass(
        sampler, chains, gradient.parameters, peak, budget
    )
    report = with_findings(report, [*(found or ())])
    later = run_findings.about_log_likelihood(mcmc, shapes, args, kwargs, budget) if mcmc else ()
    return dataclasses.replace(report, findings=(*report.findings, *later))


def _with_draw(allowance: Allowance, shapes: AbstractRun, fitter: Fitter | None) -> Allowance:
    assert shapes.postprocess is not None
    remedies = fitter.remedies if fitter else REMEDIES
    for program in shapes.proxy:
        allowance = with_other_program(allowance, program, remedies, "the Taylor proxy")
    return with_other_program(allowance, shapes.postprocess, remedies, "the values of one draw")


def _describe_run(mcmc: MCMC | None, algorithm: str) -> str:
    if mcmc is None:
        return f"One chain of {algorithm}. To count the chains and the draws, inspect the MCMC."
    method = getattr(mcmc.chain_method, "__name__", mcmc.chain_method)
    draws = plural(numpyro_compat.draws_a_chain(mcmc), "draw")
    how = f", {method}" if mcmc.num_chains > 1 else ""
    return f"{algorithm}: {plural(mcmc.num_chains, 'chain')} x {draws}{how}."
