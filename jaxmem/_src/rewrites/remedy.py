"""What a remedy is: one function that proposes steps, and one that applies them."""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxmem._src.cost import shares
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.rewrites.steps import Rewrite, Stage, Steps


class Proposal(NamedTuple):
    """Steps that a remedy thinks are worth trying.

    Attributes:
      weakness: the reason to give the user if they turn out to save little.
      followed_by: the name of another remedy to try on the result, before the next proposal.
      is_last_resort: whether to choose them only if nothing else fits.
      has_rival: whether the next proposal may be faster, and is to be tried even if this one fits.
    """

    steps: Steps
    weakness: str | None = None
    followed_by: str | None = None
    is_last_resort: bool = False
    has_rival: bool = False


class Obstacle(NamedTuple):
    """Why a remedy does not apply, to the program or to a part of it."""

    remedy: str
    summary: str
    reason: str


Proposals = Iterator[Proposal | Obstacle]


class Goal(NamedTuple):
    """What the search wants of a remedy.

    Attributes:
      nbytes: the peak to aim for, by the estimate. It is the budget, unless the program fits that.
      is_only_remedy: whether the user has named only this remedy, and so wants it however slow.
      steps_for: searches from a stage of another program, and yields its best steps.
    """

    nbytes: int
    is_only_remedy: bool = False
    steps_for: Callable[[Stage], Iterator[Steps]] | None = None


class Role(enum.Enum):
    """How a remedy combines with those that follow it in the registry."""

    ALONE = "no other remedy follows it"
    CURES = "others follow it if it saves memory by itself"
    PREPARES = "it saves little by itself, and makes a program that others can work on"
    SHORTENS = "it prepares, and makes the program shorter, so a long program gets it first"
    SPEEDS = (
        "it saves no memory, and makes a faster program on which all the others are tried first"
    )


class Remedy(NamedTuple):
    """A kind of rewrite. The search knows a remedy only by these fields.

    Attributes:
      name: what users call it. Two remedies may share a name.
      action: the unique name by which a `Step` refers to it.
      propose: `propose(start, goal)` yields proposals that need less and less memory, for as
        long as the search asks. One that `SPEEDS` yields the fastest first.
      apply: `apply(start, steps)` makes the rewrite. It must not ask `start` for an estimate, so
        that a saved plan is applied without tracing the gradient.
      is_promising: `is_promising(start, goal)` says whether the remedy is likely to help. If it
        is not, the remedy is tried only when nothing else fits.
      is_usual: whether it is among the first things that people try. It may make a program faster,
        so it is tried even if another remedy fits, and a report shows it even if it does not help.
      is_slow_to_try: whether to leave it out after another remedy, unless it is promising.
      reverses_loops: whether it applies to a program that has no gradient as it is written.
      always_compared: how many of its proposals are tried even if the first one fits.
      relax: `relax(start, steps, needs, spare)` returns faster steps to take in the place of its
        own `steps`, or None. They may add `spare` bytes to `needs`, the whole plan's estimate.
      is_portable: whether its steps name no equation, and so still hold if earlier steps change.
    """

    name: str
    action: str
    propose: Callable[[Stage, Goal], Proposals]
    apply: Callable[[Stage, Steps], Rewrite]
    is_promising: Callable[[Stage, Goal], bool] = lambda start, goal: True
    role: Role = Role.CURES
    is_usual: bool = False
    is_slow_to_try: bool = False
    reverses_loops: bool = False
    always_compared: int = 1
    relax: Callable[[Stage, Steps, Estimate, int], Steps | None] = lambda *_: None
    is_portable: bool = False


def is_held_outside_loops(start: Stage, goal: Goal) -> bool:
    """Whether at least a quarter of the peak is in arrays other than the residuals of loops."""
    loose = sum(share.nbytes for share in shares.at_peak(start.needs) if share.saved_by is None)
    return loose >= start.needs.peak_bytes / 4
