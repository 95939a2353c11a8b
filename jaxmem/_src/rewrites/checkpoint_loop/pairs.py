"""Checkpoint a loop in a program that has been differentiated already.

There a loop is a pair of scans. The forward one stacks residuals, and the backward one reads them
in the opposite order. So the forward scan keeps some of its carries in their place, and the
backward scan makes the residuals again from those. This needs no derivative rule, and so it also
reaches the loops inside a `custom_vjp`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.calls.tracing import Program
from jaxmem._src.compat import Arrays, Equation, FlatFunction, Jaxpr, Var
from jaxmem._src.jaxprs import avals, effects, walk
from jaxmem._src.jaxprs.evaluate import as_function, context_of, evaluate, group_equation
from jaxmem._src.jaxprs.inlining import inlined, is_only_for_derivatives
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites import keeping, masks
from jaxmem._src.rewrites.checkpoint_loop import ladder, paired_scans
from jaxmem._src.rewrites.checkpoint_loop.ladder import Ladder, Schedule, Scheduled
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Proposals
from jaxmem._src.rewrites.steps import Rewrite, Stage, Steps
from jaxmem._src.sizes import MIB

_LARGE_MASK = MIB

_Key = tuple[walk.Path, Ladder]
# Says where an operand of a backward scan comes from: the index of the forward scan's result, and
# the permutation that is applied to the axes of each row.
_Link = tuple[int, tuple[int, ...]]


def propose(start: Stage, goal: Goal) -> Proposals:
    """Moves the loops that hold the most one rung down the ladder in each round.

    A round may uncover pairs of inner loops, which later rounds can checkpoint.
    """
    peak, schedules = start.needs.peak_bytes, dict[_Key, Schedule]()
    _, rewriter = start.once(_rewritten, ())
    yield from rewriter.obstacles
    while rungs := ladder.next_round(
        rewriter.kept_bytes(),
        lambda key, share: key[1].below(schedules.get(key), share),
        peak,
        goal.nbytes,
    ):
        schedules.update(rungs)
        steps = tuple(sizes.step(where, how) for (where, sizes), how in schedules.items())
        peak, (_, rewriter) = start.apply(steps).needs.peak_bytes, start.once(_rewritten, steps)
        kept = (nbytes for key, nbytes in rewriter.kept_bytes().items() if key in schedules)
        proposal = ladder.proposal(steps, held := sum(kept), start.apply(steps).needs)
        # What one step makes, such as attention's scores, is no longer stacked and can be tiled.
        is_in_a_step = peak - held > goal.nbytes and {*schedules.values()} == {EACH_STEP}
        yield proposal._replace(followed_by="tile" if is_in_a_step else None)


def apply(start: Stage, steps: Steps) -> Rewrite:
    jaxpr, rewriter = start.once(_rewritten, steps)
    loops = planned(start, steps)
    return ladder.described(as_function(jaxpr), loops, rewriter.keep, len(rewriter.found) > 1)


def planned(start: Stage, steps: Steps) -> list[Scheduled]:
    return [*start.once(_rewritten, steps)[1].done.values()]


def _rewritten(start: Stage, steps: Steps) -> tuple[Jaxpr, "_PairRewriter"]:
    rewriter = _PairRewriter(start.program, steps)
    return rewriter.jaxpr(start.program.jaxpr), rewriter


class _PairRewriter(Rewriter):
    """Applies the steps. It records in `found` each pair, and in `done` those it has changed."""

    def __init__(self, program: Program, steps: Steps) -> None:
        super().__init__()
        self.found: dict[_Key, None] = {}
        self.done: dict[_Key, Scheduled] = {}
        steps, self.keep = ladder.split(steps)
        self.obstacles: dict[Obstacle, None] = {}
        self.schedules = {(s.where, sizes): how for s in steps for sizes, how in [ladder.read(s)]}
        self._user = program.user
        # A scan keeps its traceback when the code around it is rewritten.
        self._paths = {
            found.eqn.source_info.traceback: (index,)
            for index, found in enumerate(walk.equations(program.jaxpr))
            if found.eqn.primitive.name == "scan"
        }
        self._scans = walk.Tally(lambda eqn: eqn.primitive.name == "scan")

    def kept_bytes(self) -> dict[_Key, int]:
        return {key: key[1].kept_bytes(self.schedules.get(key)) for key in self.found}

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if self._scans(jaxpr) < 2:
            return None
        flat = inlined(jaxpr, self._user, is_only_for_derivatives)
        if self.schedules:  # as `jax.checkpoint` would
            flat = masks.inside_scans(flat, lambda atom: avals.nbytes(atom.aval) >= _LARGE_MASK)
        readers, replaced = _readers(flat), dict[int, Equation]()
        for eqn in flat.eqns:
            if eqn.primitive.name == "scan" and id(eqn) not in replaced:
                replaced |= self._checkpointed(eqn, _backward_scans(eqn, readers, replaced))
        eqns = walk.live_equations([replaced.get(id(eqn), eqn) for eqn in flat.eqns], flat.outvars)
        return functools.partial(evaluate, flat, eqns=[*map(self.within, eqns)])

    def _checkpointed(
        self, eqn: Equation, readers: list[tuple[Equation, dict[int, _Link]]]
    ) -> dict[int, Equation]:
        """Returns replacements for a forward scan and its backward scans, by the id of each."""
        loop, dropped = Loop.of(eqn), {k for _, links in readers for k, _ in links.values()}
        if not dropped or (loop.length or 0) < 2:
            return {}
        if effect := effects.describe_first(loop.body, self._user, but_prints=True):
            stack = walk.Located(eqn, None).stack(self._user)
            self.obstacles[ladder.obstacle(eqn, stack, f"{effect} would be repeated")] = None
            return {}
        step_bytes = sum(avals.nbytes(loop.body.outvars[k].aval) for k in dropped)
        sizes = Ladder(loop.length, max(loop.carry_bytes, 1), step_bytes)
        key = self._paths.get(eqn.source_info.traceback, ()), sizes
        self.found[key] = None
        if (schedule := self.schedules.get(key)) is None:
            return {}

        kept = [k for k in range(len(eqn.outvars)) if k not in dropped]
        body = inlined(loop.body, self._user, is_only_for_derivatives)
        dear = keeping.dear_among(
            walk.live_equations(body.eqns, [body.outvars[k] for k in dropped])
        )
        stack = walk.Located(eqn, None).stack(self._user)
        self.done[key] = Scheduled(eqn, stack, sizes, schedule, dear)
        saved = [*filter(self.keep.has, dear)] if schedule == EACH_STEP else []
        loop = dataclasses.replace(loop, body=body) if saved else loop
        forward = paired_scans.Forward(loop, kept, schedule, self.jaxpr, saved)
        checkpoints = object()  # in the place of a variable, for a value that is no array
        outvars = [checkpoints, *(eqn.outvars[k] for k in kept)]
        replaced = {id(eqn): _standing_for(eqn, forward.run, eqn.invars, outvars)}
        for reader, links in readers:
            others = (atom for i, atom in enumerate(reader.invars) if i not in links)
            run = paired_scans.Backward(Loop.of(reader), links, forward).run
            replaced[id(reader)] = _standing_for(
                reader, run, [checkpoints, *others], reader.outvars
            )
        return replaced


def _standing_for(
    eqn: Equation, fn: FlatFunction, invars: list[Any], outvars: list[Any]
) -> Equation:
    def run(*args: Any) -> Arrays:
        with context_of(eqn):
            return fn(*args)

    return group_equation(run, invars, outvars, eqn).replace(effects=eqn.effects)


def _readers(jaxpr: Jaxpr) -> dict[Var, list[tuple[Equation | None, int]]]:
    """Maps each variable to the (equation, operand index) pairs that read it.

    The equation is None where the variable is an output of the jaxpr.
    """
    found: dict[Var, list[tuple[Equation | None, int]]] = collections.defaultdict(list)
    for eqn, atoms in (*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)):
        for index, atom in enumerate(atoms):
            if walk.is_variable(atom):
                found[atom].append((eqn, index))
    return found


def _backward_scans(
    forward: Equation, readers: Mapping[Var, Sequence[Any]], taken: Collection[int]
) -> list[tuple[Equation, dict[int, _Link]]]:
    """Returns the scans that read the stacked outputs of `forward` in the opposite order.

    A stacked output is left out if anything but such a scan reads it.
    """
    loop = Loop.of(forward)

    def uses(var: Var, axes: tuple[int, ...]) -> Iterator[tuple[Any, int, tuple[int, ...]]]:
        for eqn, index in readers[var]:
            if eqn and eqn.primitive.name == "transpose":  # `vmap` leaves these between the scans
                yield from uses(eqn.outvars[0], tuple(axes[d] for d in eqn.params["permutation"]))
            else:
                yield eqn, index, axes

    def reads_backwards(eqn: Equation | None, index: int, axes: tuple[int, ...]) -> bool:
        if not eqn or eqn.primitive.name != "scan" or id(eqn) in taken or axes[0]:
            return False
        other = Loop.of(eqn)
        return other.reverse != loop.reverse and index >= other.consts + other.carries

    found: dict[int, tuple[Equation, dict[int, _Link]]] = {}
    for k, var in [*enumerate(forward.outvars)][loop.carries :]:
        own = [*uses(var, tuple(range(var.aval.ndim)))]
        for eqn, index, axes in own if all(itertools.starmap(reads_backwards, own)) else ():
            found.setdefault(id(eqn), (eqn, {}))[1][index] = k, tuple(d - 1 for d in axes[1:])
    return [*found.values()]
