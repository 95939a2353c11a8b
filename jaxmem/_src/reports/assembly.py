"""The one place where a report is put together from a problem."""

from collections.abc import Sequence

from jaxmem._src.cost import xla
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.holders import Titles, find_holders, scaled_to
from jaxmem._src.cost.timeline import timeline
from jaxmem._src.jaxprs import meshes
from jaxmem._src.planning.problem import Candidate, Problem
from jaxmem._src.reports import findings
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import format_size

_AUTOMATIC_AXES = (
    "Automatic axes are the compiler's to split, so jaxmem asked XLA. The figure is for each "
    "device; the holders share it as they would on one."
)


def assemble(
    problem: Problem,
    as_run: Candidate,
    kind: str,
    notes: Sequence[str] = (),
    titles: Titles | None = None,
) -> Report:
    """The figures, holders and findings of one candidate, with all that shares its budget."""
    program, allowance, needs = problem.program, problem.allowance, as_run.estimate
    peak, copies, confirmed = problem.whole_peak(as_run), allowance.copies, as_run.confirmed
    figures: Estimate | xla.Confirmed = needs
    if program.automatic_devices > 1 and confirmed:
        figures, notes = confirmed, [*notes, _AUTOMATIC_AXES]
    elif meshes.meshes_in(program.jaxpr):
        notes = [*notes, "The figures are for each device."]
    if (free := problem.device.free_bytes()) < peak <= allowance.total:
        notes = [*notes, f"Only {format_size(free)} is free right now."]
    holders = scaled_to(find_holders(needs, program, titles or Titles()), figures.peak_bytes)
    fits = peak <= allowance.total
    # Findings compare the budget with the estimate, so it is scaled. Zero stands for over.
    budget = problem.budget * needs.peak_bytes // max(figures.peak_bytes, 1) if fits else 0
    is_alone = figures is needs and copies == 1 and allowance.subject is None
    return Report(
        program.name,
        kind,
        peak_bytes=allowance.peak(figures.peak_bytes),
        temp_bytes=copies * figures.temp_bytes,
        residual_bytes=copies * needs.residual_bytes,
        value_peak_bytes=problem.value_needs.peak_bytes if kind == "gradient" else None,
        budget_bytes=allowance.total,
        fits=fits,
        confirmed=confirmed and xla.Confirmed(peak, copies * confirmed.temp_bytes),
        holders=tuple(allowance.holders(holders)),
        findings=tuple(findings.diagnose(program, needs, budget)),
        notes=tuple(notes),
        timeline=timeline(needs) if is_alone else (),
    )


def assemble_irreversible(
    problem: Problem, kind: str, notes: Sequence[str], stuck: Problem | None = None
) -> Report:
    """For a problem that has no figures, because reverse mode fails on it or on `stuck`."""
    program, stuck = problem.program, stuck or problem
    loops = findings.irreversible_loops(stuck.program, stuck.irreversible_loops)
    return Report(
        program.name,
        kind,
        value_peak_bytes=problem.value_needs.peak_bytes if kind == "gradient" else None,
        budget_bytes=problem.allowance.total,
        findings=(*loops, *findings.accidental_broadcasts(program)),
        notes=tuple(notes),
    )


def needs_advice(report: Report) -> bool:
    return not report.fits or any(finding.code in findings.CURABLE for finding in report.findings)
