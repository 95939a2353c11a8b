"""Find a program's loops again in its gradient.

A loop's traceback survives every transformation. Loops that one call site made, but that differ in
their shapes, bodies or effects, are told apart by a named scope as well.
"""

import collections
from collections.abc import Hashable, Sequence

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation, Jaxpr, Traceback
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs import primitives, scopes, walk
from jaxmem._src.jaxprs.evaluate import bind

LoopKey = tuple[Traceback, str | None]


class _Variant(str):
    traceback: Traceback


def key_of(loop: Equation, *around: Equation) -> LoopKey:
    """Returns a loop's traceback, and the scope that tells it from others with that traceback.

    The scope may be on one of the equations `around` the loop. A schedule turns one loop into
    several, and leaves the scope on the equation that encloses them.
    """
    traceback = loop.source_info.traceback
    marks = (mark for eqn in (loop, *around) for mark in scopes.marks_of(eqn, _Variant))
    return traceback, next((str(mark) for mark in marks if mark.traceback == traceback), None)


def key_of_node(loop: Node, trail: Sequence[Node]) -> LoopKey:
    nodes = loop, *reversed(trail)
    return key_of(*(eqn for node in nodes for eqn in node.origin.where.outwards()))


class TellLoopsApart(Rewriter):
    """Gives named scopes to loops that differ but share a traceback, if a jaxpr has any."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        super().__init__()
        self._equations = walk.Tally()
        self._kinds: dict[Traceback, dict[Hashable, int]] = collections.defaultdict(dict)
        for found in walk.find(jaxpr, *primitives.LOOPS):
            if all(eqn.primitive.name in primitives.TRANSPARENT for eqn in found.outwards()):
                kinds = self._kinds[found.eqn.source_info.traceback]
                kinds.setdefault(self._kind(found.eqn), len(kinds))

    def _kind(self, loop: Equation) -> Hashable:
        types = (compat.without_weak_type(atom.aval) for atom in (*loop.invars, *loop.outvars))
        size = loop.params.get("length"), self._equations.within(loop)
        return *size, compat.has_side_effects(loop), *types

    def is_target(self, eqn: Equation) -> bool:
        return primitives.is_loop(eqn) and len(self._kinds[eqn.source_info.traceback]) > 1

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        traceback = eqn.source_info.traceback
        mark = _Variant(f"loop_{self._kinds[traceback][self._kind(eqn)]}")
        mark.traceback = traceback
        inner = self.within(eqn)
        with jax.named_scope(mark):
            return bind(inner, *args)
