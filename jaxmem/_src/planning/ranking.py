"""Which candidate is best, and whether it is worth having at all."""

from collections.abc import Sequence

from jaxmem._src.jaxprs.limit import MANY_EQUATIONS
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.sizes import MIB

LARGE_SAVING = 2  # times less memory
SMALLEST_SAVING = MIB
_LITTLE_TIME = 2  # times that of the unchanged program
_MUCH_SHORTER = 0.8  # of the equations: if more are left, others go first
_NEARLY_ALL = 20  # times less memory: beyond that, time matters more than the last few percent


def best(problem: Problem, candidates: Sequence[Candidate]) -> Candidate | None:
    """The fastest that fits. If the program fits already: a large saving that costs little."""
    fitting = [c for c in candidates if problem.fits(c) and not c.is_last_resort]
    if problem.unchanged_peak > problem.budget:
        fitting = fitting or [c for c in candidates if problem.fits(c)]
        # One that compiles much faster is preferred, even if it runs slower.
        eligible = [c for c in fitting if saves_compiling(problem, c)] or fitting
    else:
        cheap = [c for c in fitting if c.estimate.seconds <= _LITTLE_TIME * problem.needs.seconds]
        short = [c for c in cheap if saves_compiling(problem, c)]
        saving = [c for c in short or cheap if saves_much(problem, c)] or short
        least = min((c.peak_bytes for c in saving), default=0)
        enough = max(LARGE_SAVING * least, problem.unchanged_peak / _NEARLY_ALL)
        eligible = [c for c in saving if c.peak_bytes <= enough]
    return min(eligible, key=lambda candidate: candidate.estimate.seconds, default=None)


def saves_much(problem: Problem, candidate: Candidate) -> bool:
    before, after = problem.unchanged_peak, candidate.peak_bytes
    return before >= LARGE_SAVING * after and before - after >= SMALLEST_SAVING


def saves_compiling(problem: Problem, candidate: Candidate) -> bool:
    """Whether it turns a long program into one of at most a quarter of the length."""
    is_long = problem.is_runnable and problem.unchanged.length >= 2 * MANY_EQUATIONS
    return is_long and problem.unchanged.length >= 4 * candidate.length


def is_much_shorter(problem: Problem, candidate: Candidate) -> bool:
    """Whether the code that it has shortened was a good part of the program."""
    return candidate.length <= _MUCH_SHORTER * problem.unchanged.length


def relative_time(problem: Problem, candidate: Candidate) -> float | None:
    """Predicted, over the time of the unchanged program."""
    if not problem.is_runnable:
        return None
    # XLA may leave nothing of a function such as `x * 1`.
    return candidate.estimate.seconds / problem.needs.seconds if problem.needs.seconds else 1.0
