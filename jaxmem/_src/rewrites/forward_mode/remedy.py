"""Propose forward mode, in as few passes as the budget allows, and with a fallback if that fits."""

import dataclasses

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import dependence, walk
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.rewrites.checkpoint_loop.reversal import with_few_checkpoints
from jaxmem._src.rewrites.forward_mode.fallback import with_fallback
from jaxmem._src.rewrites.forward_mode.jacobians import DEFAULT_CHUNK, ForwardMode
from jaxmem._src.rewrites.forward_mode.structure import LoopsForwards
from jaxmem._src.rewrites.indexing import HoistIndexing
from jaxmem._src.rewrites.remedy import Goal, Obstacle, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.sizes import Sizes
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps
from jaxmem._src.sizes import plural

NAME = "forward-mode"
_MOST_SLOWDOWN = 30  # forward mode may be predicted to take this many times as long as reverse mode

# What happens if a tangent overflows: the program turns to reverse mode, raises, or gives NaN.
_FALLS_BACK, _STOPS, _ALONE = "falls back", "stops", "alone"
_BY_STRUCTURE = "by structure"  # only loops are in forward mode, and each falls back
_FEW_TANGENTS = 4  # with more, a loop whose kernels are large is faster in reverse mode
_STOPPING = "there is no room for reverse mode, so a gradient that is not finite raises an error"


def in_chunks(chunk: int, variant: str = _ALONE) -> Steps:
    """The steps that push the tangents of `chunk` parameters at a time."""
    return (Step(NAME, (chunk, variant)),)


def chunk_of(rewrite: Rewrite) -> int | None:
    """Returns how many parameters `rewrite` takes in one pass, or None unless all is forwards."""
    own = (step.params for step in rewrite.steps if step.action == NAME)
    return next((chunk for chunk, variant in own if variant != _BY_STRUCTURE), None)


def propose(start: Stage, goal: Goal) -> Proposals:
    if not start.transform.parameters:
        if goal.is_only_remedy:
            yield Obstacle(NAME, "forward mode", "jaxmem takes no gradient of this function")
        return
    mode, most = start.once(_mode, False), DEFAULT_CHUNK
    if start.launch_share < 1 / 2 and not (goal.is_only_remedy or start.irreversible_loops):
        most = _FEW_TANGENTS
    steps = in_chunks(min(most, mode.parameter_count - 1), _BY_STRUCTURE)
    has_structure = start.once(apply, steps).details and not start.apply(steps).irreversible_loops
    if has_structure:
        yield Proposal(steps, "most of the memory is not in the steps of that loop")
    reason = (
        mode.obstacle() or _too_slow(start, goal, mode.parameter_count) or mode.narrow_tangents()
    )
    if reason or not mode.parameter_count:
        if not has_structure:
            yield Obstacle(NAME, "forward mode", reason or "there are no parameters")
        return

    def in_sizes(variant: str) -> Proposals:
        sizes = Sizes(1, min(mode.parameter_count, DEFAULT_CHUNK), start.value_needs.peak_bytes)
        for n in sizes.descending(
            lambda n: start.apply(in_chunks(n, variant)).needs.peak_bytes, goal.nbytes
        ):
            weakness = "each parameter needs its own copy of the large arrays"
            yield Proposal(in_chunks(n, variant), weakness, is_last_resort=variant == _STOPS)

    backwards = start.once(_reversible)
    if start.irreversible_loops and start.transform.irreversible_loops(backwards):
        yield from in_sizes(_ALONE)  # reverse mode is impossible, so there is nothing to match
        return
    if not goal.is_only_remedy and (reason := start.once(_mode, True).inexact_solver()):
        yield Obstacle(NAME, "forward mode", reason)
        return
    has_loops = backwards.jaxpr is not start.program.jaxpr
    if has_loops and start.with_function(backwards).needs.peak_bytes <= goal.nbytes:
        yield from in_sizes(_FALLS_BACK)
    yield from in_sizes(_ALONE if goal.is_only_remedy else _STOPS)


def apply(start: Stage, steps: Steps) -> Rewrite:
    chunk, variant = steps[0].params
    if variant == _BY_STRUCTURE:
        return _by_structure(start, chunk)
    mode = start.once(_mode, variant == _FALLS_BACK)
    summary = f"forward mode, {plural(mode.parameter_count, 'parameter')}"
    summary += "" if chunk == mode.parameter_count else f", {chunk} at a time"
    if variant == _FALLS_BACK:
        return Rewrite(
            with_fallback(mode, chunk, start.once(_reversible).jaxpr), summary, (summary,)
        )
    risk = _STOPPING if variant == _STOPS else mode.risk()
    return Rewrite(mode.function(chunk, variant == _STOPS), summary, (summary,), risk=risk)


def _by_structure(start: Stage, most: int) -> Rewrite:
    program, rewriter = start.program, LoopsForwards(start.program, most)
    perturbed = dependence.marks_at(start.transform.parameters, len(program.jaxpr.invars))
    fn = as_function(rewriter.jaxpr(HoistIndexing().jaxpr(program.jaxpr), perturbed))
    done = {
        walk.Located(each.eqns[-1], None).describe_loop(program.user): each
        for each in rewriter.done
    }
    details, reasons = [], []
    for loop, (tangents, rows, _) in done.items():
        numbers = plural(tangents, "number") + f" in each of {rows:,} rows" * (rows > 1)
        by_hand = " By hand: jax.vmap(jax.jacfwd(f))(rows)" * (rows > 1)
        details.append(f"{loop}, in forward mode for {numbers}")
        reasons.append(f"The {loop} depends on only {numbers}.{by_hand}")
    count = plural(max((each.tangents for each in done.values()), default=0), "tangent")
    return Rewrite(fn, f"forward mode in the loop, {count}", (*details,), reasons=(*reasons,))


def _mode(start: Stage, has_fallback: bool) -> ForwardMode:
    return ForwardMode(start.program, start.transform, has_fallback)


def _reversible(start: Stage) -> Program:
    return dataclasses.replace(start.program, jaxpr=with_few_checkpoints(start.program.jaxpr))


def _too_slow(start: Stage, goal: Goal, count: int) -> str | None:
    if goal.is_only_remedy or start.irreversible_loops or count <= DEFAULT_CHUNK:
        return None
    if count * start.value_needs.main.seconds <= _MOST_SLOWDOWN * start.needs.seconds:
        return None
    return f"{count:,} parameters, and each costs a pass through the function"


FORWARD_MODE = Remedy(
    NAME, NAME, propose, apply, role=Role.ALONE, is_usual=True, reverses_loops=True
)
