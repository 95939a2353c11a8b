"""From a problem to its plan: take a saved one, or search for one and save it."""

import dataclasses
from typing import NamedTuple

from jaxmem._src.planning import choice, measuring, ranking, refusal, saved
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
      plain_peak_bytes: the peak of the function as written. None if that has no gradient, or was
        too long to analyse.
      relative_time: its time, divided by that of the function as written. None in the same cases.
      changes: one line for each change, which names the user's source line if there is one.
      notes: what could not be done, and why.
      grad: whether the figures are for the function's gradient, and not for one call of it.
      cached: whether it was taken from JAX's persistent compilation cache, with no search.
      measured: whether it was chosen by timing. Otherwise `relative_time` is a prediction. A
        function that does not fit as written is never run: its time is scaled from a plan's.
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

    def __str__(self) -> str:
        figure = f"{format_size(self.peak_bytes)} ({'by XLA' if self.confirmed else 'estimated'})"
        if not self.remedies:
            figure += " as written"
        elif self.plain_peak_bytes is not None:
            figure += f", down from {format_size(self.plain_peak_bytes)}"
        budget = format_size(self.budget_bytes)
        subject = "the gradient" if self.grad else "one call"
        headline = f"{self.name}: {subject} needs {figure}. It fits the {budget} budget."
        return "\n  ".join([headline, *self.changes, *self.notes])


class Solution(NamedTuple):
    """A plan, and the rewrite that it describes.

    `peak_bytes` is for one run of the rewrite. The plan's own peak counts all of the `Allowance`.
    """

    plan: Plan
    rewrite: Rewrite
    peak_bytes: int
    problem: Problem


def solve(problem: Problem) -> Solution:
    """Loads the saved plan, or searches for one and saves it. Raises BudgetError if none fits."""
    entry = saved.Entry(problem)
    result, rewrite = (known := entry.load()) or _search(problem, entry)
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
        cached=bool(known and entry.file),
        measured=result.measured,
    )
    return Solution(plan, rewrite, result.peak_bytes, problem)


def _search(problem: Problem, entry: saved.Entry) -> tuple[saved.Result, Rewrite]:
    search, chosen = choice.best_that_fits(problem)
    timed, on_timing = measuring.race(search.problem, chosen) if problem.is_timed else ([], None)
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
    # A later process may be able to compile it, or to time it.
    has_failed = (chosen.why_unconfirmed and problem.device.handle) or (
        problem.is_timed and not timed
    )
    if problem.is_rewritable and not has_failed:
        entry.save(result, rewrite)
    return result, rewrite
