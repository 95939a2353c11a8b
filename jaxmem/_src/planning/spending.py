"""Once a candidate fits, spend what it leaves of the budget on time."""

import itertools
from collections.abc import Iterator

from jaxmem._src.errors import JaxmemError, optional
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.remedy import Remedy

_MOST_TRIES = 3  # for each remedy, since each costs a trace
_SHORT_OF_IT = 0.85  # after a try that was too large, the next aims this far below the line
_WORTH_THE_MEMORY = 0.995  # a larger plan has to take less than this share of the time


def faster(problem: Problem, candidate: Candidate, aim: int) -> Iterator[Candidate]:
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
