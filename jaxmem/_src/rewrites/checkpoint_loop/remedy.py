"""Keep only some steps of each loop, and compute the others again on the way back."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.autodiff import opaque
from jaxmem._src.autodiff.transpose import has_reversal
from jaxmem._src.compat import Equation, Traceback
from jaxmem._src.cost import holders, shares
from jaxmem._src.cost.graph import Node
from jaxmem._src.jaxprs import effects, rules, source, walk
from jaxmem._src.jaxprs.evaluate import TRANSPARENT
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.checkpoint_loop import checkpointer, reversal
from jaxmem._src.rewrites.checkpoint_loop.checkpointer import Binomial, Schedule
from jaxmem._src.rewrites.checkpoint_loop.nested import EACH_STEP, Nesting, best_nesting
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle
from jaxmem._src.sizes import plural

NAME = "checkpoint-loop"
ALWAYS_COMPARED = 2

_WORTH_A_RUNG = 0.85  # of the bytes of the rung before
_MOST_ROUNDS = 16
_SEALED = {"custom_vjp_call": "custom_vjp", opaque.NAME: "jaxmem map"}


class _Held(NamedTuple):
    """What a loop keeps for the backward pass."""

    nbytes: int
    loop: Node
    trail: tuple[Node, ...]


def is_promising(baseline: Baseline, budget: int) -> bool:
    return True


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    """Each round takes the loops that hold the most at the peak one rung further."""
    loops = _Loops(baseline)
    current, stalls = baseline.plain, 0
    if current is None:
        if obstacle := loops.reverse_whiles():
            yield obstacle
            return
        yield (current := loops.measure())
    for _ in range(_MOST_ROUNDS):
        held, peak = _kept_by_loop(current), current.estimate.peak_bytes
        yield from loops.new_obstacles(held)
        movable = {key: each.nbytes for key, each in held.items() if loops.next_rung(key, 1.0)}
        if not movable or stalls == 2 or sum(movable.values()) < peak / 50:
            return
        largest = {key: n for key, n in movable.items() if n >= max(movable.values()) / 4}
        # If even that is not enough, the next round takes other loops.
        fraction = max(1 - (peak - budget) / sum(largest.values()), 0.0) if peak > budget else 0.8
        for key in largest:
            loops.schedules[key] = loops.next_rung(key, fraction)  # type: ignore[assignment]
        current = loops.measure()
        stalls = 0 if current.estimate.peak_bytes < 0.97 * peak else stalls + 1
        yield current


def _kept_by_loop(candidate: Candidate) -> dict[Traceback, _Held]:
    totals: collections.Counter[Traceback] = collections.Counter()
    examples = {}
    for share in shares.at_peak(candidate.estimate):
        if keeper := share.keeper:
            key = keeper.origin.eqn.source_info.traceback
            totals[key] += share.nbytes
            depth = share.trail.index(keeper) if keeper in share.trail else None
            examples[key] = keeper, share.trail[:depth]
    return {key: _Held(nbytes, *examples[key]) for key, nbytes in totals.most_common()}


class _Loops:
    """The user's loops, known by their tracebacks, which survive every transformation."""

    def __init__(self, baseline: Baseline) -> None:
        self.schedules: dict[Traceback, Schedule] = {}
        self._baseline = baseline
        self._program = baseline.objective.program
        self._step_bytes: dict[Traceback, int] = {}
        if baseline.plain:
            self._step_bytes = shares.stacked_per_step(baseline.plain.estimate.main)
        self._named: set[str] = set()
        self._found: dict[Traceback, walk.Located] = {}
        self._blocked: dict[Traceback, str] = {}
        # There a loop carries values and tangents together, which only `jax.checkpoint` can part.
        self._in_rules: set[Traceback] = set()
        self._survey(self._program.jaxpr)

    def _survey(self, jaxpr: compat.Jaxpr, depth: int = 0) -> None:
        for found in walk.equations(jaxpr):
            eqn, key = found.eqn, found.eqn.source_info.traceback
            # A rule may call its own function, so the search has to stop somewhere.
            if checkpointer.is_rule_over_a_loop(eqn) and not has_reversal(eqn) and depth < 2:
                # Some rules refuse a tangent for some operands. Their loops are then left alone.
                with contextlib.suppress(rules.RuleFailed):
                    rule = rules.trace_jvp(eqn, rules.float_operands(eqn))
                    self._survey(rule, depth + 1)
            if eqn.primitive.name not in ("scan", "while"):
                continue
            if depth or any(map(_is_users_rule, found.outwards())):
                self._in_rules.add(key)
            if reason := self._why_unsafe(found):
                self._blocked[key] = reason
            elif key not in self._found or _length(found) > _length(self._found[key]):
                self._found[key] = found

    def _why_unsafe(self, found: walk.Located) -> str | None:
        for outer in found.outwards():
            name = outer.primitive.name
            if name not in TRANSPARENT and name != "custom_jvp_call" and not has_reversal(outer):
                return f"it is inside a {_SEALED.get(name, name)}, which jaxmem does not rewrite"
        for inner in walk.inner_jaxprs(found.eqn):
            if effect := effects.describe_first(inner, self._program.user):
                return f"{effect} would be repeated"
        return None

    def _is_usable(self, key: Traceback) -> bool:
        return key in self._found and key not in self._blocked

    def _obstacle(self, eqn: Equation, stack: source.Stack) -> Obstacle:
        reason = self._blocked.get(
            eqn.source_info.traceback, "it is part of a custom derivative rule"
        )
        reason = f"the {walk.loop_name(eqn)} at {source.place(stack)} is left as it is: {reason}"
        return Obstacle(NAME, "checkpoint the loop", reason)

    def reverse_whiles(self) -> Obstacle | None:
        for found in self._baseline.irreversible:
            key = found.eqn.source_info.traceback
            if not self._is_usable(key) or key in self._in_rules:
                return self._obstacle(found.eqn, self._program.user.stack(*found.tracebacks()))
            self.schedules[key] = Binomial(reversal.WHILE_SLOTS)
        return None

    def new_obstacles(self, held: Mapping[Traceback, _Held]) -> Iterator[Obstacle]:
        for key, (_, loop, trail) in held.items():
            if not self._is_usable(key):
                stack = holders.stack_of(loop, trail, self._program.user)
                obstacle = self._obstacle(loop.origin.eqn, stack)
                if obstacle.reason not in self._named:
                    self._named.add(obstacle.reason)
                    yield obstacle

    def next_rung(self, key: Traceback, fraction: float) -> Schedule | None:
        """A thriftier schedule. Where there is a choice, it keeps this fraction of the bytes."""
        if not self._is_usable(key):
            return None
        found, now = self._found[key], self.schedules.get(key)
        loop = Loop.of(found.eqn)
        least, usual = reversal.fewest_slots(loop.length), reversal.default_slots(loop.length)
        if now is None and found.parent and has_reversal(found.parent.eqn):
            now = Binomial(usual + 1)
        if isinstance(now, Binomial):
            slots = min(int(fraction * (now.slots + 1)) - 1, now.slots - 1)
            return Binomial(max(slots, least)) if now.slots > least else None
        if loop.length is None or loop.length < 2:
            return None
        carry = max(loop.carry_bytes, 1)
        step = self._step_bytes.get(key, carry)
        ladder = _nestings(loop.length, carry, step)
        if (rung := ladder.index(now) + 1 if now in ladder else 0) < len(ladder):
            return ladder[rung]
        if key in self._in_rules:
            return None
        kept = ladder[-1].kept_bytes(loop.length, carry, step) / carry
        slots = min(int(min(fraction, _WORTH_A_RUNG) * kept) - 1, 2 * usual)
        return Binomial(max(slots, least)) if least + 1 < _WORTH_A_RUNG * kept else None

    def measure(self) -> Candidate:
        schedules = dict(self.schedules)

        def schedule_of(eqn: Equation) -> Schedule | None:
            schedule = schedules.get(key := eqn.source_info.traceback)
            if schedule is None or (length := eqn.params.get("length")) in (0, 1):
                return None
            if (length is None) != (self._found[key].eqn.primitive.name == "while"):
                return None
            if (
                isinstance(schedule, Nesting)
                and schedule.block > 1
                and length != _length(self._found[key])
            ):
                loop = Loop.of(eqn)  # the same line, with another length
                sizes = loop.carry_bytes, self._step_bytes.get(key, loop.carry_bytes)
                return best_nesting(length, *sizes)
            return schedule

        summaries, details = [], []
        for key, schedule in schedules.items():
            found = self._found[key]
            summaries.append(_describe(schedule, _length(found)))
            stack = self._program.user.stack(*found.tracebacks())
            details.append(f"{walk.loop_name(found.eqn)} at {source.place(stack)}, {summaries[-1]}")
        is_steps_only, count = set(summaries) == {"checkpoint each step"}, len(schedules)
        summary = summaries[0] if len(set(summaries)) == 1 else f"checkpoint {count} loops"
        if is_steps_only and count > 1:
            summary += f" of {count} loops"
        elif count == 1 and len(self._found) > 1 and stack:
            summary += f" (line {stack[0].line})"
        fn = checkpointer.Checkpointer(schedule_of).function(self._program.jaxpr)
        candidate = self._baseline.measure(NAME, summary, fn, details=tuple(details))
        if self._baseline.plain is None and not self._step_bytes:
            self._step_bytes = shares.stacked_per_step(candidate.estimate.main)
        kept = sum(
            held.nbytes for key, held in _kept_by_loop(candidate).items() if key in schedules
        )
        if kept < candidate.estimate.peak_bytes / 2:
            candidate.weakness = "most of the memory is not in the steps of a loop"
        elif is_steps_only:
            candidate.weakness = "the carry itself is what is kept"
        return candidate


def _is_users_rule(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and not has_reversal(eqn)


def _length(found: walk.Located) -> int:
    return found.eqn.params.get("length", 0)


@functools.lru_cache(maxsize=1024)
def _nestings(length: int, carry_bytes: int, step_bytes: int) -> tuple[Nesting, ...]:
    """The rungs before the binomial schedule. The first is always there, since people will ask."""
    sizes = length, carry_bytes, step_bytes
    blocks = best_nesting(*sizes)
    is_worth_it = blocks.kept_bytes(*sizes) < _WORTH_A_RUNG * EACH_STEP.kept_bytes(*sizes)
    return (EACH_STEP, blocks) if is_worth_it else (EACH_STEP,)


def _describe(schedule: Schedule, length: int) -> str:
    if isinstance(schedule, Binomial):
        return f"keep {plural(schedule.slots, 'checkpoint')}"
    if schedule == EACH_STEP:
        return "checkpoint each step"
    return f"checkpoint in blocks: {length // schedule.block:,} x {schedule.block:,}"
