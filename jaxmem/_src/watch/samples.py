"""Sample the live arrays and the process's memory, and find what grows from sample to sample."""

import collections
import contextlib
import itertools
import operator
import sys
import time
from collections.abc import Iterator, Sequence
from traceback import walk_stack
from typing import Any, NamedTuple

import jax
import psutil

from jaxmem._src.calls import objects
from jaxmem._src.cost import heap
from jaxmem._src.cost.device import default_device
from jaxmem._src.cost.holders import Holder, Label
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.source import Stack, UserCode, place
from jaxmem._src.reports.contents import Finding
from jaxmem._src.sizes import KIB, MIB, format_size, plural

WINDOW = 4  # the number of samples in a row that have to show the growth

_LEAST_ARRAY_BYTES = 256  # the least growth per step to report: a list of losses does no harm
_LEAST_PROCESS_BYTES = KIB
_LEAST_PROCESS_GROWTH = 4 * MIB  # growth over the window; an allocator's own swings are smaller
_LEAST_RESIDENT_RISE = 128 * KIB  # after a smaller rise, `freed` is not measured again
_STEADY = 0.3  # growth is steady if its latest rate is at least this share of its fastest
_LEAST_SHARE = 0.2  # the process's slowest rate of growth must be this share of its median rate
_MOST_OBJECTS = 200_000
_PAUSE = 1e-4  # seconds: XLA frees a step's temporaries just after its results are ready


class Sample(NamedTuple):
    """The memory at one step. It holds only numbers and source lines, to keep no array alive."""

    step: int
    total: int  # the bytes of all the live arrays
    process: int  # resident bytes, less the arrays among them and `freed`
    freed: int  # what the allocator keeps for reuse
    # These two are slow to compute, so they are empty unless the total has grown since last time.
    by_line: collections.Counter[Stack]
    arrays: collections.Counter[tuple[Stack, str]]
    cached: collections.Counter[Stack]  # the part of `by_line` that no variable of the user's holds


def take(step: int, before: Sample | None, user: UserCode, is_recompiling: bool) -> Sample:
    live = jax.live_arrays()
    # Steps that are queued hold memory too, which would look like growth.
    with contextlib.suppress(RuntimeError):  # a failed computation is the loop's own to report
        jax.block_until_ready(live[:32] + live[-32:])
    time.sleep(_PAUSE)
    # For speed, group the arrays with `map` and `Counter`: most share a few types and lines.
    kinds = [*map(operator.attrgetter("aval"), live)]
    ids = [*map(id, kinds)]
    types = dict(zip(ids, kinds, strict=True))
    total = sum(n * avals.nbytes(types[kind]) for kind, n in collections.Counter(ids).items())
    in_process = total if default_device().shares_host_memory else 0
    resident = psutil.Process().memory_info().rss - in_process
    if before and resident - (before.process + before.freed) < _LEAST_RESIDENT_RISE:
        freed = before.freed  # slow to find, and there is no rise for it to explain
    else:
        freed = heap.freed_bytes()
    process = resident - freed
    sample = Sample(step, total, process, freed, *(collections.Counter[Any]() for _ in range(3)))
    if before and total - before.total >= _LEAST_ARRAY_BYTES:
        tracebacks = map(operator.attrgetter("traceback"), live)
        for (traceback, kind), n in collections.Counter(zip(tracebacks, ids, strict=True)).items():
            stack = user.stack(traceback)[:2]
            sample.by_line[stack] += n * avals.nbytes(types[kind])
            sample.arrays[stack, avals.describe(types[kind])] += n
        held = _held_by_variables(user) if is_recompiling else None
        for x in live if held is not None else ():
            sample.cached[user.stack(x.traceback)[:2]] += x.nbytes * (id(x) not in (held or ()))
    return sample


def _held_by_variables(user: UserCode) -> set[int] | None:
    """Returns the ids of all that the user's frames reach, or None if that is too much."""
    frames = [f for f, _ in walk_stack(sys._getframe()) if user.owns(f.f_code.co_filename)]
    found = objects.reachable([(dict(frame.f_locals), frame.f_globals) for frame in frames])
    ids = {id(each) for each, _, _ in itertools.islice(found, _MOST_OBJECTS)}
    return ids if len(ids) < _MOST_OBJECTS else None


def _rates(window: Sequence[Sample], values: Sequence[int]) -> list[float]:
    """Returns the growth of `values` from each sample to the next, in bytes per step."""
    pairs = itertools.pairwise(zip(window, values, strict=True))
    return [(new - old) / (later.step - earlier.step) for (earlier, old), (later, new) in pairs]


def _steady_rate(window: Sequence[Sample], values: Sequence[int]) -> float:
    """Returns the mean growth in bytes per step, or zero if `values` do not keep growing."""
    rates = _rates(window, values)
    is_steady = min(rates) > 0 and rates[-1] >= _STEADY * max(rates)
    return (values[-1] - values[0]) / (window[-1].step - window[0].step) if is_steady else 0


def growing_arrays(window: Sequence[Sample]) -> Iterator[tuple[Holder, Finding]]:
    is_growing = _steady_rate(window, [each.total for each in window])
    window = window[1:]  # the first sample's `by_line` may be empty
    if not is_growing or not all(each.by_line for each in window):
        return
    first, last = window[0], window[-1]
    rates = {
        stack: _steady_rate(window, [s.by_line[stack] for s in window]) for stack in last.by_line
    }
    total, gained = sum(rates.values()), last.arrays - first.arrays
    for stack, rate in sorted(rates.items(), key=lambda item: -item[1])[:3]:
        if rate < max(_LEAST_ARRAY_BYTES, total / 20):
            return
        own = [(kind, count) for (line, kind), count in gained.most_common() if line == stack]
        kinds = ", ".join(kind for kind, _ in own[:3]) + (" and more" if own[3:] else "")
        is_pullback = any(word in frame.text for frame in stack for word in ("vjp", "linearize"))
        cure = "Keep float(x) or a summary of each, keep only the last few, or write them to disk."
        if is_pullback:
            cure = "A vjp function holds all its residuals: call it, and keep the result instead."
        elif 2 * last.cached[stack] > last.by_line[stack]:
            cure = "No variable holds them: jit's cache does, so mend the recompilation."
        message = (
            f"Arrays made at {place(stack)} ({kinds}) are never let go: {format_size(rate)} a "
            f"step. {_time_left(default_device().free_bytes(), total)} {cure}"
        )
        count = sum(n for (line, _), n in last.arrays.items() if line == stack)
        holder = Holder(
            last.by_line[stack], Label(plural(count, "array"), kinds), count=count, stack=stack
        )
        yield holder, Finding("growing-arrays", message, round(rate), stack)


def growing_process(window: Sequence[Sample]) -> Iterator[Finding]:
    values = [each.process for each in window]
    # The median, so that something that happens once, such as compiling, does not count.
    slowest, rate, _ = sorted(_rates(window, values))
    is_steady = _steady_rate(window, values) and slowest >= _LEAST_SHARE * rate
    growth = rate * (window[-1].step - window[0].step)
    least = max(_LEAST_PROCESS_GROWTH, (window[-1].total - window[0].total) / 4)
    if is_steady and rate >= _LEAST_PROCESS_BYTES and growth >= least:
        message = (
            f"The process grows by {format_size(rate)} a step, and not in JAX arrays or compiled "
            f"code. {_time_left(psutil.virtual_memory().available, rate)} Look for a list or a "
            "cache of NumPy arrays, figures or log records; Python's tracemalloc finds the line."
        )
        yield Finding("growing-process", message, round(rate))


def _time_left(free: int, rate: float) -> str:
    return f"Memory is full in about {plural(int(float(f'{free / rate:.2g}')), 'step')}."
