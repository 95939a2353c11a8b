"""One gradient as a NumPyro algorithm takes it, and the report on the run around it."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxmem._src.calls.tracing import CLOSED_OVER, Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Jaxpr
from jaxmem._src.cost.device import Target, default_device
from jaxmem._src.cost.eager import Eager, eagerly
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import ZERO_FILL
from jaxmem._src.cost.holders import Holder, Label, Titles, find_holders
from jaxmem._src.numpyro.fitter import Fitter
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.choice import choose
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.ranking import saves_much
from jaxmem._src.planning.refusal import NoGradient
from jaxmem._src.planning.search import Search
from jaxmem._src.reports import options
from jaxmem._src.reports.assembly import (
    assemble,
    assemble_irreversible,
    confirm_as_asked,
    needs_advice,
)
from jaxmem._src.reports.contents import Finding, Option, decisive_bytes
from jaxmem._src.reports.report import Report
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.rewrites.forward_mode.jacobians import ForwardMode
from jaxmem._src.rewrites.forward_mode.remedy import FORWARD_MODE, chunk_of, in_chunks
from jaxmem._src.rewrites.remedy import Remedy
from jaxmem._src.sizes import format_budget, format_size

# A run outside `jax.jit` is reported as the peak if it needs `_MORE` times the compiled peak. The
# first gradient gets a note if it needs `_MUCH_MORE` times the compiled gradient.
_MORE, _MUCH_MORE = 1.05, 1.25
_SMALL_SHARE = 0.2  # of a run's peak. A gradient that is smaller gets no advice.
FLAG = "forward_mode_differentiation=True"
TITLES = Titles(
    {CLOSED_OVER: "the data", "z": "the latent values", "params": "the parameters"},
    constants="the data",
    results="the gradient itself",
)


class Request(NamedTuple):
    """The options of `jaxmem.numpyro.inspect`, with the budget in bytes."""

    budget: int
    confirm: bool | None
    device: Target
    measure: bool


class _Uncompiled(NamedTuple):
    name: str
    needs: Eager


@dataclasses.dataclass(frozen=True)
class AlgorithmSpelling(Spelling):
    """Spells the fixes as a NumPyro user types them.

    `name` is the expression to wrap in `shrink`, such as "NUTS(model)".
    """

    module = "jaxmem.numpyro"
    # The code that turns on NumPyro's own forward mode, or None if that would miss a gradient.
    flag: str | None = None

    def forward_mode(self, chunk: int, parameters: int) -> str | None:
        return self.flag if chunk == parameters else None


@dataclasses.dataclass
class Inspection:
    """What is known about a subject and its gradient, for its report.

    Attributes:
      fitter: the subject's `Fitter`, or None if the subject has not been shrunk.
      confirm: as the user gave it to `inspect`.
      has_flag: whether NumPyro's own forward mode is on.
      starts_uncompiled: whether NumPyro takes this gradient once outside `jax.jit`.
      set_up: other gradients that NumPyro takes once outside `jax.jit`.
      forward_runs: the runs of the model and the guide that NumPyro makes outside `jax.jit`.
      proxy: the set-up of the Taylor proxy of HMCECS, which it does not compile either.
    """

    problem: Problem
    spelling: AlgorithmSpelling
    confirm: bool | None
    fitter: Fitter | None = None
    has_flag: bool = False
    takes_gradient: bool = True
    starts_uncompiled: bool = False
    set_up: Sequence[Problem] = ()
    forward_runs: Sequence[Jaxpr] = ()
    proxy: Sequence[Jaxpr] = ()

    @property
    def parameter_count(self) -> int:
        return self.problem.transform.parameter_count(self.problem.program)

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self.fitter.set_for(self.problem) if self.fitter else self.problem)

    @functools.cached_property
    def _as_run(self) -> Candidate | None:
        problem = self.problem
        if not self.takes_gradient:
            return Candidate(dataclasses.replace(problem.start, transform=Transform()))
        if self.fitter:
            with contextlib.suppress(NoGradient):
                return choose(self._search.problem, self.confirm)[1]
        if self.has_flag and (forwards := self._with_numpyros_flag()):
            return forwards
        return problem.unchanged if problem.is_runnable else None

    def _with_numpyros_flag(self) -> Candidate | None:
        """Returns the gradient as NumPyro's forward mode takes it, with all parameters at once.

        Returns None if forward mode cannot be used.
        """
        mode = ForwardMode(self.problem.program, self.problem.transform)
        return None if mode.obstacle() else self.problem.cost(in_chunks(mode.parameter_count))

    def first_gradient(self) -> Eager | None:
        """Returns the gradient's memory outside `jax.jit`, or None unless that is much more."""
        if self._as_run is None:
            return None
        first = eagerly(self._as_run.jaxpr, self.problem.device)
        return first if first.peak_bytes > _MUCH_MORE * self._as_run.estimate.peak_bytes else None

    def shrink_line(self) -> str:
        return self.spelling.shrink(
            format_budget(self.problem.allowance.total, round_up=False), None
        )

    def report(self, kind: str, notes: list[str]) -> Report:
        problem, allowance, as_run = self.problem, self.problem.allowance, self._as_run
        stuck = [each for each in self.set_up if not each.is_runnable and not self.fitter]
        if as_run is None or stuck:
            report = assemble_irreversible(problem, kind, notes, stuck[0] if as_run else None)
            return dataclasses.replace(report, options=self._advice())

        confirm_as_asked(problem, as_run, self.confirm)
        gradient_bytes = allowance.copies * as_run.peak_bytes
        if kind != "gradient" and self.takes_gradient:
            notes[0] += f" Each step takes a gradient, which needs {format_size(gradient_bytes)}."
        if self.fitter and as_run.rewrite.remedies:
            notes.append(f"jaxmem has shrunk it: {'; '.join(as_run.rewrite.details)}.")
        if allowance.copies > 1 and not self.fitter:
            zeros = _zero_filled_buffers(as_run.estimate).times(allowance.copies)
            allowance = dataclasses.replace(allowance, beside=(*allowance.beside, zeros))
        start = max(self._uncompiled, key=lambda each: each.needs.peak_bytes, default=None)
        if start and start.needs.peak_bytes > min(
            _MORE * allowance.peak(as_run.peak_bytes),
            max(allowance.total, allowance.peak(as_run.peak_bytes)),
        ):
            allowance = allowance.or_at_another_time(start.needs.holders(problem.program.user))
            gradient_bytes = start.needs.peak_bytes
            notes.append(f"The peak is in {start.name}, which NumPyro does not compile.")

        report = assemble(problem.within(allowance), as_run, kind, notes, TITLES)
        is_small = gradient_bytes < _SMALL_SHARE * (decisive_bytes(report) or 0)
        matters = not is_small and not (self.fitter and report.fits)
        # NumPyro itself closes over the data, so the user cannot change a large constant.
        found = [
            each
            for each in report.findings
            if each.code == "accidental-broadcast" or (matters and each.code != "large-constant")
        ]
        advice = (
            self._advice() if self.spelling.measure or (matters and needs_advice(report)) else ()
        )
        return dataclasses.replace(report, findings=tuple(found), options=advice)

    @functools.cached_property
    def _uncompiled(self) -> list[_Uncompiled]:
        if self.fitter:
            return []
        taken = [each.unchanged for each in self.set_up if each.is_runnable]
        taken += [self._as_run] if self._as_run and self.starts_uncompiled else []
        gradients = [each.jaxpr for each in taken if self.takes_gradient]
        kinds = {
            "the first gradient": gradients,
            "the forward run that finds the sites": self.forward_runs,
            "the Taylor proxy's expansion": self.proxy,
        }
        return [
            _Uncompiled(name, eagerly(jaxpr, self.problem.device))
            for name, jaxprs in kinds.items()
            for jaxpr in jaxprs
        ]

    @property
    def set_up_bytes(self) -> int:
        return max((each.needs.peak_bytes for each in self._uncompiled), default=0)

    @property
    def peak_bytes(self) -> int:
        """The peak of the whole run, with XLA's figure for the gradient if it has been compiled."""
        step = self._as_run.peak_bytes if self._as_run else 0
        return max(self.problem.allowance.peak(step), self.set_up_bytes)

    @property
    def step_bytes(self) -> int:
        """The bytes of all the gradients that run at once."""
        return self.problem.allowance.copies * self._as_run.peak_bytes if self._as_run else 0

    def _advice(self) -> tuple[Option, ...]:
        if not self.takes_gradient:
            return ()
        problem = self.problem
        self._prefer_numpyros_flag()
        advice = options.advise(self._search, self.spelling, self.confirm)
        if problem.unchanged_peak <= problem.budget and not any(
            each.recommended for each in advice
        ):
            # The compiled reverse-mode gradient fits, so the cause is elsewhere, such as NumPyro's
            # forward mode or the set-up.
            peak = problem.whole_peak(problem.unchanged)
            is_stuck = not all(each.is_runnable for each in self.set_up)
            if self.has_flag:
                line = "forward_mode_differentiation=False"
                advice.insert(0, Option((), "reverse mode", peak, 1.0, True, line))
            elif is_stuck or self.set_up_bytes > problem.allowance.total:
                line = self.shrink_line()
                advice.insert(0, Option((), "fit the set-up", peak, 1.0, True, line))
        return tuple(advice)

    def _prefer_numpyros_flag(self) -> None:
        """Offers NumPyro's forward mode in place of ours, if it fits and saves much.

        NumPyro's flag is preferred because the user then needs no jaxmem.
        """
        search, problem = self._search, self.problem
        search.extend()
        ours = [c for c in search.candidates if chunk_of(c.rewrite)]
        forwards = (c for c in search.candidates if c.rewrite.remedies == (FORWARD_MODE.name,))
        if self.spelling.flag and any(map(problem.fits, forwards)):
            whole = self._with_numpyros_flag()
            if whole and problem.fits(whole) and saves_much(problem, whole):
                search.candidates = [whole, *(c for c in search.candidates if c not in ours)]


def with_other_program(
    allowance: Allowance, program: Program, remedies: Sequence[Remedy], results: str
) -> Allowance:
    """Returns `allowance` with the memory of another program, if no rewrite makes that fit.

    A deterministic site can need more than the gradient, even when it is shrunk.
    """
    if not allowance.for_program:
        return allowance
    problem = Problem(program, Transform(), default_device(), allowance, remedies=remedies)
    if problem.fits(chosen := choose(problem, confirm=False)[1]):
        return allowance
    titles = TITLES._replace(results=results)
    held = find_holders(chosen.estimate, chosen.shares(), chosen.peak_bytes, program, titles)
    return allowance.or_at_another_time(allowance.holders(held))


def with_findings(report: Report, found: list[Finding]) -> Report:
    """Adds findings to a report. Accidental broadcasts come first, and then the largest causes."""
    findings = sorted(
        [*report.findings, *found],
        key=lambda each: (each.code != "accidental-broadcast", -(each.bytes or float("inf"))),
    )
    return dataclasses.replace(report, findings=tuple(findings))


def _zero_filled_buffers(needs: Estimate) -> Holder:
    """Returns a holder of one zero-filled buffer for each shape of scan output at the peak.

    Where several scans fill outputs of one shape, XLA keeps a buffer of zeros to copy from. Buffers
    that the estimate already counts are left out.
    """
    live = [(value, value.node.op) for value in needs.main.peak.values if value.node is not None]
    counted = {value.aval for value, op in live if op == ZERO_FILL}
    stacks = {value.aval: value.nbytes for value, op in live if op == "scan"}
    label = Label("zero-filled buffers for its scans' outputs, which set-up and sampling share")
    return Holder(sum(size for aval, size in stacks.items() if aval not in counted), label)
