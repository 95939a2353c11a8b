"""What a remedy is: one function that proposes steps, and one that applies them."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import FlatFunction
from jaxmem._src.cost import shares
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.jaxprs import walk

T = TypeVar("T")


class Step(NamedTuple):
    """One change to a program. It is plain data, and means the same in every process.

    Attributes:
      action: names the `Remedy` that applies it.
      params: numbers, strings and tuples of them, which only that remedy reads.
      where: the path to the equation that it changes, or empty for the whole program.
    """

    action: str
    params: tuple[Any, ...] = ()
    where: walk.Path = ()


Steps = tuple[Step, ...]


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """A program with some steps applied. It has the same results and derivatives.

    Attributes:
      summary: a few words on what was done, for the table of options.
      details: one line for each change, which names the user's own line.
      risk: a note for the plan, which says when the gradient may differ from reverse mode's.
      by_hand: the line that does the same without jaxmem, if there is one.
      stacked: sets of inputs that have become the rows of one array. The rewrite is right only for
        a derivative that perturbs all of a set or none of it.
      steps, remedies: the steps and their remedies' names. The planner fills these in.
    """

    fn: FlatFunction
    summary: str = ""
    details: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    risk: str | None = None
    by_hand: str | None = None
    stacked: tuple[frozenset[int], ...] = ()
    steps: Steps = ()
    remedies: tuple[str, ...] = ()

    def then(self, later: "Rewrite") -> "Rewrite":
        """Returns `later`, with this rewrite's summary, details and steps put before its own.

        `later` is a rewrite of this rewrite's program.
        """
        return Rewrite(
            later.fn,
            f"{self.summary}; {later.summary}",
            self.details + later.details,
            risk=self.risk or later.risk,
            stacked=self.stacked + later.stacked,
            steps=self.steps + later.steps,
            remedies=self.remedies + later.remedies,
        )


class Proposal(NamedTuple):
    """Steps that a remedy thinks are worth trying.

    Attributes:
      weakness: the reason to give the user if they turn out to save little.
      followed_by: the name of another remedy to try on the result, before the next proposal.
      is_last_resort: whether to choose them only if nothing else fits.
    """

    steps: Steps
    weakness: str | None = None
    followed_by: str | None = None
    is_last_resort: bool = False


class Obstacle(NamedTuple):
    """Why a remedy does not apply, to the program or to a part of it."""

    remedy: str
    summary: str
    reason: str


Proposals = Iterator[Proposal | Obstacle]


class Start(Protocol):
    """The program that a remedy starts from. Other remedies may have changed it already."""

    transform: Transform
    device: Device
    is_only_remedy: bool  # the user has named only this remedy, and so wants it however slow it is

    @property
    def program(self) -> Program: ...

    @property
    def irreversible_loops(self) -> Sequence[walk.Located]:
        """The loops that stop reverse mode. If there are any, `needs` must not be read."""

    @property
    def needs(self) -> Estimate:
        """The estimate for the program under its transform, before this remedy's steps."""

    @property
    def value_needs(self) -> Estimate:
        """The estimate for the program with no transform."""

    def estimate(self, steps: Steps) -> Estimate:
        """The estimate for the program under its transform, after these steps."""

    def estimate_of(self, fn: FlatFunction) -> Estimate:
        """The estimate for a function that stands in for the program, under its transform."""

    def once(self, make: Callable[..., T], *args: Hashable) -> T:
        """Returns `make(self, *args)`, and caches the result for later calls."""


class Role(enum.Enum):
    """How a remedy combines with those that follow it in the registry."""

    ALONE = "no other remedy follows it"
    CURES = "others follow it if it saves memory by itself"
    PREPARES = "it saves little by itself, and makes a program that others can work on"
    SHORTENS = "it prepares, and makes the program shorter, so a long program gets it first"


class Remedy(NamedTuple):
    """A kind of rewrite. The search knows a remedy only by these fields.

    Attributes:
      name: what users call it. Two remedies may share a name.
      action: the unique name by which a `Step` refers to it.
      propose: `propose(start, budget)` yields proposals that need less and less memory, for as
        long as the search asks.
      apply: `apply(start, steps)` makes the rewrite. It must not ask `start` for an estimate, so
        that a saved plan is applied without tracing the gradient.
      is_promising: `is_promising(start, budget)` says whether the remedy is likely to help. If it
        is not, the remedy is tried only when nothing else fits.
      is_usual: whether it is among the first things that people try. It may make a program faster,
        so it is tried even if another remedy fits, and a report shows it even if it does not help.
      is_slow_to_try: whether to leave it out after another remedy, unless it is promising.
      reverses_loops: whether it applies to a program that has no gradient as it is written.
      always_compared: how many of its proposals are tried even if the first one fits.
    """

    name: str
    action: str
    propose: Callable[[Start, int], Proposals]
    apply: Callable[[Start, Steps], Rewrite]
    is_promising: Callable[[Start, int], bool] = lambda start, budget: True
    role: Role = Role.CURES
    is_usual: bool = False
    is_slow_to_try: bool = False
    reverses_loops: bool = False
    always_compared: int = 1


def is_held_outside_loops(start: Start, budget: int) -> bool:
    """Whether at least a quarter of the peak is in arrays other than the residuals of loops."""
    loose = sum(share.nbytes for share in shares.at_peak(start.needs) if share.saved_by is None)
    return loose >= start.needs.peak_bytes / 4
