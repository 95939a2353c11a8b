"""One gradient as a NumPyro algorithm takes it, and the report on the run around it."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxmem._src.calls.tracing import Program
from jaxmem._src.cost import xla
from jaxmem._src.cost.eager import Eager, eagerly
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.holders import Holder, find_holders
from jaxmem._src.cost.timeline import timeline
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.numpyro.spelling import AlgorithmSpelling
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.search import Search
from jaxmem._src.reports import findings, options
from jaxmem._src.reports.inspect import confirm_program, free_memory_notes
from jaxmem._src.reports.report import Finding, Option, Report
from jaxmem._src.rewrites.forward_mode import jacobians, remedy
from jaxmem._src.rewrites.remedy import Baseline, Candidate
from jaxmem._src.sizes import format_budget, format_size

_MORE, _MUCH_MORE = 1.05, 1.25
_SMALL_SHARE = 0.2  # of a run: curing a smaller gradient would not help
# The plain report's words, and a modeller's.
_LABELS = {
    "closed-over constants": "the data",
    "argument (closed over)": "the data",
    "argument z": "the latent values",
    "argument params": "the parameters",
    "the results": "the gradient itself",
}


@dataclasses.dataclass
class Case:
    """What is known about a subject and its gradient, for its report.

    Attributes:
      fitter: that of a subject that has been shrunk.
      has_flag: whether NumPyro's own forward mode is on.
      starts_uncompiled: whether NumPyro takes this gradient once outside `jax.jit`.
      set_up: other gradients that it takes once in that way.
    """

    baseline: Baseline
    allowance: Allowance
    spelling: AlgorithmSpelling
    fitter: Fitter | None = None
    has_flag: bool = False
    takes_gradient: bool = True
    starts_uncompiled: bool = False
    set_up: Sequence[Baseline] = ()

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self.baseline, self.allowance, self.fitter.remedies if self.fitter else None)

    @functools.cached_property
    def _as_run(self) -> Candidate | None:
        plain, search = self.baseline.plain, self._search
        if not self.takes_gradient:
            program = self.baseline.objective.program
            return Candidate((), "the value", program, program.jaxpr, self.baseline.value)
        if self.fitter:
            if self.fitter.is_default or plain is None or not search.fits(plain):
                search.extend()
            known = [*filter(None, [plain]), *search.candidates]
            return search.best() or min(known, key=search.peak, default=None)
        mode = jacobians.ForwardMode(self.baseline.objective)
        if self.has_flag and not mode.obstacle():
            return remedy.in_chunks(self.baseline, mode, mode.objective.parameter_count)
        return plain

    def first_gradient(self) -> Eager | None:
        """What it needs outside `jax.jit`, if that is much more."""
        if self._as_run is None:
            return None
        first = eagerly(self._as_run.gradient)
        return first if first.peak_bytes > _MUCH_MORE * self._as_run.estimate.peak_bytes else None

    def shrink_line(self) -> str:
        return self.spelling.shrink(format_budget(self.allowance.total, round_up=False), None)

    def report(self, kind: str, notes: list[str], confirm: bool) -> Report:
        program, allowance, as_run = self.baseline.objective.program, self.allowance, self._as_run
        report = Report(program.name, kind, budget_bytes=allowance.total)
        if kind == "gradient":
            report = dataclasses.replace(report, value_peak_bytes=self.baseline.value.peak_bytes)
        stuck = [self.baseline] if as_run is None else []
        stuck += [each for each in self.set_up if each.plain is None and not self.fitter]
        if stuck:
            loops = findings.irreversible_loops(stuck[0].objective.program, stuck[0].irreversible)
            found = (*loops, *findings.accidental_broadcasts(program))
            advice = self._advice()
            return dataclasses.replace(report, findings=found, options=advice, notes=tuple(notes))
        assert as_run is not None

        needs = as_run.estimate
        peak, holders = allowance.peak(needs.peak_bytes), find_holders(needs, program)
        if allowance.copies > 1 and not self.fitter and (blanks := _blanks(needs)):
            holders.append(Holder(blanks, "XLA's blanks, as set-up and sampling are one program"))
            peak = allowance.peak(needs.peak_bytes + blanks)
        holders, gradient_bytes = allowance.holders(holders), allowance.copies * needs.peak_bytes
        if kind != "gradient" and self.takes_gradient:
            notes[0] += f" Each step takes a gradient, which needs {format_size(gradient_bytes)}."
        if self.fitter and as_run.remedies:
            notes.append(f"jaxmem has shrunk it: {'; '.join(as_run.details)}.")
        floor = 0
        for start, baseline in self._uncompiled_gradients:
            floor = max(floor, start.peak_bytes if start.peak_bytes > _MORE * peak else 0)
            if floor > peak:
                peak, gradient_bytes = floor, floor
                holders = start.holders(baseline.objective.program.user)
        if floor:
            notes.append("The peak is in the first gradient, which NumPyro does not compile.")

        confirmed = None
        if confirm:
            alone = confirm_program(program, as_run.gradient, as_run.estimate)
            self._search.confirmed[as_run] = alone
            whole = max(allowance.peak(alone.peak_bytes), floor)
            confirmed = xla.Confirmed(whole, allowance.copies * alone.temp_bytes)
        fits = (confirmed.peak_bytes if confirmed else peak) <= allowance.total

        matters = gradient_bytes >= _SMALL_SHARE * peak and not (self.fitter and fits)
        found = tuple(_diagnose(program, needs, fits, allowance.total, matters))
        is_curable = any(finding.code in findings.CURABLE for finding in found)
        return dataclasses.replace(
            report,
            peak_bytes=peak,
            temp_bytes=allowance.copies * needs.temp_bytes,
            residual_bytes=allowance.copies * needs.residual_bytes,
            fits=fits,
            confirmed=confirmed,
            holders=tuple(map(_in_a_modellers_words, holders)),
            findings=found,
            timeline=timeline(needs) if kind == "gradient" else (),
            options=self._advice() if matters and (is_curable or not fits) else (),
            notes=(*notes, *free_memory_notes(peak, allowance.total)),
        )

    @functools.cached_property
    def _uncompiled_gradients(self) -> list[tuple[Eager, Baseline]]:
        if self.fitter or not self.takes_gradient:
            return []
        taken = [(each.plain, each) for each in self.set_up]
        taken += [(self._as_run, self.baseline)] if self.starts_uncompiled else []
        return [(eagerly(candidate.gradient), each) for candidate, each in taken if candidate]

    def _advice(self) -> tuple[Option, ...]:
        if not self.takes_gradient:
            return ()
        search, plain = self._search, self.baseline.plain
        self._try_numpyros_flag()
        advice = options.advise(search, self.spelling)
        if plain and search.fits(plain) and not any(option.recommended for option in advice):
            # What is over the budget is not the compiled gradient in reverse mode.
            peak, is_stuck = search.whole_peak(plain), any(not each.plain for each in self.set_up)
            starts = [start.peak_bytes for start, _ in self._uncompiled_gradients]
            if self.has_flag:
                line = "forward_mode_differentiation=False"
                advice.insert(0, Option((), "reverse mode", peak, 1.0, True, line))
            elif is_stuck or max(starts, default=0) > self.allowance.total:
                line = self.shrink_line()
                advice.insert(0, Option((), "fit the first gradient", peak, 1.0, True, line))
        return tuple(advice)

    def _try_numpyros_flag(self) -> None:
        """It takes all the parameters in one pass, which the search does only for a few."""
        search, count = self._search, self.baseline.objective.parameter_count
        search.extend()
        chunked = [c for c in search.candidates if c.chunk is not None and c.chunk < count]
        if self.spelling.flag and chunked and search.fits(chunked[0]):
            whole = remedy.in_chunks(
                self.baseline, jacobians.ForwardMode(self.baseline.objective), count
            )
            if search.fits(whole) and search.saves_much(whole):
                search.candidates = [whole, *(c for c in search.candidates if c not in chunked)]


def _diagnose(
    program: Program, needs: Estimate, fits: bool, budget: int, matters: bool
) -> list[Finding]:
    if not matters:
        return list(findings.accidental_broadcasts(program))
    found = findings.diagnose(program, needs, budget if fits else 0)
    # NumPyro itself closes over the data, so the user has nothing to change.
    return [finding for finding in found if finding.code != "large-constant"]


def _blanks(needs: Estimate) -> int:
    """Where several loops fill stacks of one shape, XLA keeps a blank one to copy from."""
    live = [value for value in needs.main.peak.values if value.node is not None]
    shapes = {
        op: {v.aval: v.nbytes for v in live if v.node and v.node.op == op}
        for op in ("scan", "blank")
    }
    return sum(size for aval, size in shapes["scan"].items() if aval not in shapes["blank"])


def _in_a_modellers_words(holder: Holder) -> Holder:
    name, colon, rest = holder.label.partition(":")
    return dataclasses.replace(holder, label=_LABELS.get(name, name) + colon + rest)
