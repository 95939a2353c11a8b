"""Propose to unroll each innermost scan until its launches take a small part of its time."""

import math

from jaxmem._src.autodiff.rewriter import Rewriter
from jaxmem._src.compat import Array, Arrays, Equation
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.estimate import estimate
from jaxmem._src.jaxprs import primitives, walk
from jaxmem._src.jaxprs.evaluate import bind
from jaxmem._src.jaxprs.loop import Loop
from jaxmem._src.rewrites.remedy import Goal, Proposal, Proposals, Remedy, Role
from jaxmem._src.rewrites.steps import Rewrite, Stage, Step, Steps

NAME = "unroll"

_AIM = 0.1  # for the time of a step's launches, over that of its work
_MOST_STEPS, _MOST_EQUATIONS = 16, 1000  # in one pass. Compiling takes longer with each.


def propose(start: Stage, goal: Goal) -> Proposals:
    steps = tuple(
        Step(NAME, (count,), (index,))
        for index, found in enumerate(walk.equations(start.program.jaxpr))
        if _can_be_unrolled(found) and (count := _steps_in_a_pass(found.eqn, start.device)) > 1
    )
    if steps:
        yield Proposal(steps)


def _can_be_unrolled(found: walk.Located) -> bool:
    """Whether it is an innermost scan that the user has not unrolled, outside any custom rule."""
    if found.eqn.primitive.name != "scan" or (loop := Loop.of(found.eqn)).unroll != 1:
        return False
    is_in_reach = all(eqn.primitive.name in primitives.TRANSPARENT for eqn in found.outwards())
    return is_in_reach and not walk.find(loop.body, *primitives.LOOPS)


def _steps_in_a_pass(scan: Equation, device: Device) -> int:
    """Returns a power of two. It is at most the root of the length, as a checkpointed block is."""
    loop = Loop.of(scan)
    step = estimate(loop.body, device).main
    launching, working = step.overhead + device.speeds.tiny_kernel, step.seconds - step.overhead
    most = min(
        _MOST_STEPS, math.isqrt(loop.length or 0), _MOST_EQUATIONS // walk.Tally().within(scan)
    )
    count = 1
    while 2 * count <= most and launching / count > _AIM * working:
        count *= 2
    return count


def apply(start: Stage, steps: Steps) -> Rewrite:
    program = start.program
    found = [*walk.equations(program.jaxpr)]
    chosen = [(found[step.where[0]], step.params[0]) for step in steps]
    unroller = _Unroller({id(each.eqn): count for each, count in chosen})
    # The forward and the backward pass of a loop share its line.
    counts = {each.describe_loop(program.user): count for each, count in chosen}
    return Rewrite(
        unroller.replacing_targets(program.jaxpr),
        f"unroll x {max(counts.values())}",
        tuple(f"{loop}, unrolled {count} times" for loop, count in counts.items()),
        reasons=tuple(
            f"The steps of the {loop} are short beside their launches. By hand: unroll={count}"
            for loop, count in counts.items()
        ),
    )


class _Unroller(Rewriter):
    def __init__(self, counts: dict[int, int]) -> None:
        super().__init__()
        self._counts = counts

    def is_target(self, eqn: Equation) -> bool:
        return id(eqn) in self._counts

    def replace(self, eqn: Equation, *args: Array) -> Arrays:
        return bind(eqn.replace(params=eqn.params | {"unroll": self._counts[id(eqn)]}), *args)


def is_promising(start: Stage, goal: Goal) -> bool:
    return start.device.gains_by_unrolling and start.launch_share > 2 * _AIM


UNROLL = Remedy(NAME, NAME, propose, apply, is_promising, Role.SPEEDS, reverses_loops=True)
