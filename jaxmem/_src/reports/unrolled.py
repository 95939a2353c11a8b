"""Find the Python loops that tracing unrolled."""

import collections
import dataclasses
from collections.abc import Hashable

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.python_loops import enclosing_loop, pattern
from jaxmem._src.jaxprs.source import Frame, Stack

_FEWEST_REPEATS = 8
_MOST_COPIES = 4  # the most copies of one equation in a pass, as in a second derivative
_FEWEST_WITHOUT_SOURCE = 32  # the repeats that it takes to infer a loop whose source is missing


@dataclasses.dataclass
class Unrolled:
    head: Frame  # the `for` statement, or else the line that is repeated
    repeats: int
    equations: int
    lines: set[Frame]  # the frames of its body's lines, as they appear in stacks
    pattern: str


def find(program: Program) -> list[Unrolled]:
    """Returns the unrolled loops, starting with the one that left the most equations."""
    tally = walk.Tally()
    runs: dict[Hashable, list[walk.Located]] = collections.defaultdict(list)
    for found in walk.equations(program.jaxpr):
        runs[found.eqn.source_info.traceback, found.eqn.primitive, id(found.parent)].append(found)

    loops: dict[Frame, list[tuple[Stack, list[walk.Located]]]] = collections.defaultdict(list)
    heads: dict[Stack, Frame] = {}
    for run in runs.values():
        if len(run) >= _FEWEST_REPEATS and (stack := run[0].stack(program.user)):
            head = enclosing_loop(stack)
            if head is None and not stack[-1].text and len(run) >= _FEWEST_WITHOUT_SOURCE:
                head = stack[-1]
            if head is not None:
                heads[stack] = head
    # The shorter runs of those lines count too: a derivative doubles some equations of each pass.
    for run in runs.values() if heads else ():
        if len(run) > 1 and (stack := run[0].stack(program.user)) in heads:
            loops[heads[stack]].append((stack, run))

    result = []
    for head, members in loops.items():
        # One call can leave the same primitive several times, so the commonest count is taken.
        counts = collections.Counter(len(run) for _, run in members)
        repeats = min(counts, key=lambda count: (-counts[count], count))
        repeats = min(n for n in counts if repeats % n == 0 and _MOST_COPIES * n >= repeats)
        if repeats < _FEWEST_REPEATS:
            continue
        equations = sum(tally.within(found.eqn) for _, run in members for found in run)
        lines = {frame for stack, _ in members for frame in stack if frame[::2] == head[::2]}
        busiest = max(members, key=lambda member: len(member[1]))[0]
        result.append(Unrolled(head, repeats, equations, lines, pattern(busiest)))
    return sorted(result, key=lambda loop: -loop.equations)
