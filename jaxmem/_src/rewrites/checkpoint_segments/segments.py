"""Cut straight-line code where little is live, and compute each stretch again on the way back."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxmem._src import compat
from jaxmem._src.autodiff import transpose
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.cost import primitives
from jaxmem._src.jaxprs import avals, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables
from jaxmem._src.jaxprs.evaluate import FlatFunction, bind, evaluate, retrace
from jaxmem._src.jaxprs.rules import Indices

_Cuts = Sequence[int]  # the equations that start a stretch, but for the first

_MOST_CUTS = 64  # of one level, since each stretch is traced and compiled on its own


@dataclasses.dataclass(frozen=True)
class Cutting:
    """Where straight-line code is cut.

    Attributes:
      cuts: the equations that begin a stretch. What follows the last is not computed again.
      groups: those of the cuts that begin a stretch of stretches, if there are two levels.
    """

    cuts: tuple[int, ...]
    groups: tuple[int, ...] = ()


class Line:
    """What a jaxpr's gradient keeps for each equation, and what is live between equations."""

    def __init__(self, jaxpr: Jaxpr, moving: Collection[int], kept_bytes: int) -> None:
        """`kept_bytes` is the total as written, which the equations' own sizes only apportion."""
        self.jaxpr, moves = jaxpr, perturbed_variables(jaxpr, moving)
        weights = np.array(
            [_weight(eqn) * bool(moves & {*eqn.outvars}) for eqn in jaxpr.eqns], float
        )
        self.before = np.cumsum([0, *weights]) * kept_bytes / max(weights.sum(), 1)
        last_read = {
            atom: index
            for index, eqn in enumerate(jaxpr.eqns)
            for atom in eqn.invars
            if not isinstance(atom, core.Literal)
        }
        changes = np.zeros(len(jaxpr.eqns) + 2)
        for index, eqn in enumerate(jaxpr.eqns):
            for var in eqn.outvars:
                changes[index + 1] += avals.nbytes(var.aval)
                changes[last_read.get(var, index) + 1] -= avals.nbytes(var.aval)
        # An input that several stretches read gets a cotangent from each, and XLA adds them last.
        unread = moves & {*jaxpr.invars}
        for index, eqn in enumerate(jaxpr.eqns):
            for var in unread.intersection(a for a in eqn.invars if isinstance(a, core.Var)):
                unread.remove(var)
                changes[index + 1] += avals.nbytes(var.aval)
                changes[last_read[var] + 1] -= avals.nbytes(var.aval)
        self.live = np.cumsum(changes)[:-1]

    def cuts(self, most: float, first: int = 0, last: int | None = None) -> list[int]:
        """The cuts with the least live in all, between which at most this many bytes are kept."""
        last = len(self.jaxpr.eqns) if last is None else last
        costs, previous = {first: 0.0}, {}
        window = collections.deque([first])
        for index in range(first + 1, last + 1):
            while len(window) > 1 and self.before[index] - self.before[window[0]] > most:
                window.popleft()
            previous[index], costs[index] = window[0], costs[window[0]] + self.live[index] + 1
            while window and costs[window[-1]] >= costs[index]:
                window.pop()
            window.append(index)
        found = [last]
        while found[-1] != first:
            found.append(previous[found[-1]])
        return found[-2:0:-1]

    def peak(self, cuts: _Cuts) -> float:
        ends = np.array([0, *cuts, len(self.jaxpr.eqns)])
        return float(np.max(np.cumsum(self.live[ends[:-1]]) + np.diff(self.before[ends])))

    def thriftiest(self) -> Cutting:
        options = [self.cuts(self.before[-1] / 1.5**k) for k in range(1, 16)]
        options = [cuts for cuts in options if len(cuts) <= _MOST_CUTS] or options[:1]
        enough = 1.05 * min(map(self.peak, options))
        return Cutting(tuple(next(cuts for cuts in options if self.peak(cuts) <= enough)))

    def within(self, room: float) -> Cutting:
        """As the thriftiest, but with as long an end left alone as there is room for."""
        cuts = self.thriftiest().cuts
        tail = np.cumsum(self.live[[*cuts]]) + self.before[-1] - self.before[[*cuts]]
        return Cutting(cuts[: next((i + 1 for i, n in enumerate(tail) if n <= room), len(cuts))])

    def two_levels(self) -> Cutting:
        count = len(self.thriftiest().cuts) + 1
        each = max(count ** (2 / 3), 2)
        groups = self.cuts(1.2 * self.before[-1] / each)
        inner = (
            self.cuts(1.2 * self.before[-1] / each**2, *ends)
            for ends in itertools.pairwise([0, *groups, len(self.jaxpr.eqns)])
        )
        return Cutting(tuple(sorted([*groups, *itertools.chain(*inner)])), tuple(groups))


def _weight(eqn: Equation) -> float:
    if eqn.primitive.name in primitives.VIEWS or eqn.primitive.name in primitives.FILLERS:
        return 0
    own = sum(avals.nbytes(var.aval) for var in eqn.outvars)
    if eqn.primitive.name != "scan" or walk.find(eqn.params["jaxpr"], "remat2"):
        return own
    return own + eqn.params["length"] * sum(map(_weight, eqn.params["jaxpr"].eqns))


@dataclasses.dataclass
class _Stretch:
    """Stands among equations, so it has their `invars`, `outvars`, source and context."""

    eqns: Sequence[Any]
    invars: list[Any]
    outvars: list[Any]
    source_info: Any
    ctx: Any
    constvars = ()


def segmented(jaxpr: Jaxpr, cutting: Cutting) -> FlatFunction:
    nodes = _stretches(jaxpr.eqns, jaxpr.outvars, cutting.cuts)
    if cutting.groups:
        starts = {id(jaxpr.eqns[index]) for index in cutting.groups}
        firsts = [node.eqns[0] if isinstance(node, _Stretch) else node for node in nodes]
        nodes = _stretches(
            nodes, jaxpr.outvars, [i for i, e in enumerate(firsts) if id(e) in starts]
        )
    return functools.partial(evaluate, jaxpr, eqns=nodes, apply=_apply)


def _stretches(nodes: Sequence[Any], outputs: Sequence[Any], cuts: _Cuts) -> list[Any]:
    """Side effects stay outside, since they must not be repeated."""
    last_read = {id(atom): i for i, node in enumerate(nodes) for atom in node.invars}
    last_read |= {id(atom): len(nodes) for atom in outputs}
    loud = {i for i, node in enumerate(nodes) if not isinstance(node, _Stretch) and _is_loud(node)}
    end = max(cuts, default=0)
    bounds = sorted(i for i in {0, *cuts, *loud, *(i + 1 for i in loud)} if i <= end)
    result: list[Any] = []
    for first, last in itertools.pairwise(bounds):
        own = nodes[first:last]
        if first in loud:
            result += own
            continue
        made = {var: None for node in own for var in node.outvars}
        read = (a for node in own for a in node.invars if not isinstance(a, core.Literal))
        inputs = [var for var in dict.fromkeys(read) if var not in made]
        kept = [var for var in made if last_read.get(id(var), 0) >= last]
        source = own[0].source_info.replace(name_stack=compat.empty_name_stack())
        result.append(_Stretch(own, inputs, kept, source, own[0].ctx))
    return [*result, *nodes[end:]]


def _is_loud(eqn: Equation) -> bool:
    inner = (found for jaxpr in walk.inner_jaxprs(eqn) for found in walk.find(jaxpr, "rng_uniform"))
    return compat.has_side_effects(eqn) or eqn.primitive.name == "rng_uniform" or any(inner)


def _apply(node: Any, *args: Any) -> Sequence[Any]:
    if not isinstance(node, _Stretch):
        return bind(node, *args)
    return recomputed(lambda *args: evaluate(node, *args, apply=_apply), *args)


def recomputed(fn: FlatFunction, *args: Any) -> Sequence[Any]:
    """`jax.checkpoint(fn)(*args)`, in a form that XLA cannot undo.

    On CPU it merges the two computations again (JAX 0.10), or fuses the gradients of all the
    stretches into one sum that keeps their terms alive.
    """
    if jax.default_backend() != "cpu":
        return jax.checkpoint(fn)(*args)
    return transpose.mapped_first(retrace(fn, avals.of(args)), _recomputed_in_a_branch)(*args)


def _recomputed_in_a_branch(jaxpr: Jaxpr) -> FlatFunction:
    def pull(known: Sequence[Any], moving: Indices, cotangents: dict[int, Any]) -> Sequence[Any]:
        # XLA merges nothing across a branch, and cannot tell that this one is always taken.
        return lax.cond(
            lax.optimization_barrier(np.True_),
            lambda: transpose.pull_back(transpose.as_it_is(jaxpr), known, moving, cotangents),
            lambda: [compat.zeros_like_aval(jax.typeof(known[i])) for i in moving],
        )

    return transpose.reversed_by(jaxpr, pull)
