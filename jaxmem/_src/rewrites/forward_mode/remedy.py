"""Propose forward mode, in as few passes as the budget allows, and with a fallback if that fits."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from jaxmem._src.compat import FlatFunction
from jaxmem._src.rewrites.checkpoint_loop.reversal import with_few_checkpoints
from jaxmem._src.rewrites.forward_mode.fallback import with_fallback
from jaxmem._src.rewrites.forward_mode.jacobians import DEFAULT_CHUNK, ForwardMode
from jaxmem._src.rewrites.remedy import Obstacle, Proposal, Remedy, Rewrite, Sizes, Start
from jaxmem._src.sizes import plural

NAME = "forward-mode"
_MOST_SLOWDOWN = 30  # predicted; beyond that, nobody would wait for the result


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    if not start.transform.parameters:
        if is_only_remedy:
            yield Obstacle(NAME, "forward mode", "jaxmem takes no gradient of this function")
        return
    mode = ForwardMode(start.program, start.transform)
    reason = mode.obstacle() or (None if is_only_remedy else _too_slow(start, mode.parameter_count))
    reason = reason or mode.narrow_tangents()
    if reason or not mode.parameter_count:
        yield Obstacle(NAME, "forward mode", reason or "there are no parameters")
        return

    def sizes(build: Callable[[int], Rewrite]) -> Sizes:
        most = min(mode.parameter_count, DEFAULT_CHUNK)
        return Sizes(build, 1, most, start.value_needs.peak_bytes)

    program = dataclasses.replace(start.program, jaxpr=with_few_checkpoints(start.program.jaxpr))
    if start.irreversible_loops and start.transform.irreversible_loops(program):
        # Reverse mode has no gradient here, from which this one could differ.
        yield sizes(lambda chunk: dataclasses.replace(alone(mode, chunk), risk=None))
        return
    has_loops = program.jaxpr is not start.program.jaxpr
    if has_loops and start.estimate(Rewrite(program)).peak_bytes <= budget:
        unguarded = ForwardMode(start.program, start.transform, has_fallback=True)
        yield sizes(lambda n: _described(with_fallback(unguarded, n, program.jaxpr), mode, n))
    yield sizes(functools.partial(alone, mode))


def alone(mode: ForwardMode, chunk: int) -> Rewrite:
    """Forward mode with nothing to fall back on, which is for the user to choose."""
    return dataclasses.replace(_described(mode.function(chunk), mode, chunk), risk=mode.risk())


def _described(fn: FlatFunction, mode: ForwardMode, chunk: int) -> Rewrite:
    summary = f"forward mode, {plural(mode.parameter_count, 'parameter')}"
    summary += "" if chunk == mode.parameter_count else f", {chunk} at a time"
    weakness = "each parameter needs its own copy of the large arrays"
    return Rewrite(fn, (NAME,), summary, (summary,), weakness, size=chunk)


def chunk_of(rewrite: Rewrite) -> int | None:
    """How many parameters it takes in one pass. None if it is not forward mode."""
    return rewrite.size if NAME in rewrite.remedies else None


def _too_slow(start: Start, count: int) -> str | None:
    if start.irreversible_loops or count <= DEFAULT_CHUNK:
        return None
    if count * start.value_needs.main.seconds <= _MOST_SLOWDOWN * start.needs.seconds:
        return None
    return f"{count:,} parameters, and each costs a pass through the function"


FORWARD_MODE = Remedy(NAME, propose)
