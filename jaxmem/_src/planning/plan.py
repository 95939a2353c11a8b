"""From a problem to its plan: take a saved one, or search for one and save it."""

import dataclasses
import warnings
from typing import NamedTuple

import jax

from jaxmem._src.planning import choice, measuring, ranking, refusal, saved
from jaxmem._src.planning.hosts import Hosts
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.steps import Rewrite
from jaxmem._src.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `shrink` does to a function for one shape of its arguments. Print it.

    Attributes:
      name: the name of the function.
      remedies: the names of the remedies applied. Empty if the function is unchanged.
      peak_bytes: the peak under this plan.
      confirmed: whether `peak_bytes` is XLA's own figure, and not an estimate.
      budget_bytes: the budget that it fits.
      plain_peak_bytes: the peak of the function as written, which may be an estimate. None if that
        has no gradient, or was too long to analyse.
      relative_time: its time, divided by that of the function as written. None in the same cases.
      changes: one line for each change, which names the user's source line if there is one.
      notes: what could not be done, and why.
      grad: whether the figures are for the function's gradient, and not for one call of it.
      cached: whether it was taken from JAX's persistent compilation cache, with no search.
      measured: whether it was chosen by timing. Otherwise `relative_time` is a prediction. A
        function that does not fit as written is never run: its time is scaled from a plan's.
      subject: what the figures are for, such as "the run", if that is more than the function.
    """

    name: str
    remedies: tuple[str, ...]
    peak_bytes: int
    confirmed: bool
    budget_bytes: int
    plain_peak_bytes: int | None
    relative_time: float | None
    changes: tuple[str, ...]
    notes: tuple[str, ...]
    grad: bool = True
    cached: bool = False
    measured: bool = False
    subject: str | None = None

    def __str__(self) -> str:
        figure = f"{format_size(self.peak_bytes)} ({'by XLA' if self.confirmed else 'estimated'})"
        if not self.changes and not self.remedies:
            figure += " as written"
        elif self.plain_peak_bytes is not None:
            figure += f", down from about {format_size(self.plain_peak_bytes)}"
        budget = format_size(self.budget_bytes)
        subject = self.subject or ("the gradient" if self.grad else "one call")
        verdict = f"It fits the {budget} budget."
        if self.peak_bytes > self.budget_bytes:
            verdict = f"That is with whole inputs on each device. Sharded, it may fit {budget}."
        headline = f"{self.name}: {subject} needs {figure}. {verdict}"
        return "\n  ".join([headline, *self.changes, *self.notes])


class Solution(NamedTuple):
    """A plan, and the rewrite that it describes.

    `peak_bytes` is for one run of the rewrite. The plan's own peak counts all of the `Allowance`.
    """

    plan: Plan
    rewrite: Rewrite
    peak_bytes: int
    problem: Problem


def solve(problem: Problem, hosts: Hosts | None = None) -> Solution:
    """Loads the saved plan, or searches for one and saves it. Raises BudgetError if none fits."""
    program, request = problem.program, jax.process_count() > 1 and saved.key(problem)
    hosts = hosts or Hosts.of(program.name, program.input_avals, program.shardings, request)
    problem = problem.within(problem.allowance.leaving(min(hosts.gather(problem.budget))))
    known = (entry := saved.Entry(problem)).load()
    if not entry.was_timed_here and len({*hosts.gather(known and known[0].steps)}) > 1:
        known = None
    result, rewrite = known or _search(problem, entry, hosts)
    whole, plain = problem.allowance.peak, result.plain_peak_bytes
    plan = Plan(
        name=problem.program.name,
        remedies=rewrite.remedies,
        peak_bytes=whole(result.peak_bytes),
        confirmed=result.confirmed,
        budget_bytes=problem.allowance.total,
        plain_peak_bytes=None if plain is None else whole(plain),
        relative_time=result.relative_time,
        changes=rewrite.details,
        notes=result.notes,
        grad=bool(problem.transform.parameters),
        cached=bool(known and entry.is_on_disk),
        measured=result.measured,
    )
    if program.hides_shardings and plan.peak_bytes > plan.budget_bytes:
        warnings.warn(
            f"jaxmem cannot tell whether {program.name} fits, since JAX hides how its arguments "
            "are sharded. It takes one of the smallest plans. For a checked and faster one, first "
            "call .plan(*args) with the sharded arrays or their shapes.",
            RuntimeWarning,
            stacklevel=1,
        )
    return Solution(plan, rewrite, result.peak_bytes, problem)


def _search(problem: Problem, entry: saved.Entry, hosts: Hosts) -> tuple[saved.Result, Rewrite]:
    with hosts.failing_together():
        start, (search, chosen) = problem.start, choice.best_that_may_fit(problem)
    timed, on_timing = (
        measuring.race(search.problem, chosen, hosts) if problem.is_timed else ([], None)
    )
    problem, rewrite = search.problem, (chosen := timed[0] if timed else chosen).rewrite
    knows_original = problem.is_runnable and not problem.start.rewrite.steps
    notes = *refusal.obstacles(search, rewrite.remedies), rewrite.risk, chosen.caveat(), on_timing
    result = saved.Result(
        steps=rewrite.steps,
        peak_bytes=chosen.peak_bytes,
        confirmed=chosen.confirmed is not None,
        plain_peak_bytes=problem.unchanged.peak_bytes if knows_original else None,
        relative_time=ranking.relative_time(problem, chosen) if knows_original else None,
        notes=tuple(filter(None, notes)),
        measured=bool(timed),
    )
    if hosts.processes:  # their devices may differ, so the first has the last word
        result = saved.Result.of_data(hosts.gather(result)[0])
        rewrite = start.apply(result.steps).rewrite
    # A later process may be able to compile it, or to time it.
    has_failed = (chosen.why_unconfirmed and problem.device.handle) or (
        problem.is_timed and not timed
    )
    if problem.is_rewritable and not has_failed:
        entry.save(result, rewrite)
    return result, rewrite
