"""Choose the candidate with which a program fits, and check the choice against XLA's figure."""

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


def best_that_fits(problem: Problem) -> tuple[Search, Candidate]:
    """Returns the search and its best candidate that fits, by XLA's figure where that is needed.

    Raises BudgetError if no candidate fits.
    """
    # On a CPU, a user who gave no budget is spared the compile of a candidate that surely fits.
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
    """Returns the search, and a candidate that fits by its estimate or else the smallest.

    It compiles only where there is no usable estimate: see `Candidate.needs_compiler`.
    """
    search = Search(_shortened(problem))
    if (chosen := choose(search, problem.fits)) is None:
        raise refusal.no_gradient(search)
    return search, chosen


def choose(search: Search, passes: Check) -> Candidate | None:
    """Returns the best candidate that `passes`, or else the smallest. None if none can run."""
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
    """Gives the near misses and the smallest candidate a last check, as an estimate can be high.

    Returns the fastest of them that `passes`, with the last resorts tried last. If none passes, it
    returns the smallest that XLA has judged, or the smallest of all if XLA has judged none.
    """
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
    """Searches for the least memory, with the size of the arguments as its budget.

    Remedies size their proposals to the budget, so each budget leads to other rewrites. This search
    is the same for all of them, so a user who passes the budget that a refusal names gets a plan.
    """
    program = problem.program
    arguments = sum(map(avals.nbytes, program.input_avals)) // program.automatic_devices
    lowest = _shortened(problem.within(Allowance(arguments)).allowing(problem.remedies))
    if lowest.is_runnable:  # use XLA's figure for it always, not only after some budgets' searches
        lowest.unchanged.confirm()
    search = Search(lowest)
    search.extend()
    search.problem = lowest.within(problem.allowance)
    return search


def _shortened(problem: Problem) -> Problem:
    """Returns the problem with a long program shortened, if any plan would have to shorten it.

    That saves tracing the gradient of the long program, which is slow.
    """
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
    """Searches the gradient's jaxpr, in which the rule of a `custom_vjp` is ordinary equations.

    Returns None if the loss has no `custom_vjp` or no gradient, or if no rewrite is worth having.
    """
    program = problem.program
    if not (problem.is_runnable and walk.find(program.jaxpr, "custom_vjp_call")):
        return None
    gradient = dataclasses.replace(program, jaxpr=problem.unchanged.jaxpr)
    search = Search(
        Problem(gradient, Transform(), problem.device, problem.allowance, problem.donated)
    )
    search.extend()
    return search if search.best() else None
