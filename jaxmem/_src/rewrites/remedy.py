"""What a remedy is given, and what it proposes."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.compat import FlatFunction
from jaxmem._src.cost import shares
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.jaxprs import walk


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Another way to compute a program, with the same results and derivatives.

    Attributes:
      remedies: the names of those that made it.
      summary: a few words, for the table of options.
      details: what was done, in the user's own lines.
      weakness: the reason, should it turn out to save little.
      risk: when its gradient is not that of reverse mode. It is then offered, but only chosen for a
        user who names no other remedy.
      leaves_loops: whether checkpointing its loops is to be tried before the next proposal.
      by_hand: what to type for the same without jaxmem, if that is one line.
      stacked: sets of inputs that have become the rows of one array. It is right only for a
        derivative that perturbs all of a set or none of it.
      size: which one it is of its `Sizes`, if it comes in sizes.
    """

    fn: FlatFunction
    remedies: tuple[str, ...] = ()
    summary: str = ""
    details: tuple[str, ...] = ()
    weakness: str | None = None
    _: dataclasses.KW_ONLY
    risk: str | None = None
    leaves_loops: bool = False
    by_hand: str | None = None
    stacked: tuple[frozenset[int], ...] = ()
    size: int = 0

    def then(self, later: "Rewrite") -> "Rewrite":
        """`later`, which is a rewrite of this one, described as both together."""
        return dataclasses.replace(
            later,
            summary=f"{self.summary}; {later.summary}",
            details=self.details + later.details,
            remedies=self.remedies + later.remedies,
            risk=self.risk or later.risk,
            stacked=self.stacked + later.stacked,
            by_hand=None,
        )


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A rewrite whose memory grows about linearly with a size or a count. The planner finds which.

    Attributes:
      fixed_bytes: about what the peak would be at a size of zero.
      bytes_each: what each unit adds, if that is known exactly. `fixed_bytes` is then ignored.
    """

    build: Callable[[int], Rewrite]
    least: int
    most: int
    fixed_bytes: int = 0
    bytes_each: int | None = None


def share_that_fits(peak: int, fixed: int, budget: int) -> float:
    """How much of the part of a peak that is not fixed may remain."""
    return max(budget - fixed, 0) / max(peak - fixed, 1)


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """Why a remedy does not apply, to the program or to a part of it."""

    remedy: str
    summary: str
    reason: str


Proposal = Rewrite | Sizes | Obstacle


class Start(Protocol):
    """The part of a `planning.Problem` that a remedy may look at."""

    program: Program
    transform: Transform
    device: Device

    @property
    def irreversible_loops(self) -> Sequence[walk.Located]:
        """The loops that stop reverse mode. `needs` must not be read unless there are none."""

    @property
    def needs(self) -> Estimate:
        """Of the transformed program, with no further rewrite."""

    @property
    def value_needs(self) -> Estimate:
        """Of the program with no transform."""

    def estimate(self, rewrite: Rewrite) -> Estimate:
        """Of the transformed rewrite."""


class Remedy(NamedTuple):
    """A kind of rewrite.

    Attributes:
      propose: `propose(start, budget, is_only_remedy)` yields rewrites that need less and less, for
        as long as the planner asks. The only remedy that a user names is wanted however slow it is.
      is_promising: `is_promising(start, budget)`. If not, it is tried only when nothing else fits.
      always_compared: how many of its rewrites are worth comparing, even if the first one fits.
    """

    name: str
    propose: Callable[[Start, int, bool], Iterator[Proposal]]
    is_promising: Callable[[Start, int], bool] = lambda start, budget: True
    always_compared: int = 1


def is_held_outside_loops(start: Start, budget: int) -> bool:
    """Whether a quarter of the peak is in arrays that no loop saves for its steps."""
    if start.irreversible_loops:
        return False
    loose = sum(share.nbytes for share in shares.at_peak(start.needs) if share.saved_by is None)
    return loose >= start.needs.peak_bytes / 4
