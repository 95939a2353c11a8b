"""Guess which axes of a loop's operands and results are one and the same axis, such as the batch.

Two axes are taken for the same if some equation can be split along both. `recipes.py` then checks
each guess, so a wrong one costs only time.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from jaxmem._src.compat import Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.dependence import Dependence, Marks, marks_at
from jaxmem._src.jaxprs.splits import SUMMED, Axis, Split
from jaxmem._src.rewrites.tile.bodies import Wiring

SplitsOf = Callable[[Equation], Sequence[Split]]


class SameAxes:
    """A union-find that groups matching axes. A key is `(variable, axis)` or `(slot, axis)`."""

    def __init__(self, jaxprs: Iterable[Jaxpr], splits_of: SplitsOf) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        for eqn in itertools.chain.from_iterable(jaxpr.eqns for jaxpr in jaxprs):
            for split in splits_of(eqn):
                self.join(cut_axes(eqn, split))

    def root(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = self._parents.get(parent, parent)  # which halves the path
            key = parent
        return key

    def join(self, keys: Sequence[Hashable]) -> None:
        for key in keys[1:]:
            self._parents[self.root(key)] = self.root(keys[0])


def cut_axes(eqn: Equation, split: Split) -> list[tuple[Var, int]]:
    pairs = zip((*eqn.invars, *eqn.outvars), (*split.operands, *split.results), strict=True)
    return [
        (atom, axis)
        for atom, axis in pairs
        if axis is not None and axis != SUMMED and walk.is_variable(atom)
    ]


class OnRows(Dependence):
    """Follows values, but not through a solver's questions about the whole batch."""

    def __init__(self) -> None:
        super().__init__(of_values=True)

    def results(self, eqn: Equation, operands: Marks) -> Marks:
        is_question = eqn.primitive.name in primitives.OVER_THE_BATCH
        return (0,) if is_question else super().results(eqn, operands)


def guesses(
    eqn: Equation, wiring: Wiring, splits_of: SplitsOf, dependence: OnRows
) -> Iterator[list[Axis]]:
    """Yields guesses at how `eqn` can be tiled. Each guess lists an axis for every slot."""
    same = SameAxes((body.jaxpr for body in wiring.bodies), splits_of)
    slots: dict[tuple[int, int], int] = {}  # the length of each axis
    for jaxpr, inputs, outputs in wiring.bodies:
        for atom, port in zip((*jaxpr.invars, *jaxpr.outvars), (*inputs, *outputs), strict=True):
            if not walk.is_variable(atom):
                continue
            for d, length in enumerate(getattr(atom.aval, "shape", ())):
                slots[key := (port.slot, d + port.is_stacked)] = length
                same.join([key, (atom, d)])
    if eqn.primitive.name == "while":  # a batched test masks the leading axes of every carry
        test, _, (going_on,) = wiring.bodies[0]
        for d in range(test.outvars[0].aval.ndim):
            same.join([(slot, d) for slot in (going_on.slot, *wiring.results)])
    groups: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    for slot, axis in (key for key, length in slots.items() if length > 1):
        groups[same.root((slot, axis))].setdefault(slot, axis)
    asks = any(e.primitive.name in primitives.OVER_THE_BATCH for e, _ in walk.equations_of(eqn))
    for group in (*_unions([*groups.values()], slots), *groups.values()):
        axes: list[Axis] = [group.get(slot) for slot in range(wiring.slots)]
        # A result that has no such axis, and yet depends on it, can only be a sum over it.
        marks = dependence.results(eqn, marks_at(group, len(eqn.invars)))
        for slot, mark, var in zip(wiring.results, marks, eqn.outvars, strict=True):
            if mark and axes[slot] is None and avals.is_inexact(var.aval):
                axes[slot] = SUMMED
        if asks or any(axes[slot] is not None for slot in wiring.results):
            yield axes


def _unions(
    groups: list[dict[int, int]], lengths: Mapping[tuple[int, int], int]
) -> list[dict[int, int]]:
    """Joins groups of axes that have the same length and no slot in common.

    Parts of a body that never meet may still share a batch axis.
    """
    unions: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for group in sorted(groups, key=len, reverse=True):
        union = unions[lengths[next(iter(group.items()))]]
        if union.keys().isdisjoint(group):
            union |= group
    return [union for union in unions.values() if union not in groups]
