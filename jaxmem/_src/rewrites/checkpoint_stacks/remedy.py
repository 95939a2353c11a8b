"""Propose ever more levels of blocks for the networks of scans in a differentiated program."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Equation, FlatFunction, Jaxpr, PyTree
from jaxmem._src.jaxprs import scopes, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, group_equation
from jaxmem._src.jaxprs.inlining import inlined, is_only_for_derivatives
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites import inside
from jaxmem._src.rewrites.checkpoint_loop.nested import best_nesting
from jaxmem._src.rewrites.checkpoint_stacks.blocks import InBlocks
from jaxmem._src.rewrites.checkpoint_stacks.networks import Network, networks
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps

_ACTION = "checkpoint-stacks"
_MOST_SCANS = 16  # each may run again for every later one, so the code grows with their square
_RUNGS, _WORTH_A_RUNG, _PROGRESS = 4, 0.7, 0.97
_MOST_EQUATIONS = 10_000  # each further level of blocks makes the code several times as long
_NEGLIGIBLE = 32  # a network that holds this many times less than the goal is left

Blocks = tuple[int, ...]  # the steps in a block, in a block within that, and so on


def _blocks_at(rung: int, length: int, carries: int, rows: int) -> Blocks:
    """Returns the blocks of that rung, or of an earlier one if those keep about as little."""

    def kept_bytes(blocks: Blocks) -> int:
        counts = (-(-outer // inner) for outer, inner in itertools.pairwise((length, *blocks)))
        return sum(counts) * carries + blocks[-1] * rows

    inner = max(round(length ** (1 / 3)), 2)
    best: Blocks = (1,)
    later = [
        (best_nesting(length, carries, rows).block,),
        (best_nesting(length, carries, carries).block, 1),
        (inner * inner, inner, 1),
    ]
    for blocks in later[:rung]:
        best = blocks if kept_bytes(blocks) < _WORTH_A_RUNG * kept_bytes(best) else best
    return best


def propose(start: Stage, goal: Goal) -> Proposals:
    if start.transform.parameters or len(walk.find(start.program.jaxpr, "scan")) < 2:
        return
    seen: set[tuple[str, ...]] = {()}
    peak = math.inf
    for rung in range(_RUNGS):
        steps = (Step(_ACTION, (rung, goal.nbytes)),)
        if (details := start.once(apply, steps).details) not in seen:
            seen.add(details)
            before, peak = peak, start.apply(steps).needs.peak_bytes
            # If smaller blocks gain nothing, the peak may be that of a pair, which is left here.
            is_elsewhere = peak > max(_PROGRESS * before, goal.nbytes)
            yield Proposal(steps, followed_by="checkpoint-loop" if is_elsewhere else None)
        if not details or walk.Tally()(start.apply(steps).jaxpr) > _MOST_EQUATIONS:
            return


def apply(start: Stage, steps: Steps) -> Rewrite:
    user, (rung, goal) = start.program.user, steps[0].params
    rewriter = _NetworkRewriter(user, functools.partial(_blocks_at, rung), goal)
    fn, details, how = as_function(rewriter.jaxpr(start.program.jaxpr)), dict[str, None](), ""
    for network, blocks in rewriter.done:
        first, how = network.scans[0], _in_words(blocks)
        place = walk.place_of(first, user)
        details[
            f"{scopes.loop_name(first)} at {place}, {how}, in its {len(network.scans)} passes"
        ] = None
    return Rewrite(fn, f"{how}, in all its passes", (*details,))


def _in_words(blocks: Blocks) -> str:
    sizes = " and of ".join(f"{size:,}" for size in blocks if size > 1)
    return (
        f"checkpoint in blocks of {sizes}" + ", and each step" * (blocks[-1] == 1)
        if sizes
        else "checkpoint each step"
    )


class _NetworkRewriter(Rewriter):
    """Runs each network in blocks.

    The context is None for the user's code. For the code of a block it is the sizes of the smaller
    blocks to cut that into, and () leaves it whole.
    """

    def __init__(self, user: UserCode, rung: Callable[..., Blocks], goal: int) -> None:
        super().__init__()
        self.done: list[tuple[Network, Blocks]] = []
        self._user, self._rung, self._goal = user, rung, goal
        self._scans = walk.Tally(lambda eqn: eqn.primitive.name == "scan")

    def function(self, jaxpr: Jaxpr, context: Any = None) -> FlatFunction | None:
        if self._scans(jaxpr) < 2:
            return None
        flat = inlined(jaxpr, self._user, is_only_for_derivatives)
        replaced: dict[int, Equation] = {}
        for network in networks(flat) if context != () else ():
            length, _, rows = sizes = network.sizes()
            is_large = _NEGLIGIBLE * length * rows >= self._goal
            is_worth_it = is_large and (network.hides_a_scan or not network.is_a_pair)
            if context or (is_worth_it and len(network.scans) <= _MOST_SCANS):
                first, *inner = blocks = context or self._rung(*sizes)
                self.done += [] if context else [(network, blocks)]
                # A single step holds no scan of this network, but may hold the user's own.
                refine = functools.partial(self._refined, None if first == 1 else (*inner,))
                run = InBlocks(network.stacks, length, min(first, length), refine).run
                for eqn, split in network.members:
                    own = functools.partial(run, eqn, split)
                    group = group_equation(own, eqn.invars, eqn.outvars, eqn)
                    replaced[id(eqn)] = group.replace(effects=eqn.effects)
        eqns = [replaced.get(id(eqn)) or self.within(eqn) for eqn in flat.eqns]
        return functools.partial(evaluate, flat, eqns=eqns)

    def _refined(self, context: Blocks | None, run: Callable[[], PyTree]) -> PyTree:
        with compat.tracing_openly():
            jaxpr, shapes = compat.make_jaxpr(run)
        if context is None:
            jaxpr = inside.with_passes_joined(jaxpr, self._user, self._goal)
        results = (self.function(jaxpr, context) or as_function(jaxpr))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_differentiated_twice(start: Stage, goal: Goal) -> bool:
    scans = walk.find(start.program.jaxpr, "scan")
    return not start.transform.parameters and any(walk.order_of(each) > 1 for each in scans)


CHECKPOINT_STACKS = Remedy("checkpoint-loop", _ACTION, propose, apply, _is_differentiated_twice)
