"""Gather candidates from the remedies, and rank them against a budget."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxmem._src import compat, progress
from jaxmem._src.calls.transforms import LEAKY_RULE
from jaxmem._src.cost import xla
from jaxmem._src.errors import STRICT, JaxmemError, UsageError, is_strict
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.rewrites.checkpoint_loop import remedy
from jaxmem._src.rewrites.checkpoint_segments import remedy
from jaxmem._src.rewrites.forward_mode import remedy
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle, Remedy
from jaxmem._src.rewrites.roll_loop import remedy
from jaxmem._src.rewrites.tile import remedy
from jaxmem._src.sizes import MIB

REMEDIES: dict[str, Remedy] = {
    module.NAME: module
    for module in (forward_mode, checkpoint_loop, tile, checkpoint_segments, roll_loop)
}
_AFTER_ROLLING, _COMBINED = "after rolling", "combined"

LARGE_SAVING = 2  # times less memory
_SMALLEST_SAVING = MIB
_LITTLE_TIME = 2  # times the plain gradient's


def check_remedies(names: Sequence[str] | str | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    known = ", ".join(map(repr, REMEDIES))
    if not isinstance(names, str | list | tuple | set | frozenset):
        raise UsageError(f"remedies is a list of names, not {names!r}. There are: {known}.")
    chosen = (names,) if isinstance(names, str) else tuple(names)
    for name in chosen:
        if name not in REMEDIES:
            raise UsageError(f"There is no remedy {name!r}. There are: {known}.")
    return tuple(name for name in REMEDIES if name in chosen)


@dataclasses.dataclass
class _Source:
    proposals: Iterator[Candidate | Obstacle]
    candidates: list[Candidate] = dataclasses.field(default_factory=list)


class Search:
    """The candidates found so far. The report and `shrink` both choose through this."""

    def __init__(
        self,
        baseline: Baseline,
        allowance: Allowance,
        names: Sequence[str] | None = None,
        confirm: Callable[[compat.Jaxpr, int, Sequence[Any]], xla.Confirmed] = xla.confirm,
    ) -> None:
        self.baseline = baseline
        self.allowance = allowance
        self.budget = allowance.for_gradient
        self._confirm = confirm
        self.candidates: list[Candidate] = []
        self.obstacles: list[Obstacle] = []
        self.confirmed: dict[Candidate, xla.Confirmed] = {}
        self._names = tuple(REMEDIES if names is None else names)
        self._insists = names is not None and len(names) == 1
        self._sources: dict[str, _Source] = {}

    def extend(self) -> None:
        """Ask each remedy for candidates until one is small enough or it has no more."""
        if remedy.NAME in self._names and remedy.is_long(self.baseline.objective.program):
            self._draw(remedy.NAME)
            if not any(map(self._is_negligible, self.candidates)):
                self._draw(_AFTER_ROLLING)
            if (best := self.best()) and self.saves_compiling(best):
                return  # the others would be slow to try, and lose to it
        plain = self.baseline.plain
        if plain and self._is_negligible(plain):
            return
        for name in self._names:
            if self._insists or REMEDIES[name].is_promising(self.baseline, self._goal()):
                self._draw(name)
        if self._sources.get(remedy.NAME, _Source(iter(()))).candidates:
            self._draw(_AFTER_ROLLING)
        for name in (*self._names, _AFTER_ROLLING, _COMBINED):
            if not any(
                self.fits(c) and not c.risk for c in filter(None, [plain, *self.candidates])
            ):
                self._draw(name)

    def _is_negligible(self, candidate: Candidate) -> bool:
        return self.fits(candidate) and self.peak(candidate) < _SMALLEST_SAVING

    def _draw(self, name: str) -> None:
        if name not in self._sources:
            is_single = name in REMEDIES
            proposals = self._propose(name, self.baseline) if is_single else self._combine(name)
            self._sources[name] = _Source(proposals)
        own, proposals = self._sources[name].candidates, self._sources[name].proposals
        # A scan saves nothing by itself, so the remedies for loops are compared on it too.
        fewest = REMEDIES.get(name, checkpoint_loop).ALWAYS_COMPARED
        while len(own) < fewest or all(self.peak(each) > self._goal() for each in own):
            if (proposal := next(proposals, None)) is None:
                return
            if isinstance(proposal, Obstacle):
                self.obstacles.append(proposal)
            else:
                own.append(proposal)
                self.candidates.append(proposal)

    def _propose(self, name: str, baseline: Baseline) -> Iterator[Candidate | Obstacle]:
        title = name.replace("-", " ")
        if not baseline.is_rewritable:
            yield Obstacle(name, title, LEAKY_RULE)
            return
        try:
            yield from REMEDIES[name].propose(baseline, self._estimated_goal(), self._insists)
        except JaxmemError as error:
            yield Obstacle(name, title, str(error))
        except NotImplementedError as error:  # a primitive lacks a rule, such as that for `vmap`
            yield Obstacle(name, title, f"JAX raised {source.summarise(error)}")
        except Exception as error:
            if is_strict():
                raise
            reason = f"it failed with {source.summarise(error)}, which may be a bug in jaxmem"
            yield Obstacle(name, title, f"{reason}; set {STRICT}=1 for the traceback")

    def _combine(self, way: str) -> Iterator[Candidate]:
        """Each remedy in turn starts from about the smallest that those before it reached."""
        order = [remedy.NAME, remedy.NAME, remedy.NAME]
        if way == _AFTER_ROLLING:
            order.insert(0, remedy.NAME)
        elif self.baseline.plain is None:  # there is no gradient to improve before its loop has one
            order[:2] = order[1::-1]
        base: Baseline | None = None
        for name in (name for name in order if name in self._names):
            if base is None:
                found = self._sources[name].candidates if name in self._sources else []
            elif name == remedy.NAME and not remedy.is_promising(base, self._goal()):
                continue
            else:
                found = []
                for proposal in self._propose(name, base):
                    if isinstance(proposal, Candidate):
                        found.append(proposal)
                        yield proposal
            if base is None and way == _AFTER_ROLLING and (name != order[0] or not found):
                return
            before = (base or self.baseline).plain
            least = min(map(self.peak, found), default=0)
            if found and (before is None or name == remedy.NAME or least < 0.9 * self.peak(before)):
                close = [each for each in found if self.peak(each) <= 1.1 * least]
                base = self.baseline.after(min(close, key=lambda each: each.estimate.seconds))

    def _goal(self) -> int:
        """The budget, or if the function fits as it is, a saving that is worth having."""
        plain = self.baseline.plain
        if plain is None or not self.fits(plain):
            return self.budget
        return min(max(self.peak(plain) // LARGE_SAVING, _SMALLEST_SAVING // 2), self.budget)

    def _estimated_goal(self) -> int:
        """Remedies go by estimates, which do not know how automatic axes are split."""
        plain = self.baseline.plain
        if plain is None or self.baseline.objective.program.automatic_devices == 1:
            return self._goal()
        return self._goal() * plain.estimate.peak_bytes // self.peak(plain)

    def peak(self, candidate: Candidate) -> int:
        """XLA's figure where it has been asked for, and otherwise the estimate."""
        if self.baseline.objective.program.automatic_devices > 1:  # only XLA knows how it is split
            self.confirm(candidate)
        return self.confirmed.get(candidate, candidate.estimate).peak_bytes

    def whole_peak(self, candidate: Candidate) -> int:
        """With all that shares the budget."""
        return self.allowance.peak(self.peak(candidate))

    def fits(self, candidate: Candidate) -> bool:
        return self.peak(candidate) <= self.budget

    def confirm(self, candidate: Candidate) -> None:
        if candidate not in self.confirmed and xla.can_compile(candidate.gradient):
            progress.announce(f"Compiling the gradient ({candidate.summary})")
            constant_bytes = candidate.estimate.constant_bytes
            shardings = self.baseline.objective.program.shardings
            self.confirmed[candidate] = self._confirm(candidate.gradient, constant_bytes, shardings)

    def relative_time(self, candidate: Candidate) -> float | None:
        plain = self.baseline.plain
        if plain is None:
            return None
        # XLA may leave nothing of a function such as `x * 1`.
        return (
            candidate.estimate.seconds / plain.estimate.seconds if plain.estimate.seconds else 1.0
        )

    def saves_much(self, candidate: Candidate) -> bool:
        if self.baseline.plain is None:
            return True
        before, after = self.peak(self.baseline.plain), self.peak(candidate)
        return before >= LARGE_SAVING * after and before - after >= _SMALLEST_SAVING

    def saves_compiling(self, candidate: Candidate) -> bool:
        plain = self.baseline.plain
        if plain is None or remedy.NAME not in candidate.remedies:
            return False
        before, after = map(walk.Tally(), (plain.gradient, candidate.gradient))
        return before >= max(2 * remedy.MANY_EQUATIONS, 4 * after)

    def best(self) -> Candidate | None:
        """The fastest that fits. If the function fits already: a large saving that costs little."""
        fitting = [c for c in self.candidates if self.fits(c) and not c.risk]
        plain = self.baseline.plain
        if plain is None or not self.fits(plain):
            fitting = fitting or [c for c in self.candidates if self.fits(c)]
            # Compiling would cost more than any number of runs is likely to win back.
            fitting = [c for c in fitting if self.saves_compiling(c)] or fitting
        else:
            limit = _LITTLE_TIME * plain.estimate.seconds
            fitting = [c for c in fitting if c.estimate.seconds <= limit]
            rolled = [c for c in fitting if self.saves_compiling(c)]
            fitting = [c for c in rolled or fitting if self.saves_much(c)] or rolled
            # Once nearly all the memory is gone, time matters more than the last few percent.
            least = min(map(self.peak, fitting), default=0)
            enough = max(LARGE_SAVING * least, self.peak(plain) / 20)
            fitting = [candidate for candidate in fitting if self.peak(candidate) <= enough]
        return min(fitting, key=lambda candidate: candidate.estimate.seconds, default=None)
