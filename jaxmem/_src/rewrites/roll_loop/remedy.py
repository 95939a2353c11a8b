"""Propose a scan for each Python loop that tracing unrolled. Other remedies can then treat that."""

import itertools

from jaxmem._src.calls import reading
from jaxmem._src.jaxprs import source
from jaxmem._src.jaxprs.evaluate import as_function
from jaxmem._src.jaxprs.python_loops import enclosing_loop
from jaxmem._src.rewrites.remedy import (
    Goal,
    Proposal,
    Proposals,
    Remedy,
    Role,
    is_held_outside_loops,
)
from jaxmem._src.rewrites.roll_loop.roller import Roller
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps

NAME = "roll-loop"


def propose(start: Stage, goal: Goal) -> Proposals:
    if not start.transform.parameters and reading.holds_backward_pass(start.program):
        return  # the forward and backward passes would become two scans, with all residuals stacked
    if start.once(apply, steps := (Step(NAME),)).details:
        yield Proposal(steps, "a scan keeps every step too")


def apply(start: Stage, steps: Steps) -> Rewrite:
    roller = Roller(start.program, start.transform)
    fn = as_function(roller.rolled())
    passes: dict[str, int] = {}
    for example, count in roller.done:
        stack = start.program.user.stack(example.source_info.traceback)
        where = str(enclosing_loop(stack) or source.place(stack))
        passes[where] = max(passes.get(where, 0), count)
    template = "Python loop at {}, rolled into a scan of {:,} steps"
    details = itertools.starmap(template.format, passes.items())
    return Rewrite(fn, "roll the loop", tuple(details), stacked=roller.stacked)


ROLL_LOOP = Remedy(NAME, NAME, propose, apply, is_held_outside_loops, Role.SHORTENS)
