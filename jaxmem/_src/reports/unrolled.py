"""Find the Python loops that tracing unrolled."""

import collections
import dataclasses
from collections.abc import Hashable

from jaxmem._src.calls.tracing import Program
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.python_loops import enclosing_loop, pattern
from jaxmem._src.jaxprs.source import Frame, Stack

_FEWEST_REPEATS = 8
_MOST_COPIES = 4  # of one equation in each pass, as a second derivative makes
_FEWEST_WITHOUT_SOURCE = 32  # with no `for` to see, only a long run is evidence of one


@dataclasses.dataclass
class Unrolled:
    head: Frame  # the `for` statement, or else the line that is repeated
    repeats: int
    equations: int
    lines: set[Frame]  # those of its body, as they stand in stacks
    pattern: str


def find(program: Program) -> list[Unrolled]:
    """The loops, the one that left the most equations first."""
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
