"""Propose schedules that keep less and less, for the loops that hold the most at the peak."""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

from jaxmem._src.autodiff.transpose import is_schedule
from jaxmem._src.compat import Equation
from jaxmem._src.cost import holders, shares
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites import keeping
from jaxmem._src.rewrites.checkpoint_loop import checkpointer, identity, ladder, pairs, reversal
from jaxmem._src.rewrites.checkpoint_loop.identity import LoopKey
from jaxmem._src.rewrites.checkpoint_loop.ladder import NAME, Binomial, Ladder, Schedule, Scheduled
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP, Nesting, best_nesting
from jaxmem._src.rewrites.checkpoint_loop.survey import Loops
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Proposal, Proposals, Remedy
from jaxmem._src.rewrites.steps import Rewrite, Stage, Steps


class _Saved(NamedTuple):
    """What a loop saves for the backward pass."""

    nbytes: int
    loop: Node
    trail: tuple[Node, ...]


def propose(start: Stage, goal: Goal) -> Proposals:
    """Moves the loops that hold the most one rung down the ladder in each round."""
    if not start.transform.parameters:
        yield from pairs.propose(start, goal)
        return
    loops, reported = start.once(Loops), set[Obstacle]()
    schedules = _Schedules(loops)
    if start.irreversible_loops:
        for found in start.transform.irreversible_loops(loops.program):
            key = identity.key_of(*found.outwards())
            if not loops.is_usable(key) or key in loops.in_rules:
                yield _obstacle(loops, key, found.eqn, found.stack(loops.program.user))
                return
            schedules.chosen[key] = Binomial(reversal.WHILE_SLOTS)
        needs = start.apply(steps := schedules.steps()).needs
        yield _proposal(steps, needs, schedules)
    else:
        is_marked = loops.program.jaxpr is not start.program.jaxpr
        needs = start.with_function(loops.program).needs if is_marked else start.needs
    schedules.step_bytes = _residuals_per_step(needs)
    while True:
        saved = _saved_by_loop(needs)
        for key, (_, loop, trail) in saved.items():
            if key in loops.blocked:  # one in a custom_vjp is left to `whole_gradient`
                stack = holders.stack_of(loop, trail, loops.program.user)
                yield from {obstacle := _obstacle(loops, key, loop.origin.eqn, stack)} - reported
                reported.add(obstacle)
        held = {key: each.nbytes for key, each in saved.items()}
        if not (
            rungs := ladder.next_round(held, schedules.next_rung, needs.peak_bytes, goal.nbytes)
        ):
            return
        schedules.chosen |= rungs
        needs = start.apply(steps := schedules.steps()).needs
        yield _proposal(steps, needs, schedules)


class _Schedules:
    """The schedule that each loop has so far, and the bytes that its steps save as written."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self.chosen: dict[LoopKey, Schedule] = {}
        self.step_bytes: dict[LoopKey, int] = {}

    def steps(self) -> Steps:
        paths = self._loops.paths
        return tuple(self._ladder(key).step(paths[key], how) for key, how in self.chosen.items())

    def _ladder(self, key: LoopKey) -> Ladder:
        loop = Loop.of(self._loops.found[key].eqn)
        carry = max(loop.carry_bytes, 1)
        return Ladder(loop.length, carry, self.step_bytes.get(key, carry))

    def next_rung(self, key: LoopKey, share: float) -> Schedule | None:
        if not self._loops.is_usable(key):
            return None
        parent, now = self._loops.found[key].parent, self.chosen.get(key)
        if now is None and parent and is_schedule(parent.eqn):  # one of our own loops
            now = Binomial(reversal.default_slots(self._ladder(key).length) + 1)
        rung = self._ladder(key).below(now, share)
        needs_nesting = key in self._loops.in_rules and not isinstance(now, Binomial)
        return None if needs_nesting and isinstance(rung, Binomial) else rung


def _proposal(steps: Steps, needs: Estimate, schedules: _Schedules) -> Proposal:
    kept = (each.nbytes for key, each in _saved_by_loop(needs).items() if key in schedules.chosen)
    return ladder.proposal(steps, sum(kept), needs)


def _obstacle(loops: Loops, key: LoopKey, loop: Equation, stack: source.Stack) -> Obstacle:
    reason = loops.blocked.get(key, "it is part of a custom derivative rule")
    return ladder.obstacle(loop, stack, reason)


def _saved_by_loop(needs: Estimate) -> dict[LoopKey, _Saved]:
    totals: collections.Counter[LoopKey] = collections.Counter()
    examples = {}
    for share in shares.at_peak(needs):
        if loop := share.saved_by:
            trail = share.trail[: share.trail.index(loop) if loop in share.trail else None]
            totals[key := identity.key_of_node(loop, trail)] += share.nbytes
            examples[key] = loop, trail
    return {key: _Saved(nbytes, *examples[key]) for key, nbytes in totals.most_common()}


def _residuals_per_step(needs: Estimate) -> dict[LoopKey, int]:
    found: dict[LoopKey, int] = {}
    scans = (each for each in shares.nodes_in(needs.main) if each[0].op == "scan")
    for scan, trail in scans:
        loop, key = Loop.of(scan.origin.eqn), identity.key_of_node(scan, trail)
        stacks = sum(value.nbytes for value in scan.outputs[loop.carries :])
        found[key] = max(found.get(key, 0), stacks // (loop.length or 1))
    return found


def apply(start: Stage, steps: Steps) -> Rewrite:
    if not start.transform.parameters:
        return pairs.apply(start, steps)
    loops, planned, keep = start.once(Loops), _planned(start, steps), ladder.split(steps)[1]
    rewriter = checkpointer.Checkpointer(functools.partial(_schedule_of, planned), keep)
    fn = rewriter.replacing_targets(loops.program.jaxpr)
    return ladder.described(fn, [*planned.values()], keep, len(loops.found) > 1)


def relax(start: Stage, steps: Steps, needs: Estimate, spare: int) -> Steps | None:
    is_loss, room = start.transform.parameters, spare // start.transform.batch
    loops = [*_planned(start, steps).values()] if is_loss else pairs.planned(start, steps)
    return ladder.keeping_more(steps, loops, room, start.device)


def _planned(start: Stage, steps: Steps) -> dict[LoopKey, Scheduled]:
    loops, planned = start.once(Loops), {}
    keys = {path: key for key, path in loops.paths.items()}
    for step in ladder.split(steps)[0]:
        found = loops.found[key := keys[step.where]]
        stack, dear = found.stack(loops.program.user), keeping.dear_inside([found.eqn])
        planned[key] = Scheduled(found.eqn, stack, *ladder.read(step), dear)
    return planned


def _schedule_of(planned: Mapping[LoopKey, Scheduled], eqn: Equation) -> Schedule | None:
    """Returns the schedule that is planned for the loop `eqn`, or None to leave it alone.

    Inside custom rules loops have no scope, so one key may stand for loops of several lengths. The
    blocks are then chosen again for this loop's length.
    """
    known, length = planned.get(identity.key_of(eqn)), eqn.params.get("length")
    if known is None or length in (0, 1) or known.loop.primitive is not eqn.primitive:
        return None
    is_in_blocks = isinstance(known.schedule, Nesting) and known.schedule != EACH_STEP
    if is_in_blocks and length and length != known.ladder.length:
        return best_nesting(length, Loop.of(eqn).carry_bytes, known.ladder.step_bytes)
    return known.schedule


def is_promising(start: Stage, goal: Goal) -> bool:
    """Whether the budget has room for the function's value and for the cotangents.

    The backward pass needs both, however little the loops keep. We take the cotangents to be a
    third of the value's temporaries, as they are in an LSTM.
    """
    if not start.transform.parameters:
        return True
    value = start.value_needs
    return value.peak_bytes + start.transform.batch * value.temp_bytes // 3 <= goal.nbytes


CHECKPOINT_LOOP = Remedy(
    NAME,
    NAME,
    propose,
    apply,
    is_promising,
    is_usual=True,
    reverses_loops=True,
    always_compared=2,
    relax=relax,
)
