"""What every remedy starts from, and what it proposes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

from jaxmem._src import compat, progress
from jaxmem._src.calls import arguments, tracing
from jaxmem._src.calls.gradient import Objective
from jaxmem._src.cost import shares
from jaxmem._src.cost.estimate import Estimate, estimate
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.evaluate import FlatFunction, retrace


@dataclasses.dataclass(eq=False)
class Candidate:
    """One way to compute the function, with the estimate for its gradient."""

    remedies: tuple[str, ...]
    summary: str
    fn: FlatFunction
    gradient: compat.Jaxpr
    estimate: Estimate
    details: tuple[str, ...] = ()  # what was done, in the user's own lines
    weakness: str | None = None  # the reason, should it turn out to save little
    chunk: int | None = None  # of forward mode
    risk: str | None = None  # why it is chosen only if nothing else fits


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a remedy does not apply, to the function or to a part of it."""

    remedy: str
    summary: str
    reason: str


@dataclasses.dataclass
class Baseline:
    """A function as the user wrote it.

    Attributes:
      plain: None if JAX cannot reverse it, because of the `irreversible` loops.
      is_rewritable: False if only the function itself can be differentiated, and not its jaxpr.
    """

    objective: Objective
    plain: Candidate | None
    irreversible: list[walk.Located]
    is_rewritable: bool = True

    @classmethod
    def of(cls, call: arguments.Call, objective: Objective) -> "Baseline":
        program = objective.program
        progress.announce(f"Tracing the gradient of {program.name}")
        try:
            gradient = objective.trace_gradient(program)
            if not walk.holds_tracers(gradient):
                return cls(objective, _as_written(program, gradient), [])
        except Exception as error:
            if compat.is_while_reversal_error(error) and (loops := objective.irreversible_loops()):
                return cls(objective, None, loops)

        # Differentiating the function itself either works, or fails with the user's frames.
        def itself(*inputs: Any) -> list[Any]:
            return call.on(inputs[: len(call.arrays)]).arrays

        try:
            gradient = objective.trace_gradient(itself)
        except JaxmemError:
            raise
        except Exception as error:
            failure = f"JAX cannot differentiate {program.name}"
            raise tracing.explain(error, failure, call, program.user) from error
        return cls(objective, _as_written(itself, gradient), [], is_rewritable=False)

    @functools.cached_property
    def value(self) -> Estimate:
        """The estimate for the function with no gradient taken."""
        return estimate(self.objective.program.jaxpr)

    def measure(self, remedy: str, summary: str, fn: FlatFunction, **notes: Any) -> Candidate:
        """Estimate a rewrite in the same way as the original, so that advice and fix agree."""
        progress.announce(f"Trying: {summary}")
        gradient = self.objective.trace_gradient(fn)
        candidate = Candidate((remedy,), summary, fn, gradient, estimate(gradient), **notes)
        if self.plain and self.plain.remedies:
            candidate.remedies = *self.plain.remedies, remedy
            candidate.summary = f"{self.plain.summary}; {summary}"
            candidate.details = *self.plain.details, *candidate.details
        return candidate

    def after(self, candidate: Candidate) -> "Baseline":
        """A rewrite, as the start for another."""
        program = self.objective.program
        program = dataclasses.replace(program, jaxpr=retrace(candidate.fn, program.input_avals))
        return Baseline(dataclasses.replace(self.objective, program=program), candidate, [])

    def is_held_outside_loops(self) -> bool:
        """Whether much of the peak is in arrays that no loop keeps for its steps."""
        if self.plain is None:
            return False
        loose = sum(s.nbytes for s in shares.at_peak(self.plain.estimate) if s.keeper is None)
        return loose >= self.plain.estimate.peak_bytes / 4


def _as_written(fn: FlatFunction, gradient: compat.Jaxpr) -> Candidate:
    return Candidate((), "as written", fn, gradient, estimate(gradient))


class Remedy(Protocol):
    """The shape of each module in this package."""

    NAME: str
    # How many candidates are worth comparing even if the first one fits.
    ALWAYS_COMPARED: int

    def is_promising(self, baseline: Baseline, budget: int) -> bool:
        """If not, it is tried only when nothing else fits."""

    def propose(
        self, baseline: Baseline, budget: int, insist: bool
    ) -> Iterator[Candidate | Obstacle]:
        """Ever thriftier candidates, each made only when it is asked for.

        Args:
          insist: go on however slow they are, because the user asked for this remedy alone.
        """
