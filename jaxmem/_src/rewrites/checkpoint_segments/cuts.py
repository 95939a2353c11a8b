"""Find where to cut straight-line code: where little is live, and at even distances."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables

_MOST_CUTS = 64  # of one level, since each segment is traced and compiled on its own


@dataclasses.dataclass(frozen=True)
class Cutting:
    """Where straight-line code is cut.

    Attributes:
      cuts: the equations that begin a segment. What follows the last is not computed again.
      groups: those of the cuts that begin a segment of segments, if there are two levels.
    """

    cuts: tuple[int, ...]
    groups: tuple[int, ...] = ()


class Profile:
    """What a jaxpr's gradient keeps for each equation, and what is live between equations."""

    def __init__(self, jaxpr: Jaxpr, perturbed: Collection[int], kept_bytes: int) -> None:
        """`kept_bytes` is the total as written, which the equations' own sizes only apportion."""
        eqns, has_tangent = jaxpr.eqns, perturbed_variables(jaxpr, perturbed)
        weights = np.array(
            [_weight(eqn) * bool(has_tangent & {*eqn.outvars}) for eqn in eqns], float
        )
        self.residuals_before = np.cumsum([0, *weights]) * kept_bytes / max(weights.sum(), 1)
        self._end, last_read = len(eqns), walk.last_reads(eqns)
        changes, unread = np.zeros(len(eqns) + 2), has_tangent & {*jaxpr.invars}
        for index, eqn in enumerate(eqns):
            # An input that several segments read gets a cotangent from each. XLA adds them last.
            unread -= (first_read := unread.intersection(walk.variables(eqn.invars)))
            for var in (*eqn.outvars, *first_read):
                changes[index + 1] += avals.nbytes(var.aval)
                changes[last_read.get(var, index) + 1] -= avals.nbytes(var.aval)
        self.live = np.cumsum(changes)[:-1]

    def cuts(self, most: float, first: int = 0, last: int | None = None) -> list[int]:
        """The cuts with the least live in all, between which at most this many bytes are kept."""
        last, before = self._end if last is None else last, self.residuals_before
        costs, previous, window = {first: 0.0}, {}, collections.deque([first])
        for index in range(first + 1, last + 1):
            while len(window) > 1 and before[index] - before[window[0]] > most:
                window.popleft()
            previous[index], costs[index] = window[0], costs[window[0]] + self.live[index] + 1
            while window and costs[window[-1]] >= costs[index]:
                window.pop()
            window.append(index)
        found = [last]
        while found[-1] != first:
            found.append(previous[found[-1]])
        return found[-2:0:-1]

    def peak(self, cuts: Sequence[int]) -> float:
        ends = np.array([0, *cuts, self._end])
        return float(np.max(np.cumsum(self.live[ends[:-1]]) + np.diff(self.residuals_before[ends])))

    @functools.cached_property
    def lowest(self) -> Cutting:
        """The fewest cuts whose peak is within 5% of the lowest that any spacing gives."""
        options = [self.cuts(self.residuals_before[-1] / 1.5**k) for k in range(1, 16)]
        options = [cuts for cuts in options if len(cuts) <= _MOST_CUTS] or options[:1]
        enough = 1.05 * min(map(self.peak, options))
        return Cutting(tuple(next(cuts for cuts in options if self.peak(cuts) <= enough)))

    def within(self, room: float) -> Cutting:
        """The cuts with the lowest peak, but with as long a last segment as `room` allows."""
        cuts, before = self.lowest.cuts, self.residuals_before
        tail = np.cumsum(self.live[[*cuts]]) + before[-1] - before[[*cuts]]
        return Cutting(cuts[: next((i + 1 for i, n in enumerate(tail) if n <= room), len(cuts))])

    def two_levels(self) -> Cutting:
        """Segments of segments. The 20% of slack lets a cut move to where less is live."""
        count = len(self.lowest.cuts) + 1
        each = max(count ** (2 / 3), 2)
        groups = self.cuts(1.2 * self.residuals_before[-1] / each)
        inner = (
            self.cuts(1.2 * self.residuals_before[-1] / each**2, *ends)
            for ends in itertools.pairwise([0, *groups, self._end])
        )
        return Cutting(tuple(sorted([*groups, *itertools.chain(*inner)])), tuple(groups))


def _weight(eqn: Equation) -> float:
    if eqn.primitive.name in primitives.VIEWS or eqn.primitive.name in primitives.FILLERS:
        return 0
    own = sum(avals.nbytes(var.aval) for var in eqn.outvars)
    if eqn.primitive.name != "scan" or walk.find(eqn.params["jaxpr"], "remat2"):
        return own
    return own + eqn.params["length"] * sum(map(_weight, eqn.params["jaxpr"].eqns))
