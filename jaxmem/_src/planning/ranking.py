"""Which candidate is best, and whether it is worth having at all."""

from collections.abc import Sequence

from jaxmem._src.jaxprs.limit import MANY_EQUATIONS
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.sizes import MIB

LARGE_SAVING = 2  # a saving is large if it divides the peak by at least this
SMALLEST_SAVING = MIB
_LITTLE_TIME = 2  # a rewrite is cheap if it takes at most this many times as long
_MUCH_FASTER = 3  # times. A prediction of less may well be wrong.
_A_LITTLE_OVER, _WORTH_A_COMPILE = 1.15, 1.25  # times the budget, and times as fast
_MUCH_SHORTER = 0.8  # a program is much shorter if at most this share of its equations is left
_NEARLY_ALL = 20  # once the peak is this many times smaller, speed matters more than memory


def best(problem: Problem, candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the fastest candidate that fits, or None. A last resort wins only if no other fits.

    If the program fits already, a candidate has to cost little time and to save much memory or
    much compiling, or else to save much time.
    """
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
        eligible = eligible or [c for c in fitting if saves_time(problem, c)]
    return min(eligible, key=lambda candidate: candidate.estimate.seconds, default=None)


def faster_near_miss(problem: Problem, candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns a candidate to ask XLA about, since its estimate may be a little high."""
    chosen = best(problem, candidates)
    near = (
        c for c in candidates if problem.budget < c.peak_bytes <= _A_LITTLE_OVER * problem.budget
    )
    rival = min(near, key=lambda candidate: candidate.estimate.seconds, default=None)
    if rival is None or chosen is None or rival.is_last_resort:
        return None
    return rival if _WORTH_A_COMPILE * rival.estimate.seconds <= chosen.estimate.seconds else None


def saves_much(problem: Problem, candidate: Candidate) -> bool:
    before, after = problem.unchanged_peak, candidate.peak_bytes
    return before >= LARGE_SAVING * after and before - after >= SMALLEST_SAVING


def saves_time(problem: Problem, candidate: Candidate) -> bool:
    is_much_faster = (
        problem.is_runnable and _MUCH_FASTER * candidate.estimate.seconds <= problem.needs.seconds
    )
    return is_much_faster or problem.is_only_for_speed


def saves_compiling(problem: Problem, candidate: Candidate) -> bool:
    """Whether it turns a long program into one of at most a quarter of the length."""
    is_long = problem.is_runnable and problem.unchanged.length >= 2 * MANY_EQUATIONS
    return is_long and problem.unchanged.length >= 4 * candidate.length


def is_much_shorter(problem: Problem, candidate: Candidate) -> bool:
    """Whether the code that it has shortened was a good part of the program."""
    return candidate.length <= _MUCH_SHORTER * problem.unchanged.length


def relative_time(problem: Problem, candidate: Candidate) -> float | None:
    """Returns the candidate's time over the unchanged program's, as measured or as predicted."""
    if candidate.timing:
        return candidate.timing.relative
    if not problem.is_runnable:
        return None
    # XLA may leave nothing of a function such as `x * 1`.
    return candidate.estimate.seconds / problem.needs.seconds if problem.needs.seconds else 1.0
