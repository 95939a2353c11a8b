"""Gather candidates from the remedies, alone and one after another, until one is small enough."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import LEAKY_RULE
from jaxmem._src.errors import JaxmemError, describe_bug
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.planning import ranking, sizing
from jaxmem._src.planning.problem import Candidate, Problem
from jaxmem._src.rewrites.checkpoint_loop.remedy import CHECKPOINT_LOOP
from jaxmem._src.rewrites.forward_mode.remedy import FORWARD_MODE
from jaxmem._src.rewrites.registry import CHAIN, REMEDIES
from jaxmem._src.rewrites.remedy import Obstacle, Remedy, Rewrite, Sizes
from jaxmem._src.rewrites.roll_loop.remedy import MANY_EQUATIONS, ROLL_LOOP
from jaxmem._src.rewrites.tile.remedy import TILE, TILE_ALONG_LOOPS

_MOST_CANDIDATES = 16  # of one remedy: each costs a trace
_MOST_STALLS = 3  # candidates in a row that save next to nothing
_PROGRESS = 0.97  # of the peak before
_WORTH_CHAINING = 0.9  # of the peak before: a remedy that leaves more is left out of a chain
_ABOUT_AS_SMALL = 1.1
# The others never make a program faster, so they cannot beat a fit that does.
_ALWAYS_DRAWN = FORWARD_MODE, CHECKPOINT_LOOP, TILE


@dataclasses.dataclass
class _Stream:
    """The candidates of a remedy or of a chain, each made only when it is asked for."""

    pending: Iterator[Candidate | Obstacle]
    always_compared: int
    found: list[Candidate] = dataclasses.field(default_factory=list)


class Search:
    """The candidates found so far. A report and `shrink` both get theirs here.

    Attributes:
      risky: those that are left for the user to choose, and so are not among the `candidates`.
    """

    def __init__(self, problem: Problem, remedies: Sequence[Remedy] = REMEDIES) -> None:
        self.problem = problem
        self.candidates: list[Candidate] = []
        self.risky: list[Candidate] = []
        self.obstacles: list[Obstacle] = []
        self._has_one_remedy = len({remedy.name for remedy in remedies}) == 1
        self._remedies = [r for r in remedies if not (r is ROLL_LOOP and problem.previous)]
        self._rolls_first = ROLL_LOOP in self._remedies and is_long(problem.program)
        start = problem.for_remedies()
        self._alone = {
            remedy: _Stream(self._with_loops_next(remedy, start), remedy.always_compared)
            for remedy in self._remedies
        }
        # Rolling alone saves no memory, so as many rewrites of its scan are drawn as of any loop.
        compared = CHECKPOINT_LOOP.always_compared
        self._after_rolling = _Stream(self._chain_after(ROLL_LOOP, CHAIN), compared)
        self._after_fusing = _Stream(self._chain_after(TILE_ALONG_LOOPS, CHAIN[1:]), compared)
        self._chained = _Stream(self._plain_chain(), compared)

    def best(self) -> Candidate | None:
        return ranking.best(self.problem, self.candidates)

    def known(self) -> list[Candidate]:
        """The candidates, after the unchanged program if that can run."""
        return (
            [self.problem.unchanged, *self.candidates]
            if self.problem.is_runnable
            else self.candidates
        )

    def extend(self) -> None:
        """Ask each remedy for candidates until one is small enough or it has no more."""
        problem = self.problem
        if self._rolls_first:
            self._draw(self._alone[ROLL_LOOP])
            if all(problem.peak(each) >= self._negligible for each in self.candidates):
                self._draw(self._after_rolling)
            if (best := self.best()) and ranking.saves_compiling(problem, best):
                return  # the others would be slow to try, and lose to it
        if problem.unchanged_peak < self._negligible:
            return
        for remedy, stream in self._alone.items():
            if remedy not in _ALWAYS_DRAWN and self._has_a_faster_fit():
                continue
            if self._has_one_remedy or remedy.is_promising(problem, self._goal()):
                self._draw(stream)
        if any(ranking.is_much_shorter(problem, each) for each in self._found_by(ROLL_LOOP)):
            self._draw(self._after_rolling)
        if self._found_by(TILE_ALONG_LOOPS) and not self._has_a_fit():
            self._draw(self._after_fusing)
        chains = self._after_rolling, self._after_fusing, self._chained
        for stream in *self._alone.values(), *chains:
            if not self._has_a_fit():
                self._draw(stream)

    def _has_a_fit(self) -> bool:
        return any(map(self.problem.fits, self.known()))

    def _has_a_faster_fit(self) -> bool:
        best = self.best()
        return best is not None and (ranking.relative_time(self.problem, best) or 1) < 1

    @property
    def _negligible(self) -> int:
        return min(ranking.SMALLEST_SAVING, self.problem.budget + 1)

    def _found_by(self, remedy: Remedy) -> list[Candidate]:
        found = self._alone[remedy].found if remedy in self._alone else []
        return [each for each in found if each.rewrite.remedies[-1] == remedy.name]

    def _draw(self, stream: _Stream) -> None:
        found, peak = stream.found, self.problem.peak
        while len(found) < stream.always_compared or min(map(peak, found)) > self._goal():
            if (proposal := next(stream.pending, None)) is None:
                return
            if isinstance(proposal, Obstacle):
                self.obstacles.append(proposal)
            else:
                found.append(proposal)
                is_risky = proposal.rewrite.risk and not self._has_one_remedy
                (self.risky if is_risky else self.candidates).append(proposal)

    def _goal(self) -> int:
        """The budget, or if the program fits as it is, a saving that is worth having."""
        budget, peak = self.problem.budget, self.problem.unchanged_peak
        if peak > budget:
            return budget
        return min(max(int(peak) // ranking.LARGE_SAVING, ranking.SMALLEST_SAVING // 2), budget)

    def _estimated_goal(self) -> int:
        """Remedies go by estimates, which are far off where only XLA knows."""
        problem = self.problem
        if not (problem.is_runnable and problem.needs_compiler):
            return self._goal()
        return int(self._goal() * problem.needs.peak_bytes // problem.unchanged_peak)

    def _propose(self, remedy: Remedy, start: Problem) -> Iterator[Candidate | Obstacle]:
        """A failure of the remedy becomes an obstacle, so that the others are still tried."""
        try:
            if not start.is_rewritable:
                raise JaxmemError(LEAKY_RULE)
            yield from _while_improving(self._measured(remedy, start))
            return
        except JaxmemError as error:
            reason = str(error)
        except NotImplementedError as error:  # a primitive lacks a rule, such as that for `vmap`
            reason = f"JAX raised {source.summarise(error)}"
        except Exception as error:
            reason = describe_bug(error)
        yield Obstacle(remedy.name, remedy.name.replace("-", " "), reason)

    def _with_loops_next(self, remedy: Remedy, start: Problem) -> Iterator[Candidate | Obstacle]:
        for proposal in self._propose(remedy, start):
            yield proposal
            if isinstance(proposal, Candidate) and proposal.rewrite.leaves_loops:
                yield from self._chain(self.problem.after(proposal), [CHECKPOINT_LOOP])

    def _measured(self, remedy: Remedy, start: Problem) -> Iterator[Candidate | Obstacle]:
        for proposal in remedy.propose(start, self._estimated_goal(), self._has_one_remedy):
            if isinstance(proposal, Sizes):
                yield from sizing.descend(start, proposal, self._goal())
            elif isinstance(proposal, Rewrite):
                yield start.measure(proposal)
            else:
                yield proposal

    def _chain_after(self, remedy: Remedy, order: Sequence[Remedy]) -> Iterator[Candidate]:
        """For a remedy that prepares the way for others, however little it saves by itself."""
        for prepared in self._found_by(remedy):
            yield from self._chain(self.problem.after(prepared), order)

    def _plain_chain(self) -> Iterator[Candidate]:
        """It starts from the first remedy that has helped by itself."""
        order = list(CHAIN)
        if not self.problem.is_runnable:  # there is no gradient to improve before its loop has one
            order.sort(key=lambda remedy: remedy is not CHECKPOINT_LOOP)
        for index, remedy in enumerate(order):
            if start := self._next_start(self.problem, self._found_by(remedy)):
                yield from self._chain(start, order[index + 1 :])
                return

    def _chain(self, start: Problem, order: Sequence[Remedy]) -> Iterator[Candidate]:
        for remedy in order:
            is_futile = remedy is TILE and not remedy.is_promising(start, self._goal())
            if remedy in self._remedies and not is_futile:
                found = []
                for proposal in self._propose(remedy, start):
                    if isinstance(proposal, Candidate):
                        found.append(proposal)
                        yield proposal
                    elif not self.problem.is_runnable:  # otherwise the remedy has said so alone
                        self.obstacles.append(proposal)
                start = self._next_start(start, found) or start

    def _next_start(self, start: Problem, found: Sequence[Candidate]) -> Problem | None:
        """The fastest of those that are about the smallest, unless they save next to nothing."""
        peak = self.problem.peak
        least = min(map(peak, found), default=math.inf)
        if least >= _WORTH_CHAINING * start.unchanged_peak:
            return None
        close = [each for each in found if peak(each) <= _ABOUT_AS_SMALL * least]
        return self.problem.after(min(close, key=lambda each: each.estimate.seconds))


def is_long(program: Program) -> bool:
    return walk.Tally()(program.jaxpr) >= MANY_EQUATIONS


def _while_improving(proposals: Iterator[Candidate | Obstacle]) -> Iterator[Candidate | Obstacle]:
    peaks: list[int] = []
    stalls = 0
    for proposal in proposals:
        yield proposal
        if isinstance(proposal, Candidate):
            peaks.append(proposal.estimate.peak_bytes)
            stalls = stalls + 1 if len(peaks) > 1 and peaks[-1] >= _PROGRESS * peaks[-2] else 0
            if stalls == _MOST_STALLS or len(peaks) == _MOST_CANDIDATES:
                return
