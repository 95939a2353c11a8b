"""Once a candidate fits, spend what it leaves of the budget on time."""

import itertools
from collections.abc import Iterator, Sequence

from jaxmem._src.errors import JaxmemError, optional
from jaxmem._src.planning import ranking
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.remedy import Remedy

_SPENT = 0.93  # of the budget: if XLA's figure came out over it, that would cost another compile
_FEW_CHANGES = 6  # a plan with more is slow to make, and is spent on only if it is the best
_MOST_TRIES = 3  # for each remedy, since each costs a trace
_SHORT_OF_IT = 0.85  # after a try that was too large, the next is this share of what should fit
_WORTH_THE_MEMORY = 0.995  # a larger plan has to take less than this share of the time


def faster_forms(
    problem: Problem, found: Sequence[Candidate], spent: set[Candidate]
) -> list[Candidate]:
    """Returns new, faster forms of the fastest candidate of each kind that fits.

    `spent` has the candidates of which nothing more can be made, and is added to.
    """
    if problem.unchanged_peak <= problem.budget:
        return []
    judged = (each.estimate.peak_bytes / each.peak_bytes for each in found if each.has_verdict)
    expected = min((c.estimate.peak_bytes / (c.expected_bytes or 1) for c in found), default=1)
    aim, fastest, new = int(min([expected, *judged]) * _SPENT * problem.budget), {}, []
    for each in sorted(found, key=lambda each: -each.estimate.seconds):
        if problem.fits(each) and problem.device.is_modelled and not each.is_last_resort:
            fastest[each.rewrite.remedies] = each
    best, known = ranking.best(problem, found), {each.stage for each in found}
    for each in fastest.values():
        if each not in spent and (each is best or len(each.rewrite.details) <= _FEW_CHANGES):
            own = [form for form in _faster(problem, each, aim) if form.stage not in known]
            spent.update(own or [each])
            new += own
    return new


def _faster(problem: Problem, candidate: Candidate, aim: int) -> Iterator[Candidate]:
    """Yields ever faster forms of `candidate`, whose estimates are within `aim` bytes.

    The remedies are relaxed in the reverse of the registry's order, so recomputation goes first.
    """
    for remedy in reversed(problem.remedies):
        with optional("spend the rest of the budget", JaxmemError):
            for candidate in _relaxed(problem, remedy, candidate, aim):  # noqa: B020
                yield candidate


def _relaxed(problem: Problem, remedy: Remedy, best: Candidate, aim: int) -> Iterator[Candidate]:
    spare, tried = aim - best.estimate.peak_bytes, set()
    for _ in range(_MOST_TRIES):
        steps = best.rewrite.steps[len(problem.start.rewrite.steps) :]
        groups = [(*own,) for _, own in itertools.groupby(steps, lambda step: step.action)]
        at = max((i for i, own in enumerate(groups) if own[0].action == remedy.action), default=-1)
        before, after = sum(groups[:at], ()), sum(groups[at + 1 :], ())
        portable = {each.action for each in problem.remedies if each.is_portable}
        if at < 0 or spare <= 0 or not portable.issuperset(step.action for step in after):
            return
        own = remedy.relax(problem.start.apply(before), groups[at], best.estimate, spare)
        if not own or own in tried:
            return
        tried.add(own)
        stage = problem.start.apply((*before, *own, *after))
        if stage.rewrite.details == best.rewrite.details:
            return
        grown = stage.needs.peak_bytes - best.estimate.peak_bytes
        if grown > (room := aim - best.estimate.peak_bytes):
            spare = int(_SHORT_OF_IT * spare * room / grown)
        elif stage.needs.seconds < _WORTH_THE_MEMORY * best.estimate.seconds:
            yield (best := Candidate(stage, best.weakness))
            spare = room - grown
        else:
            return
