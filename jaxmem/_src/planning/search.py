"""Gather candidates from the remedies, and rank them against a budget."""

from collections.abc import Callable, Iterator, Sequence

from jaxmem._src import compat, progress
from jaxmem._src.errors import JaxmemError, UsageError
from jaxmem._src.memory import xla
from jaxmem._src.planning.allowance import Allowance
from jaxmem._src.program import source
from jaxmem._src.program.gradient import LEAKY_RULE
from jaxmem._src.remedies import checkpoint_loop, forward_mode
from jaxmem._src.remedies.base import Baseline, Candidate, Obstacle, Remedy
from jaxmem._src.sizes import MIB

REMEDIES: dict[str, Remedy] = {module.NAME: module for module in (forward_mode, checkpoint_loop)}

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


class Search:
    """The candidates found so far. The report and `shrink` both choose through this."""

    def __init__(
        self,
        baseline: Baseline,
        allowance: Allowance,
        names: Sequence[str] | None = None,
        confirm: Callable[[compat.Jaxpr, int], xla.Confirmed] = xla.confirm,
    ) -> None:
        self.baseline = baseline
        self.allowance = allowance
        self.budget = allowance.for_gradient
        self._confirm = confirm
        self.candidates: list[Candidate] = []
        self.obstacles: list[Obstacle] = []
        self.confirmed: dict[Candidate, xla.Confirmed] = {}
        insist = names is not None and len(names) == 1
        self._proposals = {
            name: self._propose(name, insist) for name in (REMEDIES if names is None else names)
        }

    def _propose(self, name: str, insist: bool) -> Iterator[Candidate | Obstacle]:
        title = name.replace("-", " ")
        if not self.baseline.is_rewritable:
            yield Obstacle(name, title, LEAKY_RULE)
            return
        try:
            yield from REMEDIES[name].propose(self.baseline, self._goal(), insist)
        except JaxmemError as error:
            yield Obstacle(name, title, str(error))
        except Exception as error:  # a rule that is missing, in JAX or in a library's primitive
            yield Obstacle(name, title, f"JAX raised {source.summarise(error)}")

    def extend(self) -> None:
        """Ask each remedy for candidates until one is small enough or it has no more."""
        for name, proposals in self._proposals.items():
            while not self._has_enough(name) and (proposal := next(proposals, None)):
                if isinstance(proposal, Obstacle):
                    self.obstacles.append(proposal)
                else:
                    self.candidates.append(proposal)

    def _goal(self) -> int:
        """The budget, or if the function fits as it is, a saving that is worth having."""
        plain = self.baseline.plain
        return self.peak(plain) // LARGE_SAVING if plain and self.fits(plain) else self.budget

    def _has_enough(self, name: str) -> bool:
        goal = self._goal()
        own = [candidate for candidate in self.candidates if name in candidate.remedies]
        return len(own) >= REMEDIES[name].ALWAYS_COMPARED and any(self.peak(c) <= goal for c in own)

    def peak(self, candidate: Candidate) -> int:
        """XLA's figure where it has been asked for, and otherwise the estimate."""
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
            self.confirmed[candidate] = self._confirm(candidate.gradient, constant_bytes)

    def relative_time(self, candidate: Candidate) -> float | None:
        plain = self.baseline.plain
        return None if plain is None else candidate.estimate.seconds / plain.estimate.seconds

    def saves_much(self, candidate: Candidate) -> bool:
        if self.baseline.plain is None:
            return True
        before, after = self.baseline.plain.estimate.peak_bytes, candidate.estimate.peak_bytes
        return before >= LARGE_SAVING * after and before - after >= _SMALLEST_SAVING

    def best(self) -> Candidate | None:
        """The fastest that fits. If the function fits already: a large saving that costs little."""
        fitting = [candidate for candidate in self.candidates if self.fits(candidate)]
        plain = self.baseline.plain
        if plain is not None and self.fits(plain):
            limit = _LITTLE_TIME * plain.estimate.seconds
            fitting = [c for c in fitting if self.saves_much(c) and c.estimate.seconds <= limit]
            # Once nearly all the memory is gone, time matters more than the last few percent.
            least = min(map(self.peak, fitting), default=0)
            enough = max(LARGE_SAVING * least, self.peak(plain) / 20)
            fitting = [candidate for candidate in fitting if self.peak(candidate) <= enough]
        return min(fitting, key=lambda candidate: candidate.estimate.seconds, default=None)
