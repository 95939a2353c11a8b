"""Propose forward mode, in as few passes as the budget allows."""

import functools
from collections.abc import Iterator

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
    if reason or not mode.parameter_count:
        yield Obstacle(NAME, "forward mode", reason or "there are no parameters")
    else:
        most = min(mode.parameter_count, DEFAULT_CHUNK)
        yield Sizes(functools.partial(in_chunks, mode), 1, most, start.value_needs.peak_bytes)


def in_chunks(mode: ForwardMode, chunk: int) -> Rewrite:
    summary = f"forward mode, {plural(mode.parameter_count, 'parameter')}"
    summary += "" if chunk == mode.parameter_count else f", {chunk} at a time"
    weakness = "each parameter needs its own copy of the large arrays"
    fn = mode.function(chunk)
    return Rewrite(fn, (NAME,), summary, (summary,), weakness, risk=mode.risk(), size=chunk)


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
