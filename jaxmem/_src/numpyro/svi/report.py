"""The report on an SVI."""

import dataclasses
from typing import Any

from numpyro.infer import SVI

from jaxmem._src.calls.arguments import Args
from jaxmem._src.numpyro import abstract_run, run_costs, subjects
from jaxmem._src.numpyro import compat as numpyro_compat
from jaxmem._src.numpyro.inspection import (
    FLAG,
    AlgorithmSpelling,
    Inspection,
    Request,
    with_findings,
)
from jaxmem._src.numpyro.sampling import findings as run_findings
from jaxmem._src.reports.contents import decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import plural


def inspect_svi(svi: SVI, args: Args, kwargs: dict[str, Any], request: Request) -> Report:
    budget, confirm, device, measure = request
    has_flag = kwargs.pop("forward_mode_differentiation", False)
    start = kwargs.pop("init_params", None)
    for keyword in "progress_bar", "stable_update", "init_state":
        kwargs.pop(keyword, None)

    def inspection_for(loss: Any) -> tuple[Inspection, Any]:
        stock = subjects.stock_twin(svi)
        stock.loss = loss
        shapes = abstract_run.of_svi(stock, args, kwargs, start)
        gradient = shapes.largest
        set_up = [each.problem for each in shapes.set_up]
        # `run`'s `forward_mode_differentiation` does not apply to an autoguide's set-up.
        is_enough = all(each.unchanged_peak <= budget for each in set_up)
        flag = f"svi.run(..., {FLAG})" if is_enough else None
        spelling = AlgorithmSpelling("svi", device=device, measure=measure, flag=flag)
        allowance = run_costs.of_svi(budget, shapes.state, gradient.parameters)
        fitter = subjects.fitter_of(svi)
        inspection = Inspection(
            gradient.problem.within(allowance),
            spelling,
            confirm,
            fitter,
            has_flag,
            set_up=set_up,
            forward_runs=shapes.forward_runs,
        )
        return inspection, gradient.parameters

    inspection, parameters = inspection_for(svi.loss)
    particles = plural(getattr(svi.loss, "num_particles", 1), "particle")
    notes = [f"{type(svi.loss).__name__} with {particles}."]
    report = inspection.report("svi", notes)
    is_stuck = report.fits is False and not any(option.recommended for option in report.options)
    if is_stuck and (in_turn := numpyro_compat.with_particles_in_turn(svi.loss)):
        other = inspection_for(in_turn)[0].report("svi", [*notes])
        cures = [
            dataclasses.replace(each, summary=subjects.IN_TURN, how=inspection.shrink_line())
            for each in other.options
            if each.recommended
        ]
        if inspection.fitter and other.fits:
            report = other
        report = dataclasses.replace(report, options=(*cures, *report.options))
    peak = decisive_bytes(report) or 0
    return with_findings(report, [*run_findings.about_full_rank_guide(parameters, peak, budget)])
