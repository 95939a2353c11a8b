"""Find where to cut straight-line code: where little is live, and at even distances."""

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables

_WORTH_CUTTING = 0.8  # the cuts have to bring the residuals down to this share
_FEWEST_FOR_TWO_LEVELS = 7  # with no more segments than this, a second level saves nothing
_MOST_CUTS = 64  # in one level, since each segment is traced and compiled on its own


class Cutting(NamedTuple):
    """Where straight-line code is cut.

    Attributes:
      cuts: the indices of the equations that begin a segment. The code after the last cut is not
        recomputed.
      groups: those of the cuts that begin a segment of segments, if there are two levels.
    """

    cuts: tuple[int, ...]
    groups: tuple[int, ...] = ()


class Profile:
    """The bytes of residuals, and the live bytes, at each equation of straight-line code.

    Args:
      residuals: the bytes that each equation keeps for the backward pass.
      spans: each variable's bytes, and the first and the last equation at which it is live.
    """

    def __init__(self, residuals: np.ndarray, spans: Iterable[tuple[int, int, int]]) -> None:
        self._end, changes = len(residuals), np.zeros(len(residuals) + 2)
        for nbytes, first, last in spans:
            changes[first + 1] += nbytes
            changes[last + 1] -= nbytes
        self.residuals_before, self.live = np.cumsum([0, *residuals]), np.cumsum(changes)[:-1]

    @classmethod
    def of_function(cls, jaxpr: Jaxpr, perturbed: Collection[int], kept_bytes: int) -> "Profile":
        """Returns the profile of a function that has not been differentiated yet.

        `kept_bytes` is the total of its residuals. We share that out among the differentiated
        equations in proportion to the sizes of their results.
        """
        eqns, has_tangent = jaxpr.eqns, perturbed_variables(jaxpr, perturbed)
        weights = [_weight(eqn) * bool(has_tangent & {*eqn.outvars}) for eqn in eqns]
        spans, last_read, unread = [], walk.last_reads(eqns), has_tangent & {*jaxpr.invars}
        for index, eqn in enumerate(eqns):
            # An input that several segments read gets a cotangent from each. XLA adds them last.
            unread -= (first_read := unread.intersection(walk.variables(eqn.invars)))
            for var in (*eqn.outvars, *first_read):
                spans.append((avals.nbytes(var.aval), index, last_read.get(var, index)))
        return cls(np.array(weights, float) * kept_bytes / max(sum(weights), 1), spans)

    def cuts(self, most: float, first: int = 0, last: int | None = None) -> list[int]:
        """Returns cuts that leave at most `most` bytes of residuals in each segment, if possible.

        Of all such cuts between `first` and `last`, these have the fewest live bytes in total.
        """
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

    def saving_over(self, cutting: Cutting) -> float:
        """Returns how many bytes less `lowest` needs than `cutting` does."""
        return self.peak(cutting.cuts) - self.peak(self.lowest.cuts)

    def is_worth_cutting(self, cutting: Cutting) -> bool:
        return self.peak(cutting.cuts) <= _WORTH_CUTTING * self.residuals_before[-1]

    @functools.cached_property
    def lowest(self) -> Cutting:
        """The fewest cuts whose peak is within 5% of the lowest that any spacing gives."""
        options = [self.cuts(self.residuals_before[-1] / 1.5**k) for k in range(1, 16)]
        options = [cuts for cuts in options if len(cuts) <= _MOST_CUTS] or options[:1]
        enough = 1.05 * min(map(self.peak, options))
        return Cutting(tuple(next(cuts for cuts in options if self.peak(cuts) <= enough)))

    def within(self, room: float) -> Cutting:
        """Returns the cuts of `lowest`, less as many of the last ones as `room` bytes allow."""
        cuts, before = self.lowest.cuts, self.residuals_before
        tail = np.cumsum(self.live[[*cuts]]) + before[-1] - before[[*cuts]]
        return Cutting(cuts[: next((i + 1 for i, n in enumerate(tail) if n <= room), len(cuts))])

    def two_levels(self) -> Cutting:
        """Returns cuts for segments within segments, or `lowest` if there are too few for that.

        A segment may be 20% over its even share, so that a cut can move to where less is live.
        """
        if (count := len(self.lowest.cuts) + 1) <= _FEWEST_FOR_TWO_LEVELS:
            return self.lowest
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
