"""Choose the candidate with which a program fits, and hold the choice against XLA's figure."""

import dataclasses
from collections.abc import Callable

from jaxmem._src.calls.transforms import Transform
from jaxmem._src.errors import JaxmemError, optional
from jaxmem._src.jaxprs import avals, limit, walk
from jaxmem._src.planning import refusal
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.planning.steps import Stage
from jaxmem._src.rewrites.remedy import Proposal, Role

Check = Callable[[Candidate], bool]  # whether a candidate fits; it may compile to find out


def confirmed(problem: Problem) -> tuple[Search, Candidate]:
    """The best candidate that fits by XLA's figure. Raises BudgetError if there is none."""
    # A user who gave no budget need not wait on CPU for a compile of what surely fits.
    unless_sure = problem.saves_anyway and not problem.device.is_accelerator

    def passes(candidate: Candidate) -> bool:
        return candidate.fits_when_compiled(problem.budget, unless_sure)

    search = Search(_shortened(problem))
    if (chosen := choose(search, passes)) is None:
        raise refusal.no_gradient(search)
    if not problem.fits(chosen) and (last := _last_word(least := _for_the_least(problem), passes)):
        search, chosen = least, last
    if problem.fits(chosen):
        return search, chosen
    if problem.program.automatic_devices > 1 and not chosen.has_verdict:
        raise JaxmemError(
            f"jaxmem cannot tell whether {problem.program.name} fits. Only XLA knows how "
            f"automatic axes are split, and it cannot be asked: {chosen.obstacle}."
        )
    raise refusal.over_budget(search, chosen)


def by_estimates(problem: Problem) -> tuple[Search, Candidate]:
    """A candidate that seems to fit, or else the smallest. Nothing is compiled for it."""
    search = Search(_shortened(problem))
    if (chosen := choose(search, problem.fits)) is None:
        raise refusal.no_gradient(search)
    return search, chosen


def choose(search: Search, passes: Check) -> Candidate | None:
    """The best that `passes`, or else the smallest. None if nothing can run at all."""
    problem = search.problem
    fits_as_it_is = (
        problem.is_runnable
        and (problem.device.is_accelerator or problem.unchanged.is_near(problem.budget))
        and passes(problem.unchanged)
    )
    if problem.saves_anyway or not fits_as_it_is:
        search.extend()
        while best := search.best():
            if passes(best):
                return best
            search.extend()
    return problem.unchanged if fits_as_it_is else _last_word(search, passes)


def _last_word(search: Search, passes: Check) -> Candidate | None:
    """XLA is asked about the close ones and the smallest, whatever their estimates say."""
    known = sorted(search.known(), key=lambda each: (each.is_last_resort, each.estimate.seconds))
    smallest = min(known, key=lambda candidate: candidate.estimate.peak_bytes, default=None)
    for candidate in known:
        if (candidate is smallest or candidate.is_near(search.problem.budget)) and passes(
            candidate
        ):
            return candidate
    judged = [each for each in known if each.has_verdict]
    return min(judged or known, key=lambda candidate: candidate.peak_bytes, default=None)


def _for_the_least(problem: Problem) -> Search:
    """A search that is the same for every budget, so that the budget which a refusal names is met.

    Remedies cut to the budget, so another budget's search may never come to the same rewrite.
    """
    program = problem.program
    arguments = sum(map(avals.nbytes, program.input_avals)) // program.automatic_devices
    lowest = _shortened(problem.within(Allowance(arguments)).allowing(problem.remedies))
    if lowest.is_runnable:  # savings are judged against it, and some budgets have compiled it
        lowest.unchanged.confirm()
    search = Search(lowest)
    search.extend()
    search.problem = lowest.within(problem.allowance)
    return search


def _shortened(problem: Problem) -> Problem:
    """Shortens a long program now if any plan would, since its own gradient is slow to trace."""
    for remedy in problem.remedies:
        if remedy.role is not Role.SHORTENS or not limit.is_long(problem.program.jaxpr):
            continue
        # The search meets these failures again, and explains them.
        with optional("shorten the program", JaxmemError, NotImplementedError, ValueError):
            start = Stage.first(problem)
            if isinstance(proposal := next(remedy.propose(start, problem.budget), None), Proposal):
                candidate = problem.cost(start.after(proposal.steps).rewrite)
                is_shorter = 2 * candidate.length < walk.Tally()(problem.program.jaxpr)
                is_needed = problem.saves_anyway or not candidate.is_near(problem.budget)
                if is_shorter and is_needed and not walk.holds_tracers(candidate.jaxpr):
                    return problem.after(candidate)
    return problem


def search_after_differentiation(problem: Problem) -> Search | None:
    """For a loss with a `custom_vjp`: the search on its gradient, where the rule is plain code."""
    program = problem.program
    if not (problem.is_runnable and walk.find(program.jaxpr, "custom_vjp_call")):
        return None
    gradient = dataclasses.replace(program, jaxpr=problem.unchanged.jaxpr)
    search = Search(
        Problem(gradient, Transform(), problem.device, problem.allowance, problem.donated)
    )
    search.extend()
    return search if search.best() else None
