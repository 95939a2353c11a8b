"""The memory of a program over its course, for drawing."""

import dataclasses
import itertools

from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.cost.graph import Node

_MOST_MOMENTS = 160


@dataclasses.dataclass(frozen=True)
class Moment:
    """The memory at one point of a program.

    Attributes:
      position: the fraction of the predicted run time that has passed, from 0 to 1.
      bytes: the memory that is allocated then.
      filled_bytes: the part that is in use. A loop's stacks are allocated before it fills them.
    """

    position: float
    bytes: int
    filled_bytes: int
    is_backward: bool


def timeline(needs: Estimate) -> tuple[Moment, ...]:
    main, fixed = needs.main, needs.peak_bytes - needs.temp_bytes
    if not main.peak.course:
        return ()
    nodes = [node for node, _ in main.durations]
    place: dict[Node | None, int] = {node: now for now, node in enumerate(nodes)}
    # The changes, at each kernel's start and end, in the bytes of stacks that are allocated but
    # not yet filled, or already read by the backward pass.
    idle = [0] * (2 * len(nodes) + 1)
    for first, last, value in main.peak.stacks:
        made = place.get(value.node, last + 1)  # a buffer of zeros is only copied
        spans = [(2 * first, min(2 * made + 1, 2 * last + 2))]
        if last > made and nodes[last].op == "scan" and nodes[last].origin.backward:
            spans.append((2 * last + 1, 2 * last + 2))
        for start, end in spans:
            idle[start] += value.nbytes
            idle[end] -= value.nbytes
    unused = [*itertools.accumulate(idle)]
    times = [0.0, *itertools.accumulate(seconds for _, seconds in main.durations)]
    # Some of the backward pass is scheduled early, so the turn is where the forward pass ends.
    forwards = (i for i, node in enumerate(nodes) if node.origin.backward is False)
    turn = max(forwards, default=len(nodes))
    moments = [
        Moment(
            round(times[now + end] / (times[-1] or 1), 4),
            fixed + held,
            fixed + max(held - unused[2 * now + end], 0),
            now > turn,
        )
        for now, held in enumerate(main.peak.course)
        for end in (0, 1)
    ]
    return tuple(_thinned(moments))


def _thinned(moments: list[Moment]) -> list[Moment]:
    """Of the moments that would be drawn in one place, keeps the first, highest and last."""
    kept: list[Moment] = []
    for _, group in itertools.groupby(moments, lambda m: int(m.position * _MOST_MOMENTS / 2)):
        near = [*group]
        kept += dict.fromkeys([near[0], max(near, key=lambda moment: moment.bytes), near[-1]])
    return kept
