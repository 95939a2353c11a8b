"""Propose to batch independent loops: all at once if there may be room, and then ever fewer."""

import math

from jaxmem._src.compat import Jaxpr
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.source import UserCode
from jaxmem._src.rewrites.batch_loops.batcher import Batch, Batcher
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps
from jaxmem._src.rewrites.unroll.remedy import UNROLL

NAME = "batch-loops"

_ALL = 0  # in the place of a size
_FEWEST_COPIES = 8  # of a step's largest array, for which any schedule needs room


def propose(start: Stage, goal: Goal) -> Proposals:
    user, found = start.program.user, start.once(_batched, _ALL)[1].found
    for each in found:
        if each.why_not:
            reason = f"{_what(each, user)} are independent, but {each.why_not}"
            yield Obstacle(NAME, "batch the loops", reason)
    if not (batches := [each for each in found if not each.why_not]):
        return
    room = min(goal.nbytes // start.transform.batch, start.device.working_set_bytes)
    limits = [(room // _FEWEST_COPIES // _row_bytes(each), each.rows) for each in batches]
    longest = max(each.rows for each in batches)
    size = min((limit for limit, rows in limits if limit < rows), default=longest)
    while size > 1:
        yield Proposal((Step(NAME, (_ALL if size == longest else size,)),), followed_by=UNROLL.name)
        size = math.ceil(size / 2)


def _row_bytes(batch: Batch) -> int:
    """Returns the size of the largest array that a step of its innermost loops makes."""
    loops = (each.eqn for each in walk.equations_of(batch.eqn) if primitives.is_loop(each.eqn))
    steps = (body for loop in loops for body in walk.inner_jaxprs(loop))
    innermost = (body for body in steps if not any(map(walk.holds_loop, body.eqns)))
    return max(
        [1, *(avals.bytes_made(eqn) for body in innermost for eqn, _ in walk.equations(body))]
    )


def _what(batch: Batch, user: UserCode) -> str:
    loop = walk.Located(batch.eqn, None).describe_loop(user)
    return f"the {batch.rows:,} {'steps' if batch.are_steps else 'runs'} of the {loop}"


def apply(start: Stage, steps: Steps) -> Rewrite:
    jaxpr, batcher = start.once(_batched, *steps[0].params)
    # The forward and the backward pass of a loop share its line.
    done = {_what(each, start.program.user): each for each in batcher.found if not each.why_not}
    details, reasons = [], []
    for what, each in done.items():
        how = "all at once" if each.size == each.rows else f"{each.size:,} at a time"
        line = (
            "jax.vmap(f)(xs)"
            if each.size == each.rows
            else f"jax.lax.map(f, xs, batch_size={each.size})"
        )
        details.append(f"{what} are independent, and run {how}")
        reasons.append(f"T{what[1:]} are independent. By hand: {line}")
    summary = f"batch {max(each.size for each in done.values()):,} runs"
    return Rewrite(
        as_function(jaxpr), summary, (*details,), reasons=(*reasons,), stacked=(*batcher.stacked,)
    )


def _batched(start: Stage, size: int) -> tuple[Jaxpr, Batcher]:
    batcher = Batcher(start.program, start.transform, size or math.inf)
    return batcher.batched(), batcher


def is_promising(start: Stage, goal: Goal) -> bool:
    return start.launch_share > 1 / 2


BATCH_LOOPS = Remedy(NAME, NAME, propose, apply, is_promising, Role.SPEEDS, reverses_loops=True)
