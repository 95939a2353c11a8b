"""Propose a scan for each Python loop that tracing unrolled. Other remedies can then treat that."""

import itertools
from collections.abc import Iterator

from jaxmem._src.calls import reading
from jaxmem._src.calls.tracing import Program
from jaxmem._src.calls.transforms import Transform
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.python_loops import enclosing_loop
from jaxmem._src.rewrites.remedy import Proposal, Remedy, Rewrite, Start, is_held_outside_loops
from jaxmem._src.rewrites.roll_loop.roller import Roller

NAME = "roll-loop"

MANY_EQUATIONS = 2000  # compiling takes seconds from here on


def propose(start: Start, budget: int, is_only_remedy: bool) -> Iterator[Proposal]:
    if not start.irreversible_loops and (rewrite := rolled(start.program, start.transform)):
        yield rewrite


def rolled(program: Program, transform: Transform) -> Rewrite | None:
    """None if nothing repeats."""
    if not transform.parameters and reading.holds_backward_pass(program):
        return None  # its two passes would be rolled apart, and all their rows stacked
    roller = Roller(program, transform)
    jaxpr = roller.rolled()
    passes: dict[str, int] = {}
    for example, count in roller.done:
        stack = program.user.stack(example.source_info.traceback)
        where = str(enclosing_loop(stack) or source.place(stack))
        passes[where] = max(passes.get(where, 0), count)
    if not passes:
        return None
    template = "Python loop at {}, rolled into a scan of {:,} steps"
    details = itertools.starmap(template.format, passes.items())
    weakness = "a scan keeps every step too"
    fn, summary = as_function(jaxpr), "roll the loop"
    return Rewrite(fn, (NAME,), summary, tuple(details), weakness, stacked=roller.stacked)


ROLL_LOOP = Remedy(NAME, propose, is_held_outside_loops)
