"""Choose the rewrite with which a program fits, and hold the choice against XLA's figure."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxmem._src.calls.transforms import Transform
from jaxmem._src.cost.holders import Titles, find_holders
from jaxmem._src.errors import BudgetError, JaxmemError, optional
from jaxmem._src.jaxprs import avals, source, walk
from jaxmem._src.planning import ranking
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.problem import Candidate, Problem
from jaxmem._src.planning.search import Search, is_long
from jaxmem._src.rewrites.registry import REMEDIES
from jaxmem._src.rewrites.remedy import Remedy
from jaxmem._src.rewrites.roll_loop.remedy import ROLL_LOOP, rolled
from jaxmem._src.sizes import format_budget, format_size


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `shrink` does to a function for one shape of its arguments. Print it.

    Attributes:
      name: the function's.
      remedies: the names of those applied. Empty if the function is unchanged.
      peak_bytes: the peak under this plan.
      confirmed: whether `peak_bytes` is XLA's own figure, and not an estimate.
      budget_bytes: the budget that it fits.
      plain_peak_bytes: the peak as written, or None if that has no gradient or was too long to
        look at.
      relative_time: the predicted time, over the time as written, or None as above.
      changes: what was done, in the user's own lines.
      notes: what could not be done, and why.
      grad: whether the figures are for the function's gradient, and not for one call of it.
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
    plan: Plan
    chosen: Candidate
    problem: Problem


def solve(
    problem: Problem, remedies: Sequence[Remedy] = REMEDIES, saves_anyway: bool = False
) -> Solution:
    """Raises BudgetError if nothing fits.

    Args:
      saves_anyway: take any large saving that costs little time, also if the program fits. That is
        for a user who gave no budget, and who on CPU need not wait for a compile if it surely fits.
    """
    search = Search(_roll_long_loops_first(problem, remedies, saves_anyway), remedies)
    unless_sure = saves_anyway and not problem.device.is_accelerator
    passes = functools.partial(search.problem.fits_when_compiled, unless_sure=unless_sure)
    if (chosen := choose(search, saves_anyway, passes)) is None:
        raise _no_gradient(search)
    if not search.problem.fits(chosen):
        least = _search_for_the_least(problem, remedies)
        if last := _last_word(least, passes):
            search, chosen = least, last
    if not search.problem.fits(chosen):
        if problem.program.automatic_devices > 1 and not chosen.has_verdict:
            raise JaxmemError(
                f"jaxmem cannot tell whether {problem.program.name} fits. Only XLA knows how "
                f"automatic axes are split, and it cannot be asked: {chosen.obstacle}."
            )
        raise over_budget(search, chosen)
    return Solution(_plan(search, chosen), chosen, problem)


def by_estimates(problem: Problem, remedies: Sequence[Remedy]) -> tuple[Search, Candidate]:
    """A candidate that seems to fit, or else the smallest. Nothing is compiled for it."""
    search = Search(_roll_long_loops_first(problem, remedies, saves_anyway=False), remedies)
    if (chosen := choose(search, False, search.problem.fits)) is None:
        raise _no_gradient(search)
    return search, chosen


def _search_for_the_least(problem: Problem, remedies: Sequence[Remedy]) -> Search:
    """The same candidates for every budget, so that the budget which a refusal names is met.

    Remedies cut to the budget, so another budget's search may never come to the same rewrite.
    """
    program = problem.program
    arguments = sum(map(avals.nbytes, program.input_avals)) // program.automatic_devices
    lowest = problem.within(Allowance(arguments))
    lowest = _roll_long_loops_first(lowest, remedies, saves_anyway=False)
    if lowest.is_runnable:  # savings are judged against it, and some budgets have compiled it
        lowest.confirm(lowest.unchanged)
    search = Search(lowest, remedies)
    search.extend()
    search.problem = search.problem.within(problem.allowance)
    return search


def _roll_long_loops_first(
    problem: Problem, remedies: Sequence[Remedy], saves_anyway: bool
) -> Problem:
    """Roll now if any plan would, so that the unrolled gradient, which is slow, is not traced."""
    program, tally = problem.program, walk.Tally()
    if ROLL_LOOP in remedies and is_long(program):
        # The search meets these failures again, and explains them.
        with optional("roll the loop", JaxmemError, NotImplementedError, ValueError):
            if rewrite := rolled(problem.loopable_program, problem.transform):
                candidate = problem.measure(rewrite)
                is_shorter = 2 * tally(candidate.jaxpr) < tally(program.jaxpr)
                is_needed = saves_anyway or not problem.is_within_reach(candidate)
                if is_shorter and is_needed and not walk.holds_tracers(candidate.jaxpr):
                    return problem.after(candidate)
    return problem


def choose(
    search: Search, saves_anyway: bool, passes: Callable[[Candidate], bool]
) -> Candidate | None:
    """The best that `passes`, or else the smallest. None if nothing can run at all."""
    problem = search.problem
    fits_as_it_is = (
        problem.is_runnable
        and (problem.device.is_accelerator or problem.is_within_reach(problem.unchanged))
        and passes(problem.unchanged)
    )
    if saves_anyway or not fits_as_it_is:
        search.extend()
        while best := search.best():
            if passes(best):
                return best
            search.extend()
    return problem.unchanged if fits_as_it_is else _last_word(search, passes)


def _last_word(search: Search, passes: Callable[[Candidate], bool]) -> Candidate | None:
    """XLA is asked about the close ones and the smallest, whatever their estimates say."""
    problem = search.problem
    known = sorted(search.known(), key=lambda candidate: candidate.estimate.seconds)
    smallest = min(known, key=lambda candidate: candidate.estimate.peak_bytes, default=None)
    for candidate in known:
        if (candidate is smallest or problem.is_within_reach(candidate)) and passes(candidate):
            return candidate
    return min(
        [each for each in known if each.has_verdict] or known, key=problem.peak, default=None
    )


def _plan(search: Search, chosen: Candidate) -> Plan:
    problem, rewrite = search.problem, chosen.rewrite
    knows_original = problem.is_runnable and not problem.previous
    return Plan(
        name=problem.program.name,
        remedies=rewrite.remedies,
        peak_bytes=problem.whole_peak(chosen),
        confirmed=chosen.confirmed is not None,
        budget_bytes=problem.allowance.total,
        plain_peak_bytes=problem.whole_peak(problem.unchanged) if knows_original else None,
        relative_time=ranking.relative_time(problem, chosen) if knows_original else None,
        changes=rewrite.details,
        notes=(*_notes(search, rewrite.remedies), *filter(None, [rewrite.risk, caveat(chosen)])),
        grad=bool(problem.transform.parameters),
    )


def caveat(candidate: Candidate) -> str | None:
    """Why a figure is not XLA's, if it had to be or if the device is an accelerator."""
    device = candidate.estimate.device
    if candidate.refusal:
        return f"XLA refuses to compile it, for lack of memory: {candidate.refusal}"
    if candidate.confirmed or not (device.is_accelerator or candidate.obstacle):
        return None
    reason = candidate.obstacle or "XLA was not asked"
    doubt = "" if device.is_modelled else f" The estimate can be far off on {device.name}."
    return f"This is jaxmem's estimate, and not XLA's figure: {reason}.{doubt}"


def _notes(search: Search, remedies: Sequence[str] = ()) -> tuple[str, ...]:
    """The obstacles to these remedies, or to all if none is given."""
    return tuple(
        f"{obstacle.summary}: {obstacle.reason}"
        for obstacle in search.obstacles
        if not remedies or obstacle.remedy in remedies
    )


def over_budget(search: Search, smallest: Candidate) -> BudgetError:
    program, allowance = search.problem.program, search.problem.allowance
    least, is_gradient = search.problem.whole_peak(smallest), search.problem.transform.parameters
    whole = allowance.subject or ("gradient" if is_gradient else None)
    subject = f"The {whole} of" if whole else "One call of"
    lines = [
        f"{subject} {program.name} does not fit in {format_size(allowance.total)}. The least that "
        f"it can be brought to is {format_size(least)} ({smallest.rewrite.summary}), held by:"
    ]
    shares = search.problem.shares(smallest)
    holders = find_holders(smallest.estimate, shares, smallest.peak_bytes, program, Titles())
    for holder in allowance.holders(holders)[:3]:
        place = f"{holder.stack[0]}  " if holder.stack else ""
        site = f'site "{holder.site}"  ' if holder.site else ""
        lines.append(f"  {format_size(holder.bytes):>8}  {place}{site}{holder.label}")
    lines += [*_notes(search), *filter(None, [caveat(smallest)])]
    for each in search.risky[-1:]:
        if search.problem.fits(each) and search.problem.fits_when_compiled(each):
            size, name = format_size(search.problem.whole_peak(each)), each.rewrite.remedies[0]
            lines.append(f'remedies=["{name}"] takes {size}, but {each.rewrite.risk}.')
    if program.automatic_devices > 1 and not any(program.shardings):
        lines.append(
            "Under jax.jit, how automatic axes are sharded is hidden, so this is for one device "
            "doing it all. Call .plan(*args) with the sharded arrays first."
        )
    lines.append(f'Raise the budget to "{format_budget(least)}", or make these smaller.')
    return BudgetError("\n".join(lines), allowance.total, least)


def _no_gradient(search: Search) -> JaxmemError:
    program = search.problem.program
    loop = search.problem.irreversible_loops[0].stack(program.user)
    lines = [
        f"{program.name} has no gradient, because reverse mode cannot pass through this loop of "
        f"unknown length:{source.quote(loop)}",
        *_notes(search),
        "Write it as a jax.lax.scan or jax.lax.fori_loop with a fixed number of steps.",
    ]
    return JaxmemError("\n".join(lines))


def search_after_differentiation(problem: Problem) -> Search | None:
    """For a loss with a `custom_vjp`: the search on its gradient, where the rule is plain code."""
    program = problem.program
    if not (problem.is_runnable and walk.find(program.jaxpr, "custom_vjp_call")):
        return None
    gradient = dataclasses.replace(program, jaxpr=problem.unchanged.jaxpr)
    search = Search(
        dataclasses.replace(problem, program=gradient, transform=Transform(), call=None)
    )
    search.extend()
    return search if search.best() else None
