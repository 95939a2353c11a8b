"""Make a scan of each Python loop that tracing unrolled. Other remedies can then treat that."""

import functools
from collections.abc import Iterator

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.evaluate import evaluate
from jaxmem._src.jaxprs.python_loops import enclosing_loop
from jaxmem._src.jaxprs.source import place
from jaxmem._src.rewrites.remedy import Baseline, Candidate, Obstacle
from jaxmem._src.rewrites.roll_loop.roller import Roller

NAME = "roll-loop"
ALWAYS_COMPARED = 1
SUMMARY = "roll the loop"

MANY_EQUATIONS = 2000  # compiling takes seconds from here on


def is_long(program: Program) -> bool:
    return walk.Tally()(program.jaxpr) >= MANY_EQUATIONS


def is_promising(baseline: Baseline, budget: int) -> bool:
    return baseline.is_held_outside_loops()


def propose(baseline: Baseline, budget: int, insist: bool) -> Iterator[Candidate | Obstacle]:
    return candidates(baseline) if baseline.plain and not baseline.plain.remedies else iter(())


def candidates(baseline: Baseline) -> Iterator[Candidate]:
    """One, or none if nothing repeats."""
    program = baseline.objective.program
    roller = Roller(program.jaxpr, program.input_names, baseline.objective.values)
    jaxpr = roller.rolled()
    passes: dict[str, int] = {}
    for example, count in roller.done:
        stack = program.user.stack(example.source_info.traceback)
        where = str(enclosing_loop(stack) or place(stack))
        passes[where] = max(passes.get(where, 0), count)
    details = (
        f"Python loop at {where}, rolled into a scan of {n:,} steps" for where, n in passes.items()
    )
    if passes:
        fn, weakness = functools.partial(evaluate, jaxpr), "a scan keeps every step too"
        yield baseline.measure(NAME, SUMMARY, fn, details=tuple(details), weakness=weakness)
