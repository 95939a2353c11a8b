"""Recompute straight-line code in a program that has been differentiated already.

The forward pass is taken to end where the most is live. It is cut into segments, and what a segment
keeps only for later code is dropped. The stretch of later code that reads it makes it again, from
what was live at the cut. So a batch can stay coupled, as it is by batch norm.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Atom, Equation, FlatFunction, Jaxpr, Var
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import avals, effects, primitives, walk
from jaxmem._src.jaxprs.evaluate import GROUP, evaluate, function_of, group_equation, retrace
from jaxmem._src.jaxprs.inlining import straight_line
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites import keeping
from jaxmem._src.rewrites.checkpoint_segments.cuts import Cutting, Profile
from jaxmem._src.rewrites.checkpoint_segments.segments import in_a_branch

_MOST_PASSES = 4  # the most forward passes to cut in one jaxpr, which may take several gradients
_SMALL = 64  # an array this many times smaller than its segment's largest residual is kept


class Recomputer(Rewriter):
    """Cuts each jaxpr whose residuals are large, and records in `done` the equations at the cuts.

    Args:
      least_bytes: a jaxpr with fewer bytes of residuals than this is left alone.
      choose: picks the cuts from a profile.
      spare: if this is not zero, it takes the cuts with the lowest peak, and then keeps dear
        results until it needs this many bytes more than with the cuts of `choose`.
    """

    def __init__(
        self,
        user: UserCode,
        device: Device,
        least_bytes: int,
        choose: Callable[[Profile], Cutting],
        spare: int = 0,
    ) -> None:
        super().__init__()
        self.done: list[Equation] = []
        self.dear: list[Equation] = []
        self.has_two_levels, self.kept = False, 0
        self._made_bytes = walk.Tally(avals.bytes_made)
        self._user, self._device, self._least_bytes = user, device, least_bytes
        self._choose, self._spare = choose, spare

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if self._made_bytes(jaxpr) < self._least_bytes:
            return None
        count, flat = len(self.done), straight_line(jaxpr, self._user)
        eqns, least = [*map(self.within, flat.eqns)], self._least_bytes
        for _ in range(_MOST_PASSES):
            code = _Pass(eqns, flat.outvars)
            if (residuals := code.profile.residuals_before[-1]) < least:
                break
            if (recomputing := self._cut(code, self._choose(code.profile))) is None:
                break
            # Another gradient is cut too if it is about as large. What is left of this one is not.
            eqns, least = recomputing, max(least, 2 / 3 * residuals)
        return functools.partial(evaluate, flat, eqns=eqns) if self.done[count:] else None

    def _cut(self, code: "_Pass", cutting: Cutting) -> list[Equation] | None:
        """Returns the equations with recomputation put in, or None if that would save little."""
        if not cutting.cuts or not code.profile.is_worth_cutting(code.profile.lowest):
            return None
        if self._spare:
            self._keep_the_dearest(code, self._spare + code.profile.saving_over(cutting))
            cutting = code.profile.lowest
        eqns, end = [*code.eqns], code.turn
        stretches, cuts = [], [0, *(cutting.groups or cutting.cuts)]
        segments = [code.dropped_by(*bounds) for bounds in itertools.pairwise(cuts)]
        while segments:  # the last segment's residuals are read first
            dropped = {var for var in segments.pop() if code.later_reads[var][0] >= end}
            if not dropped:
                continue
            start = min(code.later_reads[var][0] for var in dropped)
            others = (code.later_reads[var][0] for each in segments for var in each)
            bound = min((index for index in others if index > start), default=len(eqns))
            if dropped := {var for var in dropped if code.later_reads[var][-1] < bound}:
                end = 1 + max(code.later_reads[var][-1] for var in dropped)
                stretches.append((start, end, dropped))
        for start, end, dropped in reversed(stretches):
            eqns[start:end] = [self._recomputing(code, start, end, dropped, bool(cutting.groups))]
        self.done += [code.eqns[index] for index in cuts[1:] if stretches]
        return eqns if stretches else None

    def _keep_the_dearest(self, code: "_Pass", room: float) -> None:
        dear = keeping.dear_among(code.eqns[: code.profile.lowest.cuts[-1]])
        keeps = keeping.dearest([[(eqn, 1)] for eqn in dear], room, self._device)
        kept = [eqn for eqn, keep in zip(dear, keeps, strict=True) if keep.kinds]
        code.stored.update(var for eqn in kept for var in eqn.outvars)
        self.dear, self.kept = self.dear + dear, self.kept + len(kept)

    def _recomputing(
        self, code: "_Pass", start: int, end: int, dropped: set[Var], is_outer: bool
    ) -> Equation:
        """Returns one equation that recomputes `dropped`, and then runs `code.eqns[start:end]`."""
        needed, again = set(dropped), []
        for eqn in reversed(code.eqns[: code.turn]):
            if needed.intersection(eqn.outvars):
                needed.update(var for var in walk.variables(eqn.invars) if not code.is_stored(var))
                again.append(eqn)
        eqns = [*again[::-1], *code.eqns[start:end]]
        inputs = walk.free_variables(eqns)
        results = (var for eqn in code.eqns[start:end] for var in eqn.outvars)
        outputs = [var for var in results if code.last_read.get(var, 0) >= end]
        jaxpr = retrace(function_of(eqns, inputs, outputs), [var.aval for var in inputs])
        if is_outer:
            inner = Recomputer(self._user, self._device, 0, lambda profile: profile.lowest)
            jaxpr = inner.jaxpr(jaxpr)
            self.has_two_levels |= bool(inner.done)

        def run(*args: Array) -> Arrays:
            if self._device.recomputes_in_branches:
                return in_a_branch(lambda: evaluate(jaxpr, *args), [var.aval for var in outputs])
            return evaluate(jaxpr, *_after_each_other(args))

        return group_equation(run, inputs, outputs, code.eqns[start]).replace(effects=jaxpr.effects)


def _after_each_other(args: Arrays) -> Arrays:
    """Passes `args` through one optimisation barrier.

    None of the results is ready before all are, and XLA takes them for new values, so it cannot
    merge a recomputation with the original.
    """
    arrays = {i: x for i, x in enumerate(args) if not compat.is_ref(jax.typeof(x))}
    arrays = lax.optimization_barrier(arrays)
    return [arrays.get(i, x) for i, x in enumerate(args)]


class _Pass:
    """Straight-line code, taken as a forward pass up to `turn` and as later code from there on."""

    def __init__(self, eqns: Sequence[Equation], outputs: Sequence[Atom]) -> None:
        self.eqns, self.last_read = eqns, walk.last_reads(eqns, outputs)
        self._made_at = {var: index for index, eqn in enumerate(eqns) for var in eqn.outvars}
        self.turn = int(np.argmax(self._profile(len(eqns), {}, self.last_read).live))
        self.later_reads: dict[Var, list[int]] = collections.defaultdict(list)
        for index in range(self.turn, len(eqns)):
            for var in walk.variables(eqns[index].invars):
                if var in self._made_at and self._made_at[var] < self.turn:
                    self.later_reads[var].append(index)
        self._last_early_read = walk.last_reads(eqns[: self.turn])
        self.stored: set[Var] = set()
        self._computed_once = compared_with_own_elements(eqns)
        self._residuals = {var: self._size(var) for var in self.later_reads if self._may_drop(var)}
        self.profile = self._profile(self.turn, self._residuals, self._last_early_read)

    def _size(self, var: Var) -> int:
        name = self.eqns[self._made_at[var]].primitive.name
        return 0 if name in primitives.FILLERS else avals.nbytes(var.aval)

    def _profile(
        self, end: int, residuals: Mapping[Var, int], last_read: Mapping[Var, int]
    ) -> Profile:
        made = [(var, index) for var, index in self._made_at.items() if index < end]
        weights = np.zeros(end)
        for var, index in made:
            weights[index] += residuals.get(var, 0)
        return Profile(weights, ((self._size(v), i, last_read.get(v, i)) for v, i in made))

    def _may_drop(self, var: Var) -> bool:
        eqn = self.eqns[self._made_at[var]]
        is_kept = self.last_read.get(var) == len(self.eqns) or var in self._computed_once
        return not is_kept and eqn.primitive is not GROUP and not effects.has_effects(eqn)

    def dropped_by(self, start: int, end: int) -> set[Var]:
        """Returns the large residuals of a segment that no later segment reads.

        It records as stored the arrays that are small, that a later segment reads, or that must not
        be recomputed.
        """
        made = [var for eqn in self.eqns[start:end] for var in eqn.outvars]
        largest = max((self._residuals.get(var, 0) for var in made), default=0)
        for var in made:
            is_small = _SMALL * avals.nbytes(var.aval) < largest
            if is_small or self._last_early_read.get(var, 0) >= end or not self._may_drop(var):
                self.stored.add(var)
        return {var for var in made if var in self._residuals and var not in self.stored}

    def is_stored(self, var: Var) -> bool:
        return var in self.stored or var not in self._made_at
