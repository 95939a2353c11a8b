"""Choose the candidate with which a program fits, and check the choice against XLA's figure."""

import copy
import dataclasses

from jaxmem._src.errors import BudgetError, JaxmemError, optional
from jaxmem._src.jaxprs import avals, limit, walk
from jaxmem._src.planning import refusal
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.rewrites.remedy import Goal, Proposal, Role

_MOST_FOR_THE_LEAST = 3  # candidates that are compiled, from the smallest by the estimate
_WORTH_A_COMPILE = 0.8  # of the least so far


def best_that_may_fit(problem: Problem) -> tuple[Search, Candidate]:
    """As `best_that_fits`, but it does not refuse what shardings that JAX hides could make fit.

    Such inputs count as whole on each device. If that is too much, it takes a nearly smallest plan.
    """
    try:
        return best_that_fits(problem)
    except BudgetError as error:
        program, total = problem.program, problem.allowance.total
        most = program.automatic_devices * total
        if not program.hides_shardings or error.smallest_bytes > most:
            raise
        wider = dataclasses.replace(
            problem.allowance, total=min(error.smallest_bytes + total, most)
        )
    return best_that_fits(problem.within(wider))


def best_that_fits(problem: Problem) -> tuple[Search, Candidate]:
    """Returns the search and its best candidate that fits, by XLA's figure where that is needed.

    Raises BudgetError if no candidate fits.
    """
    # A user who gave no budget is spared the compile of a candidate that surely fits.
    confirm = None if problem.saves_anyway else True
    search, chosen = choose(problem, confirm)
    if problem.fits(chosen):
        return search, chosen
    search, chosen = least(problem)
    if fitting := _last_word(search, confirm):
        return search, fitting
    if problem.program.automatic_devices > 1 and not chosen.has_verdict:
        raise JaxmemError(
            f"jaxmem cannot tell whether {problem.program.name} fits. Only XLA knows how "
            f"automatic axes are split, and it cannot be asked: {chosen.why_unconfirmed}."
        )
    raise refusal.over_budget(search, chosen)


def choose(problem: Problem, confirm: bool | None) -> tuple[Search, Candidate]:
    """Returns the search, and its best candidate that fits or else its smallest.

    `confirm` is as in `Problem.fits`. It raises if no candidate has a gradient.
    """
    search = Search(problem := _shortened(problem))
    fits_as_it_is = problem.fits_unchanged(confirm)
    wants_more = problem.saves_anyway or problem.is_only_for_speed or not fits_as_it_is
    if wants_more and (best := search.find(confirm)):
        return search, best
    if fits_as_it_is:
        return search, problem.unchanged
    if not (known := search.known()):
        raise refusal.no_gradient(search)
    if fitting := _last_word(search, confirm):
        return search, fitting
    judged = [each for each in known if each.has_verdict]
    return search, min(judged or known, key=lambda candidate: candidate.peak_bytes)


def _last_word(search: Search, confirm: bool | None) -> Candidate | None:
    """Gives the near misses and the smallest candidate a last check, as an estimate can be high.

    Returns the fastest of them that fits, with the last resorts tried last.
    """
    problem = search.problem
    known = sorted(search.known(), key=lambda each: (each.is_last_resort, each.estimate.seconds))
    smallest = min(known, key=lambda candidate: candidate.estimate.peak_bytes, default=None)
    near = (c for c in known if c is smallest or c.has_verdict or problem.is_near(c))
    return next((each for each in near if problem.fits(each, confirm)), None)


def least(problem: Problem) -> tuple[Search, Candidate]:
    """Returns the search for the least memory, and its smallest candidate by XLA's figure.

    Remedies size their proposals to the budget, so each budget leads to other rewrites. This search
    has the size of the arguments or the results for its budget, and so is the same whatever was
    asked for. A user who passes the budget that a refusal names gets a plan.
    """
    found, key = problem.start.least_plans, tuple(remedy.action for remedy in problem.remedies)
    if key not in found:
        found[key] = _search_for_the_least(problem)
    search, smallest = copy.copy(found[key][0]), found[key][1]
    search.problem = search.problem.within(problem.allowance)
    return search, smallest


def _search_for_the_least(problem: Problem) -> tuple[Search, Candidate]:
    program = problem.program
    ends = (sum(map(avals.nbytes, each)) for each in (program.input_avals, program.output_avals))
    floor = Allowance(max(ends) // program.automatic_devices)
    lowest = _shortened(problem.changing(allowance=floor, saves_anyway=False))
    if lowest.is_runnable:
        lowest.unchanged.confirm()
    (search := Search(lowest)).extend()
    if not (known := sorted(search.known(), key=lambda each: each.estimate.peak_bytes)):
        raise refusal.no_gradient(search)
    judged = [lowest.unchanged] if lowest.is_runnable else []
    for each in known[:_MOST_FOR_THE_LEAST]:
        if each is known[0] or all(
            each.expected_bytes < _WORTH_A_COMPILE * c.peak_bytes for c in judged
        ):
            each.confirm()
            judged.append(each)
    return search, min(judged, key=lambda candidate: candidate.peak_bytes)


def _shortened(problem: Problem) -> Problem:
    """Returns the problem with a long program shortened, if any plan would have to shorten it.

    That saves tracing the gradient of the long program, which is slow.
    """
    for remedy in problem.remedies:
        if remedy.role is not Role.SHORTENS or not limit.is_long(problem.program.jaxpr):
            continue
        # The search meets these failures again, and explains them.
        with optional("shorten the program", JaxmemError, NotImplementedError, ValueError):
            proposal = next(remedy.propose(problem.start, Goal(problem.budget)), None)
            if isinstance(proposal, Proposal):
                short = problem.cost(proposal.steps)
                is_shorter = 2 * short.length < walk.Tally()(problem.program.jaxpr)
                is_needed = problem.saves_anyway or not problem.is_near(short)
                if is_shorter and is_needed and not walk.holds_tracers(short.jaxpr):
                    return problem.starting_from(short.stage)
    return problem
