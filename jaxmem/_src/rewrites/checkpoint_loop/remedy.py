"""Propose schedules that keep less and less, for the loops that hold the most at the peak."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxmem._src.autodiff.transpose import has_custom_transpose
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.cost import holders, shares
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs import effects, primitives, rules, scopes, source, walk
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.checkpoint_loop import checkpointer, identity, ladder, pairs, reversal
from jaxmem._src.rewrites.checkpoint_loop.identity import LoopKey
from jaxmem._src.rewrites.checkpoint_loop.ladder import NAME, Binomial, Ladder, Schedule, Scheduled
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP, Nesting, best_nesting
from jaxmem._src.rewrites.remedy import Obstacle, Proposal, Remedy, Rewrite, Start

_SEALED = {"custom_vjp_call": "custom_vjp", primitives.OPAQUE_CALL: "jaxmem map"}


class _Saved(NamedTuple):
    """What a loop saves for the backward pass."""

    nbytes: int
    loop: Node
    trail: tuple[Node, ...]


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    """Each round takes the loops that hold the most one rung further."""
    if not start.transform.parameters:
        yield from pairs.propose(start, budget)
        return
    loops = _Loops(start)
    if start.irreversible_loops:
        if obstacle := loops.reverse_whiles():
            yield obstacle
            return
        yield loops.rewrite()
    while True:
        saved, peak = _saved_by_loop(loops.needs), loops.needs.peak_bytes
        yield from loops.new_obstacles(saved)
        held = {key: each.nbytes for key, each in saved.items()}
        if not (rungs := ladder.next_round(held, loops.next_rung, peak, budget)):
            return
        loops.schedules |= rungs
        yield loops.rewrite()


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
    for scan, trail in shares.scans_in(needs.main):
        loop, key = Loop.of(scan.origin.eqn), identity.key_of_node(scan, trail)
        stacks = sum(value.nbytes for value in scan.outputs[loop.carries :])
        found[key] = max(found.get(key, 0), stacks // (loop.length or 1))
    return found


class _Loops:
    """The user's loops, and the schedule that each has so far.

    Attributes:
      needs: the estimate with those schedules.
    """

    needs: Estimate

    def __init__(self, start: Start) -> None:
        self.schedules: dict[LoopKey, Schedule] = {}
        self._start, self._user = start, start.program.user
        jaxpr = start.program.jaxpr
        jaxpr = identity.TellLoopsApart(jaxpr).jaxpr(jaxpr)
        self._program = dataclasses.replace(start.program, jaxpr=jaxpr)
        self._step_bytes: dict[LoopKey, int] = {}
        if not start.irreversible_loops:
            is_marked = jaxpr is not start.program.jaxpr
            self.needs = start.estimate(Rewrite(self._program)) if is_marked else start.needs
            self._step_bytes = _residuals_per_step(self.needs)
        self._reported: set[Obstacle] = set()
        self._found: dict[LoopKey, walk.Located] = {}
        self._blocked: dict[LoopKey, str] = {}
        # There a loop carries values and tangents together, which only `jax.checkpoint` can part.
        self._in_rules: set[LoopKey] = set()
        self._survey(jaxpr)

    def _survey(self, jaxpr: Jaxpr, depth: int = 0) -> None:
        for found in walk.equations(jaxpr):
            eqn = found.eqn
            # A rule may call its own function, so the search has to stop somewhere.
            if checkpointer.is_rule_over_a_loop(eqn) and _is_users_rule(eqn) and depth < 2:
                # Some rules refuse a tangent for some operands. Their loops are then left alone.
                with contextlib.suppress(rules.RuleFailed):
                    self._survey(rules.trace_rule(eqn, rules.float_operands(eqn)), depth + 1)
            if not primitives.is_loop(eqn):
                continue
            key = identity.key_of(eqn)
            if depth or any(map(_is_users_rule, found.outwards())):
                self._in_rules.add(key)
            if reason := self._why_unsafe(found):
                self._blocked[key] = reason
            elif key not in self._found or _length(eqn) > _length(self._found[key].eqn):
                self._found[key] = found

    def _why_unsafe(self, found: walk.Located) -> str | None:
        for outer in found.outwards():
            name = outer.primitive.name
            is_open = name in primitives.TRANSPARENT or name == "custom_jvp_call"
            if not is_open and not has_custom_transpose(outer):
                return f"it is inside a {_SEALED.get(name, name)}, which jaxmem does not rewrite"
        for inner in walk.inner_jaxprs(found.eqn):
            if effect := effects.describe_first(inner, self._user):
                return f"{effect} would be repeated"
        return None

    def _is_usable(self, key: LoopKey) -> bool:
        return key in self._found and key not in self._blocked

    def _obstacle(self, key: LoopKey, eqn: Equation, stack: source.Stack) -> Obstacle:
        reason = self._blocked.get(key, "it is part of a custom derivative rule")
        reason = f"the {scopes.loop_name(eqn)} at {source.place(stack)} is left as it is: {reason}"
        return Obstacle(NAME, "checkpoint the loop", reason)

    def reverse_whiles(self) -> Obstacle | None:
        for found in self._start.transform.irreversible_loops(self._program):
            key = identity.key_of(*found.outwards())
            if not self._is_usable(key) or key in self._in_rules:
                return self._obstacle(key, found.eqn, found.stack(self._user))
            self.schedules[key] = Binomial(reversal.WHILE_SLOTS)
        return None

    def new_obstacles(self, saved: Mapping[LoopKey, _Saved]) -> Iterator[Obstacle]:
        for key, (_, loop, trail) in saved.items():
            if not self._is_usable(key):
                stack = holders.stack_of(loop, trail, self._user)
                if (obstacle := self._obstacle(key, loop.origin.eqn, stack)) not in self._reported:
                    self._reported.add(obstacle)
                    yield obstacle

    def _ladder(self, key: LoopKey) -> Ladder:
        loop = Loop.of(self._found[key].eqn)
        carry = max(loop.carry_bytes, 1)
        return Ladder(loop.length, carry, self._step_bytes.get(key, carry))

    def next_rung(self, key: LoopKey, share: float) -> Schedule | None:
        if not self._is_usable(key):
            return None
        parent, now = self._found[key].parent, self.schedules.get(key)
        if now is None and parent and has_custom_transpose(parent.eqn):  # one of our own loops
            now = Binomial(reversal.default_slots(self._ladder(key).length) + 1)
        rung = self._ladder(key).below(now, share)
        needs_nesting = key in self._in_rules and not isinstance(now, Binomial)
        return None if needs_nesting and isinstance(rung, Binomial) else rung

    def rewrite(self) -> Rewrite:
        """With the schedules as they are now."""
        planned = {
            key: Scheduled(found.eqn, found.stack(self._user), self._ladder(key), schedule)
            for key, schedule in self.schedules.items()
            for found in [self._found[key]]
        }
        rewriter = checkpointer.Checkpointer(functools.partial(_schedule_of, planned))
        fn = rewriter.replacing_targets(self._program.jaxpr)
        describe = functools.partial(
            ladder.described, fn, [*planned.values()], len(self._found) > 1
        )
        self.needs = self._start.estimate(describe(1))
        if self._start.irreversible_loops and not self._step_bytes:
            self._step_bytes = _residuals_per_step(self.needs)
        saved = _saved_by_loop(self.needs)
        return describe(
            sum(saved[key].nbytes for key in saved.keys() & planned) / self.needs.peak_bytes
        )


def _schedule_of(planned: Mapping[LoopKey, Scheduled], eqn: Equation) -> Schedule | None:
    """Inside custom rules loops have no scope, so one key may stand for several lengths there."""
    known, length = planned.get(identity.key_of(eqn)), eqn.params.get("length")
    if known is None or length in (0, 1) or known.loop.primitive is not eqn.primitive:
        return None
    is_in_blocks = isinstance(known.schedule, Nesting) and known.schedule != EACH_STEP
    if is_in_blocks and length != known.ladder.length:
        return best_nesting(length, Loop.of(eqn).carry_bytes, known.ladder.step_bytes)
    return known.schedule


def _is_users_rule(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and not has_custom_transpose(eqn)


def _length(loop: Equation) -> int:
    return loop.params.get("length", 0)


def is_promising(start: Start, budget: int) -> bool:
    """The backward pass needs what the value does, and cotangents: a third more in an LSTM."""
    if not start.transform.parameters:
        return True
    value = start.value_needs
    return value.peak_bytes + start.transform.batch * value.temp_bytes // 3 <= budget


CHECKPOINT_LOOP = Remedy(NAME, propose, is_promising, always_compared=2)
