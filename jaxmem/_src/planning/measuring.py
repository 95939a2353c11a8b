"""Time the best few candidates that fit on the device itself, and take the fastest."""

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxmem._src import progress
from jaxmem._src.cost import clock
from jaxmem._src.planning import ranking
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.planning.candidate import Candidate, Timing
from jaxmem._src.planning.hosts import Hosts
from jaxmem._src.planning.problem import Problem
from jaxmem._src.planning.search import Search
from jaxmem._src.sizes import format_seconds

MOST_SECONDS = 60  # after this long nothing more is begun, once two candidates have been timed
_MOST_CANDIDATES = 8
_DOUBT = 4  # how many times a predicted time may be off
_TIGHTER = 2, 8  # these searches have so many times less room, since smaller can be faster
_CLOSE = 1.5  # a candidate is run again while it is within this many times the best time
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_OF_ROUNDS = 3, 30, 2


class Race(NamedTuple):
    """The candidates that have been timed, the fastest first, and a sentence for the user."""

    timed: list[Candidate]
    note: str


def race(problem: Problem, favourite: Candidate, hosts: Hosts | None = None) -> Race:
    """Times `favourite`, which is what prediction chose, and its rivals. Each gets a `timing`.

    Several `hosts` have to run the same programs in the same order, so they decide all together.
    """
    began, program = time.monotonic(), problem.program
    # Each race is a new request, so that no earlier times are taken for its own.
    hosts = hosts or Hosts.of(program.name, program.input_avals, program.shardings, object())
    gather = hosts.gather
    given = [*(problem.call.arrays if problem.call else ()), *program.captured]
    inputs = clock.Inputs(favourite.jaxpr, given, program.shardings)
    if reason := next(filter(None, gather(_why_not(problem, favourite, inputs))), None):
        return Race([], f"Nothing was timed, because {reason}.")

    def is_late(seconds: float = MOST_SECONDS, since: float = began) -> bool:
        return any(gather(time.monotonic() - since > seconds))

    def slowest(run: Callable[[], float]) -> float:
        seconds = math.inf
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # the memory may be in pieces
            seconds = run()
        return max(gather(seconds))

    runs, best = dict[Candidate, Callable[[], float]](), dict[Candidate, float]()
    with progress.shown(), clock.running_on(problem.device):
        rivals = _rivals(problem, favourite, is_late)
        if len({*gather(tuple(each.rewrite.steps for each in rivals))}) > 1:
            return Race([], "Nothing was timed, because the processes have different devices.")
        for number, each in enumerate(rivals, 1):
            if len(runs) > 1 and is_late():
                break
            can_run = problem.fits(each, confirm=True) and _has_room(problem, each, inputs)
            if not all(gather(bool(can_run))):
                continue
            progress.announce(
                f"Timing {program.name}, {number} of {len(rivals)}: {each.rewrite.summary}"
            )
            run = clock.stopwatch(
                each.jaxpr, inputs.arrays, problem.donated, program.compiler_options
            )
            run = functools.partial(slowest, run)
            if run() < math.inf and (seconds := run()) < math.inf:  # the first run compiles it
                runs[each], best[each] = run, seconds
        _run_again(runs, best, is_late)
    if not (timed := sorted(best, key=best.__getitem__)):
        return Race(
            [], "Nothing was timed, because no plan could be run in the memory that is free."
        )

    # If the program as written does not fit, its time is predicted from that of another candidate.
    known = (
        problem.unchanged if problem.is_runnable and problem.unchanged in best else next(iter(best))
    )
    relative = ranking.relative_time(problem, known)
    for each in timed:
        each.timing = Timing(best[each], relative and relative * best[each] / best[known])
    values = "its own arguments" if inputs.are_given else "made-up values"
    others = f"the fastest of {len(timed)} plans, and the slowest {format_seconds(best[timed[-1]])}"
    note = f"Timed on {values}, it takes {format_seconds(best[timed[0]])}. That is "
    return Race(timed, f"{note}{others if timed[1:] else 'the only plan that was timed'}.")


def _why_not(problem: Problem, favourite: Candidate, inputs: clock.Inputs) -> str | None:
    if favourite.is_last_resort:
        return "only one plan fits"
    if favourite.estimate.seconds > MOST_SECONDS / _FEWEST_ROUNDS:
        return f"one run may take {format_seconds(favourite.estimate.seconds)}"
    # Only the gradient's jaxpr shows what the custom rules do.
    return clock.why_not_run(
        favourite.jaxpr, problem.device, problem.program.user, inputs.are_given
    )


def _has_room(problem: Problem, candidate: Candidate, inputs: clock.Inputs) -> bool:
    return (
        candidate.peak_bytes - inputs.bytes_in_place(problem.donated) <= problem.device.free_bytes()
    )


def _rivals(problem: Problem, favourite: Candidate, is_late: Callable[[], bool]) -> list[Candidate]:
    """Returns the candidates to time: the best of each kind of rewrite, then the second best."""
    found = [*(first := [favourite, *([problem.unchanged] if problem.is_runnable else [])])]
    for budget in problem.budget, *(favourite.peak_bytes // times for times in _TIGHTER):
        if not is_late():
            (search := Search(problem.within(Allowance(budget)), _DOUBT)).survey()
            found += search.candidates
    distinct = {each.rewrite.steps: each for each in reversed(found)}.values()
    kinds = collections.defaultdict(list)
    for each in sorted(distinct, key=lambda c: (c not in first, c.estimate.seconds)):
        may_win = each in first or each.estimate.seconds <= _DOUBT * favourite.estimate.seconds
        if may_win and problem.fits(each) and not each.is_last_resort:
            kinds[each.rewrite.remedies].append(each)
    in_turn: Sequence[Candidate] = [
        *filter(None, itertools.chain(*itertools.zip_longest(*kinds.values())))
    ]
    return [*in_turn[:_MOST_CANDIDATES]]


def _run_again(
    runs: dict[Candidate, Callable[[], float]],
    best: dict[Candidate, float],
    is_late: Callable[..., bool],
) -> None:
    """Lowers the `best` times. The candidates take turns, so that a busy moment hits them all."""
    began = time.monotonic()
    for done in range(_MOST_ROUNDS):
        bar = _CLOSE * min(best.values(), default=math.inf)
        has_enough = done >= _FEWEST_ROUNDS and is_late(_SECONDS_OF_ROUNDS, began)
        if has_enough or is_late():
            return
        best |= {each: min(best[each], run()) for each, run in runs.items() if best[each] <= bar}
