"""The report on a whole MCMC: where its draws are stored, and where else they could go."""

import dataclasses
from collections.abc import Callable

from numpyro.infer import MCMC

from jaxmem._src.cost import host
from jaxmem._src.cost.device import default_device
from jaxmem._src.cost.holders import total_of
from jaxmem._src.numpyro import subjects
from jaxmem._src.numpyro.draws import folder as folders
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.inspection import Inspection
from jaxmem._src.numpyro.run_costs import Draws
from jaxmem._src.numpyro.sampling import findings as run_findings
from jaxmem._src.numpyro.sampling.chains import Chains
from jaxmem._src.reports.contents import Option, decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.sizes import format_size

InspectionFor = Callable[[Draws, Fitter | None], Inspection]


def report(mcmc: MCMC, draws: Draws, inspection_for: InspectionFor, notes: list[str]) -> Report:
    fitter, folder = subjects.fitter_of(mcmc), getattr(mcmc, "jaxmem_folder", None)
    inspection = inspection_for(draws, fitter)
    budget = inspection.problem.allowance.total
    of_all = draws.collected_bytes * mcmc.num_chains // Chains.of_run(mcmc).stored
    has_host = not default_device().shares_host_memory and of_all <= host.capacity()

    def in_stretches(*more: str) -> Report:
        own = fitter or Fitter(
            subjects.ModelCode.of(mcmc), budget, tuple(remedy.name for remedy in REMEDIES)
        )
        return inspection_for(draws.in_stretches(budget), own).report("mcmc", [*notes, *more])

    if folder:
        free = folders.free_bytes(folder)
        lack = f" But its disk has only {format_size(free)} free." * (free < of_all)
        found = in_stretches(f"The {format_size(of_all)} of draws go to {folder}.{lack}")
        return dataclasses.replace(found, fits=found.fits and not lack)

    summary = 0 if fitter else run_findings.summary_bytes(draws)
    afterwards = [f"Afterwards, print_summary needs {format_size(summary)} more."] * bool(summary)
    found = inspection.report("mcmc", [*notes, *afterwards])
    if fitter and has_host and found.fits is False:
        return in_stretches(f"The {format_size(of_all)} of draws go to the host.")

    peak = decisive_bytes(found) or inspection.peak_bytes
    stored = [*run_findings.about_draws(mcmc, draws, peak, budget, _room(inspection, draws))]
    options = found.options
    if stored and inspection.takes_gradient and (moved := in_stretches()).fits:
        line = inspection.shrink_line()
        if has_host and not found.fits:
            summary_of_option = "keep the draws on the host"
        else:
            summary_of_option, line = "keep the draws on disk", f'{line[:-1]}, draws="draws")'
        is_best = not found.fits and not any(each.recommended for each in options)
        option = Option((), summary_of_option, decisive_bytes(moved), None, is_best, line)
        options = (option, *options) if is_best else (*options, option)
    stored += [] if fitter else run_findings.about_summary(draws, budget)
    return dataclasses.replace(found, findings=(*found.findings, *stored), options=options)


def _room(inspection: Inspection, draws: Draws) -> int:
    """Returns the most bytes that the draws may take, for the run to fit with no other change."""
    allowance = inspection.problem.allowance
    if inspection.set_up_bytes > allowance.total:
        return -1
    beside = total_of(allowance.beside) - draws.collected_bytes
    earlier = draws.nbytes - draws.collected_bytes
    return min(allowance.total - inspection.step_bytes - beside, (allowance.total - earlier) // 2)
