"""Keep only some steps of each loop, and compute the others again on the way back."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Traceback
from jaxmem._src.memory import holders, shares
from jaxmem._src.program import avals, effects, source, walk
from jaxmem._src.program.evaluate import TRANSPARENT
from jaxmem._src.remedies.base import Baseline, Candidate, Obstacle
from jaxmem._src.transforms import checkpointer
from jaxmem._src.transforms.nested import Nesting, best_nesting

NAME = "checkpoint-loop"
ALWAYS_COMPARED = 2

# Ever thriftier and slower: the levels of nesting, and whether each step is checkpointed too.
_RUNGS = ((1, True), (2, False), (2, True), (3, True), (4, True), (5, True))
_WORTH_A_RUNG = 0.85  # of the bytes of the rung before
_MOST_ROUNDS = 16
_SEALED = {"custom_vjp_call": "custom_vjp", "shard_map": "shard_map"}


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    """Each round takes the loops that hold the most at the peak one rung further."""
    if baseline.plain is None:
        yield Obstacle(NAME, "checkpoint the loop", "its number of steps is not known beforehand")
        return
    loops = _Loops(baseline)
    rungs: dict[Traceback, int] = {}
    current, stalls = baseline.plain, 0
    for _ in range(_MOST_ROUNDS):
        held = _kept_by_loop(current)
        yield from loops.new_obstacles(held)
        movable = {
            key: n for key, (n, _) in held.items() if loops.has_rung(key, rungs.get(key, 0) + 1)
        }
        if not movable or stalls == 2 or sum(movable.values()) < current.estimate.peak_bytes / 50:
            return
        for key, nbytes in movable.items():
            if nbytes >= max(movable.values()) / 4:
                rungs[key] = rungs.get(key, 0) + 1
        candidate = loops.measure(dict(rungs))
        is_progress = candidate.estimate.peak_bytes < 0.97 * current.estimate.peak_bytes
        stalls = 0 if is_progress else stalls + 1
        yield (current := candidate)


def _kept_by_loop(candidate: Candidate) -> dict[Traceback, tuple[int, shares.Share]]:
    """For each loop, the bytes that it keeps for the backward pass, and one example of them."""
    totals: collections.Counter[Traceback] = collections.Counter()
    examples: dict[Traceback, shares.Share] = {}
    for share in shares.at_peak(candidate.estimate):
        if share.is_loop_residual:
            long_loops = [node for node in share.stacked_by if node.origin.eqn.params["length"] > 1]
            key = (long_loops or share.stacked_by)[0].origin.eqn.source_info.traceback
            totals[key] += share.nbytes
            examples[key] = share
    return {key: (nbytes, examples[key]) for key, nbytes in totals.most_common()}


class _Loops:
    """The user's scans, known by their tracebacks, which survive every transformation."""

    def __init__(self, baseline: Baseline) -> None:
        assert baseline.plain is not None
        self._baseline = baseline
        self._program = baseline.objective.program
        self._step_bytes = shares.stacked_per_step(baseline.plain.estimate.main)
        self._named: set[str] = set()
        self._found: dict[Traceback, walk.Located] = {}
        self._blocked: dict[Traceback, str] = {}
        self._survey(self._program.jaxpr)

    def _survey(self, jaxpr: compat.Jaxpr, depth: int = 0) -> None:
        for found in walk.equations(jaxpr):
            eqn, key = found.eqn, found.eqn.source_info.traceback
            # A rule may call its own function, so the search has to stop somewhere.
            if checkpointer.is_rule_over_a_loop(eqn) and depth < 2:
                # Some rules refuse a tangent for some operands. Their loops are then left alone.
                with contextlib.suppress(Exception):
                    rule = checkpointer.trace_rule(eqn, checkpointer.float_operands(eqn))
                    self._survey(rule, depth + 1)
            if eqn.primitive.name != "scan":
                continue
            if reason := self._why_unsafe(found):
                self._blocked[key] = reason
            elif key not in self._found or _length(found) > _length(self._found[key]):
                self._found[key] = found

    def _why_unsafe(self, found: walk.Located) -> str | None:
        for outer in found.outwards():
            name = outer.primitive.name
            if name not in TRANSPARENT and name != "custom_jvp_call":
                return f"it is inside a {_SEALED.get(name, name)}, which jaxmem does not rewrite"
        if effect := effects.describe_first(found.eqn.params["jaxpr"], self._program.user):
            return f"{effect} would be repeated"
        return None

    def new_obstacles(
        self, held: Mapping[Traceback, tuple[int, shares.Share]]
    ) -> Iterator[Obstacle]:
        for key, (_, share) in held.items():
            if key in self._found and key not in self._blocked:
                continue
            loop = share.stacked_by[0]
            stack = holders.stack_of(
                loop, share.trail[: share.trail.index(loop)], self._program.user
            )
            reason = self._blocked.get(key, "it is part of a custom derivative rule")
            name = walk.loop_name(loop.origin.eqn)
            reason = f"the {name} at {source.place(stack)} is left as it is: {reason}"
            if reason not in self._named:
                self._named.add(reason)
                yield Obstacle(NAME, "checkpoint the loop", reason)

    def has_rung(self, key: Traceback, rung: int) -> bool:
        usable = key in self._found and key not in self._blocked
        return usable and rung <= len(self._ladder(self._found[key].eqn))

    def _ladder(self, eqn: Equation) -> tuple[Nesting, ...]:
        consts, carries = compat.scan_layout(eqn)
        carry_bytes = sum(avals.nbytes(atom.aval) for atom in eqn.invars[consts : consts + carries])
        step_bytes = self._step_bytes.get(eqn.source_info.traceback, carry_bytes)
        return _ladder(eqn.params["length"], carry_bytes, step_bytes)

    def measure(self, rungs: Mapping[Traceback, int]) -> Candidate:
        def nesting_of(eqn: Equation) -> Nesting | None:
            rung = rungs.get(eqn.source_info.traceback)
            ladder = self._ladder(eqn) if rung and eqn.primitive.name == "scan" else ()
            return ladder[min(rung, len(ladder)) - 1] if rung and ladder else None

        summaries, details = [], []
        for key in rungs:
            found = self._found[key]
            nesting = nesting_of(found.eqn)
            assert nesting is not None
            summaries.append(_describe(nesting, _length(found)))
            stack = self._program.user.stack(*found.tracebacks())
            details.append(f"{walk.loop_name(found.eqn)} at {source.place(stack)}, {summaries[-1]}")
        is_steps_only = set(summaries) == {"checkpoint each step"}
        summary = summaries[0] if len(set(summaries)) == 1 else f"checkpoint {len(rungs)} loops"
        if is_steps_only and len(rungs) > 1:
            summary += f" of {len(rungs)} loops"
        elif len(rungs) == 1 and len(self._found) > 1 and stack:
            summary += f" (line {stack[0].line})"
        fn = checkpointer.Checkpointer(nesting_of).function(self._program.jaxpr)
        candidate = self._baseline.measure(NAME, summary, fn, details=tuple(details))
        kept = sum(nbytes for key, (nbytes, _) in _kept_by_loop(candidate).items() if key in rungs)
        if kept < candidate.estimate.peak_bytes / 2:
            candidate.weakness = "most of the memory is not in the steps of a loop"
        elif is_steps_only:
            candidate.weakness = "the carry itself is what is kept"
        return candidate


def _length(found: walk.Located) -> int:
    return found.eqn.params["length"]


@functools.lru_cache(maxsize=1024)
def _ladder(length: int, carry_bytes: int, step_bytes: int) -> tuple[Nesting, ...]:
    """The rungs that promise a saving. The first is always there, since people will ask."""
    ladder: list[Nesting] = []
    kept = float("inf")
    for levels, each_step in _RUNGS if length > 1 else ():
        nesting = best_nesting(length, levels, each_step, carry_bytes, step_bytes)
        if (promised := nesting.kept_bytes(length, carry_bytes, step_bytes)) < _WORTH_A_RUNG * kept:
            ladder.append(nesting)
            kept = promised
    return tuple(ladder)


def _describe(nesting: Nesting, length: int) -> str:
    if not nesting.blocks:
        return "checkpoint each step"
    levels = " x ".join(f"{steps:,}" for steps in nesting.levels(length))
    return f"checkpoint {'each step, ' if nesting.each_step else ''}in blocks: {levels}"
