"""The one place where a report is put together from a problem."""

import dataclasses
from collections.abc import Sequence

from jaxmem._src.cost import xla
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.holders import Titles, find_holders
from jaxmem._src.cost.timeline import timeline
from jaxmem._src.jaxprs import meshes, walk
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.reports import findings, workspaces
from jaxmem._src.reports.report import Report
from jaxmem._src.sizes import format_size

_MOST_TO_WAIT_FOR = 20_000  # unrolled equations: compile time grows faster than their number
_AUTOMATIC_AXES = (
    "Automatic axes are the compiler's to split, so jaxmem asked XLA. The figure is for each "
    "device; the holders share it as they would on one."
)
_UNSPLIT = (
    "There is no verdict, since only XLA knows how automatic axes are split. The figure is for one "
    "device that does the work of all {}."
)


def confirm_as_asked(problem: Problem, candidate: Candidate, confirm: bool | None) -> None:
    """Compiles the candidate or not, as the `confirm` option of `inspect` says.

    With None it compiles, unless the candidate surely fits on a CPU or is very long.
    """
    if confirm is None and not (candidate.has_verdict or candidate.needs_compiler):
        if problem.needs_no_compile(candidate):
            return
        if (length := walk.longest_stretch(candidate.jaxpr)) > _MOST_TO_WAIT_FOR:
            candidate.why_unconfirmed = (
                f"its {length:,} unrolled operations could take minutes to compile. Pass "
                "confirm=True to wait for that"
            )
    if confirm is not False or candidate.needs_compiler:
        candidate.confirm(is_required=bool(confirm))


def assemble(
    problem: Problem,
    as_run: Candidate,
    kind: str,
    notes: Sequence[str] = (),
    titles: Titles | None = None,
) -> Report:
    """Builds the report on the candidate `as_run`, counting all else that shares its budget."""
    program, allowance, needs = problem.program, problem.allowance, as_run.estimate
    peak, copies, confirmed = problem.whole_peak(as_run), allowance.copies, as_run.confirmed
    figures: Estimate | xla.Confirmed = needs
    if program.automatic_devices > 1 and confirmed:
        figures, notes = confirmed, [*notes, _AUTOMATIC_AXES]
    elif program.automatic_devices > 1:
        notes = [*notes, _UNSPLIT.format(program.automatic_devices)]
    elif meshes.meshes_in(program.jaxpr):
        notes = [*notes, "The figures are for each device."]
    fits = peak <= allowance.total and not as_run.out_of_memory
    has_verdict = as_run.has_verdict or not as_run.needs_compiler
    is_unsplit = program.automatic_devices > 1 and not has_verdict
    notes = [
        *notes,
        *filter(None, [as_run.caveat(), _shortage(problem.device, peak) if fits else None]),
    ]
    notes += filter(None, [problem.device.why_budget(allowance.total)])
    notes += workspaces.warnings(as_run.jaxpr, problem, allowance.total - peak) if fits else []
    if confirmed and confirmed.host_bytes:
        notes.append(f"It also keeps {format_size(copies * confirmed.host_bytes)} on the host.")
    shares, decisive = as_run.shares(), confirmed or needs
    holders = find_holders(needs, shares, decisive.peak_bytes, program, titles or Titles())
    # The shares under automatic axes are those of one device, so the budget is scaled to them.
    sharing = needs if figures is confirmed else decisive
    budget = problem.budget * sharing.peak_bytes // max(decisive.peak_bytes, 1)
    is_alone = figures is needs and copies == 1 and allowance.purpose is None
    is_at_peak = peak > allowance.peak(0) or not allowance.at_another_time
    compiled_bytes = copies * decisive.peak_bytes if is_at_peak else 0
    found = findings.diagnose(program, needs, shares, sharing, budget, fits)
    if is_unsplit:  # the other findings would give sizes that ignore the sharding
        found = [*findings.accidental_broadcasts(program)]
    return Report(
        program.name,
        kind,
        peak_bytes=allowance.peak(figures.peak_bytes),
        temp_bytes=copies * figures.temp_bytes,
        residual_bytes=copies * needs.residual_bytes,
        value_peak_bytes=problem.start.value_needs.peak_bytes if kind == "gradient" else None,
        budget_bytes=allowance.total,
        fits=fits if has_verdict else None,
        confirmed=confirmed
        and xla.Confirmed(peak, copies * confirmed.temp_bytes, copies * confirmed.host_bytes),
        holders=tuple(allowance.holders(holders)),
        findings=tuple(found),
        notes=tuple(notes),
        timeline=timeline(needs) if is_alone and not as_run.is_misjudged else (),
        device=problem.device.name,
        unconfirmed_bytes=peak - compiled_bytes if confirmed else 0,
    )


def _shortage(device: Device, peak: int) -> str | None:
    if (free := device.free_bytes()) >= peak:
        return None
    if device.is_present:
        return f"Only {format_size(free)} is free right now."
    return f"But JAX may use only {format_size(free)} of {device.name}."


def assemble_irreversible(
    problem: Problem, kind: str, notes: Sequence[str], stuck: Problem | None = None
) -> Report:
    """Builds a report with no peak, because reverse mode fails on `problem` or on `stuck`."""
    program, stuck = problem.program, stuck or problem
    loops = findings.irreversible_loops(stuck.program, stuck.start.irreversible_loops)
    return Report(
        program.name,
        kind,
        value_peak_bytes=problem.start.value_needs.peak_bytes if kind == "gradient" else None,
        budget_bytes=problem.allowance.total,
        findings=(*loops, *findings.accidental_broadcasts(program)),
        notes=tuple(notes),
        device=problem.device.name,
    )


def needs_advice(report: Report) -> bool:
    is_over = report.fits is False or (report.fits is None and bool(report.findings))
    return is_over or any(finding.code in findings.CURABLE for finding in report.findings)


def with_notes(report: Report, *notes: str) -> Report:
    return dataclasses.replace(report, notes=(*report.notes, *notes))
