"""Gather candidates from the remedies, alone and one after another, until one is small enough.

Nothing here knows any remedy. It goes by the fields of `Remedy`, and by the order of the registry:

1. It shortens a long program, and stops there if the result fits.
2. If launches take much of the time, it makes faster forms of the program, and tries the likely
   remedies on each. It stops if a candidate fits and beats the program as written.
3. It tries the remedies that are likely to help, then the others, and then chains of them.
4. It spends the rest of the budget on the fastest candidate of each kind.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxmem._src.calls.transforms import LEAKY_RULE
from jaxmem._src.errors import JaxmemError, describe_bug
from jaxmem._src.jaxprs import limit, source
from jaxmem._src.planning import ranking, spending
from jaxmem._src.planning.candidate import Candidate
from jaxmem._src.planning.problem import Problem
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Remedy, Role
from jaxmem._src.rewrites.steps import Stage, Steps

_MOST_CANDIDATES = 16  # the most that one remedy may propose, since each costs a trace
_MOST_STALLS = 3  # a remedy is stopped after this many candidates in a row that make no progress
_PROGRESS = 0.97  # a candidate makes progress if it needs less than this share of the last peak
_WORTH_CHAINING = 0.9  # a chain builds on a remedy only if it leaves less than this share
_MOST_FORMS = 4  # the most faster forms of a program that one remedy may propose
_WORTH_SPEEDING = 0.85  # a faster form has to take less than this share of the time
_ABOUT_AS_SMALL = 1.1
_COMPARED_IN_A_CHAIN = 2
_LONGEST_CHAIN = 3
_WORTH_COMBINING = 1.1  # a chain is tried beside a fit if it starts with at most this of its time


@dataclasses.dataclass
class _Stream:
    """The candidates of a remedy or of a chain, each made only when it is asked for."""

    pending: Iterator[Candidate | Obstacle]
    always_compared: int = _COMPARED_IN_A_CHAIN
    found: list[Candidate] = dataclasses.field(default_factory=list)


class Search:
    """The candidates found so far. A report and `shrink` both get theirs here.

    Args:
      doubt: how many times a predicted time may be off. With more, less is ruled out by it.
    """

    def __init__(self, problem: Problem, doubt: float = 1) -> None:
        self.problem, self._start, self._doubt = problem, problem.start, doubt
        self.candidates: list[Candidate] = []
        self.obstacles: list[Obstacle] = []
        remedies = [r for r in problem.remedies if r.name not in self._start.rewrite.remedies]
        self._speeding = [r for r in remedies if r.role is Role.SPEEDS]
        remedies = [r for r in remedies if r not in self._speeding]
        remedies.sort(key=lambda remedy: (not remedy.is_usual, remedy.role is Role.SHORTENS))
        self._is_only_remedy = len({remedy.name for remedy in problem.remedies}) == 1
        self._alone = {
            r: _Stream(self._propose(r, self._start), r.always_compared) for r in remedies
        }
        self._following = {
            remedy: _Stream(self._chains_after(remedy))
            for remedy in remedies
            if remedy.role in (Role.PREPARES, Role.SHORTENS)
        }
        self._chained = _Stream(self._chain_of_cures())
        self._spent: set[Candidate] = set()
        self._faster: dict[tuple[Remedy, Stage], Iterator[Search]] = {}

    def best(self) -> Candidate | None:
        return ranking.best(self.problem, self.candidates)

    def find(self, confirm: bool | None) -> Candidate | None:
        """Searches until its best candidate fits. `confirm` is as in `Problem.fits`."""
        self._extend_and_spend()
        if confirm and (rival := ranking.faster_near_miss(self.problem, self.candidates)):
            rival.confirm()
        while (best := self.best()) and not self.problem.fits(best, confirm):
            self._extend_and_spend()
        return best

    def _extend_and_spend(self) -> None:
        self.extend()
        self.candidates += spending.faster_forms(self.problem, self.candidates, self._spent)

    def known(self) -> list[Candidate]:
        """Returns the unchanged program, if it can run, followed by the candidates found so far."""
        return [*([self.problem.unchanged] if self.problem.is_runnable else []), *self.candidates]

    def extend(self) -> None:
        """Ask the remedies for candidates until one is small enough or they have no more."""
        if self._shorten() or self._speed_up(self._start) or self._is_negligible():
            return
        self._try_the_promising()
        for stream in *self._alone.values(), *reversed(self._following.values()), self._chained:
            if not self._has_a_fit():
                self._draw(stream)
        if self._may_gain_by_combining():
            self._draw(self._chained)

    def survey(self) -> None:
        """Tries each promising remedy. Unlike `extend`, it goes on after a speed-up has fitted."""
        if not self._shorten():
            self._speed_up(self._start)
            self._try_the_promising()

    def _is_negligible(self, candidate: Candidate | None = None) -> bool:
        peak = candidate.peak_bytes if candidate else self.problem.unchanged_peak
        return peak < min(ranking.SMALLEST_SAVING, self.problem.budget + 1)

    def _shorten(self) -> bool:
        """Returns whether a long program has been made short and small enough.

        The other remedies are then not tried. They are slow on a long program, and rank lower.
        """
        for remedy, following in self._following.items():
            if remedy.role is Role.SHORTENS and limit.is_long(self._start.program.jaxpr):
                self._draw(self._alone[remedy])
                is_done = any(self._speed_up(each.stage) for each in self._found_by(remedy))
                if not (is_done or any(map(self._is_negligible, self._found_by(remedy)))):
                    self._draw(following)
                if (best := self.best()) and ranking.saves_compiling(self.problem, best):
                    return True
        return False

    def _try_the_promising(self) -> None:
        """Tries each such remedy alone, and then follows those that have prepared the way."""
        for remedy, stream in () if self._is_negligible() else self._alone.items():
            if not remedy.is_usual and self._has_a_faster_fit():
                continue
            if self._is_only_remedy or self._promises(remedy, self._start):
                self._draw(stream)
        for remedy, following in reversed(self._following.items()):
            if any(self._is_worth_following(remedy, each) for each in self._found_by(remedy)):
                self._draw(following)

    def _has_a_fit(self) -> bool:
        return any(self.problem.fits(each) and not each.is_last_resort for each in self.known())

    def _may_gain_by_combining(self) -> bool:
        """Whether a cure that is not enough by itself is about as fast as the best that fits."""
        best, (first, _) = self.best(), self._start_of_chain()
        if not (best and first) or self.problem.fits(first) or self.problem.transform.parameters:
            return False  # the cures of a loss all recompute it, so two are slower than one
        return first.estimate.seconds < _WORTH_COMBINING * best.estimate.seconds

    def _has_a_faster_fit(self) -> bool:
        best = self.best()
        return (
            best is not None and self._doubt * (ranking.relative_time(self.problem, best) or 1) < 1
        )

    def _applies(self, remedy: Remedy, start: Stage) -> bool:
        return self.problem.is_rewritable and (
            remedy.reverses_loops or not start.irreversible_loops
        )

    def _promises(self, remedy: Remedy, start: Stage) -> bool:
        return self._applies(remedy, start) and remedy.is_promising(start, Goal(self._goal()))

    def _is_worth_following(self, remedy: Remedy, candidate: Candidate) -> bool:
        if remedy.role is Role.SHORTENS:
            return ranking.is_much_shorter(self.problem, candidate)
        return not self._has_a_fit()

    def _found_by(self, remedy: Remedy) -> list[Candidate]:
        found = self._alone[remedy].found
        first = len(self._start.rewrite.steps)
        return [c for c in found if {s.action for s in c.rewrite.steps[first:]} == {remedy.action}]

    def _draw(self, stream: _Stream) -> None:
        found = stream.found
        while (
            len(found) < stream.always_compared
            or found[-1].has_rival
            or min(c.peak_bytes for c in found) > self._goal()
        ):
            if (proposal := next(stream.pending, None)) is None:
                return
            if isinstance(proposal, Obstacle):
                self._note([proposal])
            else:
                found.append(proposal)
                self.candidates.append(proposal)

    def _note(self, obstacles: Sequence[Obstacle]) -> None:
        self.obstacles += [each for each in obstacles if each not in self.obstacles]

    def _goal(self) -> int:
        """Returns the peak to aim for: the budget, or a large saving if the program fits."""
        budget, peak = self.problem.budget, self.problem.unchanged_peak
        if peak > budget:
            return budget
        return min(max(int(peak) // ranking.LARGE_SAVING, ranking.SMALLEST_SAVING // 2), budget)

    def _for_remedies(self) -> Goal:
        """Returns the goal to give the remedies, which compare it with estimates.

        If only XLA's figures can be trusted, the goal is scaled by the ratio of the unchanged
        program's estimate to XLA's figure for it.
        """
        problem, nbytes = self.problem, self._goal()
        if problem.is_runnable and problem.unchanged.needs_compiler:
            nbytes = int(nbytes * problem.needs.peak_bytes // problem.unchanged_peak)
        return Goal(nbytes, self._is_only_remedy, self._steps_for)

    def _steps_for(self, stage: Stage) -> Iterator[Steps]:
        """Yields the fastest steps that fit for another program, and then its smallest."""
        fields = {"program": stage.original, "transform": stage.transform, "donated": ()}
        search = Search(self.problem.changing(**fields).starting_from(stage), self._doubt)
        best = search.find(confirm=False)
        smallest = min(search.candidates, key=lambda each: each.peak_bytes, default=None)
        yield from dict.fromkeys(each.rewrite.steps for each in (best, smallest) if each)

    # One remedy

    def _propose(
        self, remedy: Remedy, start: Stage, later: Sequence[Remedy] = ()
    ) -> Iterator[Candidate | Obstacle]:
        """Yields a remedy's candidates. A failure becomes an obstacle, so the search goes on.

        `later` are remedies that may not follow a proposal at once, since others go before them.
        """
        peaks: list[int] = []
        try:
            if not self.problem.is_rewritable:
                raise JaxmemError(LEAKY_RULE)
            for each in (
                remedy.propose(start, self._for_remedies()) if self._applies(remedy, start) else ()
            ):
                if isinstance(each, Obstacle):
                    yield each
                    continue
                candidate = Candidate(start.apply(each.steps), each.weakness, each.is_last_resort)
                candidate.has_rival = each.has_rival
                yield candidate
                if (
                    len(candidate.rewrite.remedies) - len(self._start.rewrite.remedies)
                    < _LONGEST_CHAIN
                ):
                    named = (r for r in self._alone if r.name == each.followed_by)
                    followers = [r for r in named if r.is_usual and r not in later]
                    yield from self._chain(candidate, followers)
                if _has_stalled(peaks := [*peaks, candidate.estimate.peak_bytes]):
                    break
        except Exception as error:
            yield _failure(remedy, error)

    # Faster forms of the program

    def _speed_up(self, start: Stage) -> bool:
        """Tries the other remedies on each faster form of `start`, for as long as one could win.

        Returns whether a candidate fits that no rewrite of `start` itself could beat.
        """
        count = len(self.candidates)
        for remedy in self._speeding:
            pending = self._faster.get((remedy, start)) or self._faster_forms(remedy, start)
            self._faster[remedy, start], forms = itertools.tee(pending)
            for form in forms:
                if self._cannot_win(form._start):
                    break
                form._try_the_promising()
                self.candidates += [each for each in form.known() if each not in self.candidates]
                self._note(form.obstacles)
        return len(self.candidates) > count and self._cannot_win(start)

    def _cannot_win(self, start: Stage) -> bool:
        """Whether the best candidate is faster than `start` would be with nothing recomputed."""
        best, runs = self.best(), 2 if start.transform.parameters else 1
        if best is None or best.is_last_resort:
            return False
        return self._doubt * best.estimate.seconds <= runs * start.one_run.seconds

    def _faster_forms(self, remedy: Remedy, start: Stage) -> Iterator["Search"]:
        """Yields a search from each proposal of a remedy that `SPEEDS`, while those are faster."""
        is_wanted = self.problem.is_only_for_speed
        if not (
            self._promises(remedy, start)
            or (self._applies(remedy, start) and (is_wanted or self._doubt > 1))
        ):
            return
        try:
            for stage in itertools.islice(self._stages(remedy, start), _MOST_FORMS):
                bar = _WORTH_SPEEDING * self._doubt * start.one_run.seconds
                if stage.one_run.seconds > bar and not is_wanted:
                    return
                search = Search(self.problem.starting_from(stage), self._doubt)
                search.known()  # this traces the gradient, which may fail under the rewrite
                yield search
        except Exception as error:
            self._note([_failure(remedy, error)])

    def _stages(self, remedy: Remedy, start: Stage) -> Iterator[Stage]:
        for each in remedy.propose(start, self._for_remedies()):
            if isinstance(each, Obstacle):
                self._note([each])
                continue
            stage = start.apply(each.steps)
            later = (
                r for r in self._speeding if r.name == each.followed_by and self._promises(r, stage)
            )
            yield next((more for r in later for more in self._stages(r, stage)), stage)

    # One remedy after another

    def _cures_after(self, remedy: Remedy | None) -> list[Remedy]:
        """Returns the `CURES` remedies that come after `remedy`, or all of them if it is None."""
        order = [*self.problem.remedies]
        return [
            r for r in order[order.index(remedy) + 1 if remedy else 0 :] if r.role is Role.CURES
        ]

    def _chains_after(self, remedy: Remedy) -> Iterator[Candidate]:
        for prepared in self._found_by(remedy):
            yield from self._chain(prepared, self._cures_after(remedy))

    def _chain_of_cures(self) -> Iterator[Candidate]:
        first, later = self._start_of_chain()
        yield from self._chain(first, later) if first else ()

    def _start_of_chain(self) -> tuple[Candidate | None, list[Remedy]]:
        """Returns a candidate of the first cure that helped by itself, and the cures after it."""
        # If a loop stops reverse mode, a remedy that reverses it goes first: the others need that.
        order = sorted(self._cures_after(None), key=lambda r: not self._applies(r, self._start))
        for index, remedy in enumerate(order):
            if first := _next_in_chain(self.problem.unchanged_peak, self._found_by(remedy)):
                return first, order[index + 1 :]
        return None, []

    def _chain(self, last: Candidate, order: Sequence[Remedy]) -> Iterator[Candidate]:
        """Tries each remedy in turn, starting from `last`, on the best candidate so far."""
        for index, remedy in enumerate(order):
            if remedy.is_slow_to_try and not self._promises(remedy, last.stage):
                continue
            found, after_the_next = [], order[index + 2 :]
            for proposal in self._propose(remedy, last.stage, after_the_next):
                if isinstance(proposal, Candidate):
                    found.append(proposal)
                    yield proposal
                elif not self.problem.is_runnable:  # else it is reported when tried by itself
                    self._note([proposal])
            last = _next_in_chain(last.peak_bytes, found) or last


def _failure(remedy: Remedy, error: Exception) -> Obstacle:
    if isinstance(error, JaxmemError):
        reason = str(error)
    elif isinstance(error, NotImplementedError):  # a primitive lacks a rule, as for `vmap`
        reason = f"JAX raised {source.summarise(error)}"
    else:
        reason = describe_bug(error)
    return Obstacle(remedy.name, remedy.name.replace("-", " "), reason)


def _next_in_chain(peak_before: float, found: Sequence[Candidate]) -> Candidate | None:
    """Returns the fastest of the nearly smallest candidates, or None if they save too little."""
    least = min((each.peak_bytes for each in found), default=math.inf)
    if least >= _WORTH_CHAINING * peak_before:
        return None
    close = [each for each in found if each.peak_bytes <= _ABOUT_AS_SMALL * least]
    return min(close, key=lambda each: each.estimate.seconds)


def _has_stalled(peaks: Sequence[int]) -> bool:
    """Whether a remedy's candidates, which had these peaks, are too many or no longer shrink."""
    recent = [*itertools.pairwise(peaks)][-_MOST_STALLS:]
    is_flat = len(recent) == _MOST_STALLS and all(new >= _PROGRESS * old for old, new in recent)
    return is_flat or len(peaks) == _MOST_CANDIDATES
