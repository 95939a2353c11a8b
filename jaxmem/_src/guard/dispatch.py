"""A program that is about to run: what it needs, and the report on it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from jaxmem._src import compat
from jaxmem._src.calls import reading
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import Jaxpr
from jaxmem._src.cost import bound
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.eager import Eager, eagerly
from jaxmem._src.cost.holders import Holder, total_of
from jaxmem._src.guard import live
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.evaluate import input_avals
from jaxmem._src.jaxprs.source import Stack, UserCode
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.hosts import Hosts
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.reports import assembly, findings, options
from jaxmem._src.reports.contents import Finding, Option
from jaxmem._src.reports.report import Report
from jaxmem._src.reports.spelling import Spelling
from jaxmem._src.sizes import format_budget, format_size

Cure = Callable[[str | None], str]  # from a budget to the line that makes the guard shrink
_MUCH_MORE = 1.25  # how many times its compiled peak an eager program must need to get a note
_A_CAUSE = 0.2  # the share of the peak from which other live arrays are reported as a cause


@dataclasses.dataclass(frozen=True)
class _CommandSpelling(Spelling):
    """Spells each fix as the line that makes the guard shrink.

    The program may be a library's, or a part of a gradient, which the user cannot wrap in `shrink`.
    """

    cure: Cure = str

    def shrink(self, budget: str | None, remedies: tuple[str, ...] | None) -> str:
        return self.cure(budget)


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """A jaxpr, and how it is to run.

    Attributes:
      stack: the user's lines that run it.
      is_eager: whether it runs one operation at a time, and not as one compiled program.
      made: the ids of the arrays that it has made already, if it has begun to run.
    """

    name: str
    jaxpr: Jaxpr
    stack: Stack
    device: Device
    donated: Sequence[int] = ()
    shardings: Sequence[object] = ()
    is_eager: bool = False
    compiler_options: compat.CompilerOptions = ()
    made: Collection[int] = ()

    @functools.cached_property
    def all_bytes(self) -> float:
        return bound.all_bytes(self.jaxpr)

    def others(self) -> list[live.Live]:
        """Returns the live arrays on the device that the program's own figure does not count."""
        return live.on(self.device, self.jaxpr, self.made)

    def hosts(self) -> Hosts:
        """The processes that run it. Each call is a new question for all of them."""
        return Hosts.of(
            f"the guarded {self.name}", input_avals(self.jaxpr), self.shardings, object()
        )

    @property
    def at_most(self) -> float:
        return self.all_bytes * bound.margin(self.device)

    @property
    def known_bound(self) -> float:
        """XLA's peak, if it has been asked for that, and else `at_most`."""
        is_asked = "_problem" in vars(self) and self._problem.unchanged.confirmed
        return self._problem.unchanged.peak_bytes if is_asked else self.at_most

    @property
    def largest_piece(self) -> int:
        """XLA takes all the temporaries in one piece, and each result in another."""
        results = (avals.nbytes(atom.aval) for atom in self.jaxpr.outvars)
        as_run = self._problem.unchanged
        return max(
            [0 if self.is_eager else (as_run.confirmed or as_run.estimate).temp_bytes, *results]
        )

    def mistakes(self) -> list[Finding]:
        """Returns the program's accidental broadcasts, but only if it has a backward pass.

        Outside a loss or a likelihood, such a broadcast is as likely to be meant.
        """
        program = self._program
        is_loss = reading.holds_backward_pass(program)
        return (
            [each for each in findings.accidental_broadcasts(program) if each.stack]
            if is_loss
            else []
        )

    @functools.cached_property
    def _program(self) -> Program:
        names = compat.argument_names(self.jaxpr)
        program = Program.of_jaxpr(self.name, self.jaxpr)
        program = dataclasses.replace(program, compiler_options=self.compiler_options)
        return dataclasses.replace(program, input_names=names, shardings=[*self.shardings])

    @functools.cached_property
    def _problem(self) -> Problem:
        program = self._program
        if not reading.has_users_lines(program):  # one operation, or a library's own program
            program = dataclasses.replace(program, user=UserCode(otherwise=self.stack))
        return Problem(program, Transform(), self.device, Allowance(0), self.donated).trace_now()

    def problem(self, budget: int, beside: Sequence[Holder] = ()) -> Problem:
        return self._problem.within(Allowance(budget, beside=tuple(beside)))

    @functools.cached_property
    def _uncompiled(self) -> Eager:
        return eagerly(self.jaxpr, self.device, holds_variables=False)

    def peak_bytes(self, room: int, confirm: bool | None) -> int:
        """Returns the peak of the unchanged program.

        With `confirm=None`, a jitted program is compiled for XLA's figure if it may not fit `room`.
        """
        if self.is_eager:
            return self._uncompiled.peak_bytes
        problem = self._problem
        is_in_doubt = self.at_most > room
        if is_in_doubt if confirm is None else confirm:
            problem.unchanged.confirm()
        return problem.unchanged.peak_bytes

    def report(
        self, budget: int, beside: Sequence[Holder] = (), cure: Cure | None = None
    ) -> Report:
        """Returns the report on the program. It has advice if `cure` is given."""
        problem, notes = self.problem(budget, beside), []
        if self.is_eager and cure:  # the advice may be to compile it
            problem.unchanged.confirm()
        compiled, whole = problem.whole_peak(problem.unchanged), problem.allowance
        if self.is_eager:
            eager = problem.allowance.peak(self._uncompiled.peak_bytes)
            if eager > _MUCH_MORE * compiled or compiled <= budget < eager:
                held = *self._uncompiled.holders(problem.program.user), *beside
                whole = dataclasses.replace(whole, at_another_time=held)
                notes = [f"It runs outside jax.jit. Under it, it needs {format_size(compiled)}."]
        report = assembly.assemble(problem.within(whole), problem.unchanged, "program", notes)
        confirmed = None if notes else report.confirmed  # XLA's figure holds only under `jit`
        report = dataclasses.replace(report, residual_bytes=None, confirmed=confirmed)
        if report.fits:
            return report
        others, peak = total_of(beside), whole.peak(problem.unchanged.peak_bytes)
        arrays = [each for each in beside if each.label.heading == live.TITLE]
        causes = [live.finding(arrays)] if total_of(arrays) >= _A_CAUSE * peak else []
        if others > max((1 - _A_CAUSE) * peak, budget):  # the program plays no part
            return dataclasses.replace(report, findings=tuple(causes))
        # The findings describe the program under `jit`, so they are dropped if it fits there.
        found = () if problem.fits(problem.unchanged) else report.findings
        advice = self._advice(problem, cure) if cure else []
        return dataclasses.replace(report, findings=(*causes, *found), options=(*advice,))

    def _advice(self, problem: Problem, cure: Cure) -> list[Option]:
        spelling = _CommandSpelling(self.name, cure=cure)
        budget = format_budget(problem.allowance.total, round_up=False)
        if problem.fits(problem.unchanged):
            own = {"summary": "compile it, as jax.jit does", "how": spelling.shrink(budget, None)}
            option = options.of_candidate(problem, problem.unchanged, recommended=True, **own)
            return [dataclasses.replace(option, relative_time=None)]
        advice = options.advise(Search(problem), spelling, only_best=True)
        return [option for option in advice if option.recommended or option.why_not]
