"""Compute the gradient forwards, in as few passes as the budget allows."""

from collections.abc import Iterator

from jaxmem._src.rewrites.forward_mode import jacobians
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle
from jaxmem._src.sizes import plural

NAME = "forward-mode"
ALWAYS_COMPARED = 1

_MOST_SLOWDOWN = 30


def is_promising(baseline: Baseline, budget: int) -> bool:
    return True


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    objective = baseline.objective
    count = objective.parameter_count
    mode = jacobians.ForwardMode(objective)
    reason = mode.obstacle() or (None if insist else _too_slow(baseline))
    if reason or not count:
        yield Obstacle(NAME, "forward mode", reason or "there are no parameters")
        return

    chunk = min(count, jacobians.DEFAULT_CHUNK)
    while True:
        candidate = in_chunks(baseline, mode, chunk)
        yield candidate
        if chunk == 1:
            return
        # The peak grows about linearly with the chunk.
        fixed = baseline.value.peak_bytes
        affordable = chunk * (budget - fixed) // max(candidate.estimate.peak_bytes - fixed, 1)
        chunk = max(1, min(affordable, chunk * 3 // 4))


def in_chunks(baseline: Baseline, mode: jacobians.ForwardMode, chunk: int) -> Candidate:
    count = baseline.objective.parameter_count
    summary = f"forward mode, {plural(count, 'parameter')}"
    summary += "" if chunk == count else f", {chunk} at a time"
    return baseline.measure(
        NAME,
        summary,
        mode.function(chunk),
        details=(summary,),
        weakness="each parameter needs its own copy of the large arrays",
        chunk=chunk,
        risk=mode.risk(),
    )


def _too_slow(baseline: Baseline) -> str | None:
    if baseline.plain is None:
        return None  # it is the only way
    count = baseline.objective.parameter_count
    if count <= jacobians.DEFAULT_CHUNK:
        return None
    slowdown = count * baseline.value.main.seconds / baseline.plain.estimate.seconds
    if slowdown <= _MOST_SLOWDOWN:
        return None
    return f"{count:,} parameters, and each costs a pass through the function"
