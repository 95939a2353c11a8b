"""Trace each buffer that is live at the peak to the operation that made its contents."""

import dataclasses
from collections.abc import Iterator

from jaxmem._src import compat
from jaxmem._src.cost import liveness, primitives
from jaxmem._src.cost.estimate import Estimate, Region
from jaxmem._src.cost.graph import Node, Value
from jaxmem._src.jaxprs import walk


@dataclasses.dataclass(frozen=True)
class Share:
    """Part of the peak.

    Attributes:
      value: the array, or one step's row of it if it is a stack.
      trail: the loops and branches that `value` is made in, outermost first.
      stacked_by: those of them that keep one such value for each of their steps.
      for_backward: whether only the backward pass has a use for it.
      readers: the operations that read the whole array.
    """

    nbytes: int
    value: Value
    trail: tuple[Node, ...] = ()
    stacked_by: tuple[Node, ...] = ()
    for_backward: bool = False
    readers: tuple[Node, ...] = ()
    is_carry: bool = False

    @property
    def is_residual(self) -> bool:
        maker = self.trail[0] if self.trail else self.value.node
        is_read_later = any(reader.origin.backward for reader in self.readers)
        return self.keeper is not None or bool(
            maker and not maker.origin.backward and is_read_later
        )

    @property
    def is_loop_residual(self) -> bool:
        return self.keeper is not None and not walk.checkpoints_of(self.keeper.origin.eqn)

    @property
    def keeper(self) -> Node | None:
        """The outermost loop that keeps it, step by step or as checkpoints, for going back."""
        if self.stacked_by and self.for_backward:
            long = [node for node in self.stacked_by if node.origin.eqn.params["length"] > 1]
            return (long or self.stacked_by)[0]
        maker = self.value.node
        rows = maker is not None and walk.checkpoints_of(maker.origin.eqn)
        return maker if rows and self.is_carry and self.value.aval.shape[:1] == (rows,) else None


def at_peak(estimate: Estimate) -> list[Share]:
    return list(_live_in(estimate.main, ()))


def _live_in(region: Region, trail: tuple[Node, ...]) -> Iterator[Share]:
    recomputing = any(node.origin.backward for node in trail)
    for value in region.peak.values:
        for_backward = recomputing or all(user.origin.backward for user in value.users)
        share = Share(value.nbytes, value, trail, (), for_backward, tuple(value.users))
        yield _to_its_source(share, region)
    running = region.peak.running
    if running in region.inner:
        busiest = max(region.inner[running], key=lambda inner: inner.peak.nbytes)
        yield from _live_in(busiest, (*trail, running))
    elif running and (scratch := region.peak.nbytes - sum(v.nbytes for v in region.peak.values)):
        yield Share(scratch, running.outputs[0], trail)


def _to_its_source(share: Share, region: Region) -> Share:
    """Follow a stack into the body that fills it, and a branch's result into the branch."""
    node = share.value.node
    if node not in region.inner:
        return share
    index = node.outputs.index(share.value)
    trail = (*share.trail, node)
    if node.op == "cond":
        for branch in region.inner[node]:
            value = branch.graph.outputs[index]
            if value.node is not None and value.node.op not in primitives.FILLERS:
                return _to_its_source(dataclasses.replace(share, value=value, trail=trail), branch)
        return share
    if not liveness.is_stack(node, index):
        return dataclasses.replace(share, is_carry=True)

    step = region.inner[node][0]
    (row,) = step.graph.outputs[index].node.inputs  # type: ignore[union-attr]
    share = dataclasses.replace(share, value=row, trail=trail, stacked_by=(*share.stacked_by, node))
    consts, carries = compat.scan_layout(node.origin.eqn)
    carried = step.graph.inputs[consts : consts + carries]
    if row in carried:  # the step before made it
        return dataclasses.replace(
            share, value=step.graph.outputs[carried.index(row)], is_carry=True
        )
    return _to_its_source(share, step)


def stacked_per_step(region: Region) -> dict[compat.Traceback, int]:
    """For each scan at any depth, the bytes that one step adds to its stacks."""
    found: dict[compat.Traceback, int] = {}
    pending, seen = [region], set()
    for current in pending:
        for node, inner in current.inner.items():
            if node.op == "scan":
                eqn = node.origin.eqn
                stacks = sum(value.nbytes for value in node.outputs[compat.scan_layout(eqn)[1] :])
                key = eqn.source_info.traceback
                found[key] = max(found.get(key, 0), stacks // max(eqn.params["length"], 1))
            if id(inner) not in seen:
                seen.add(id(inner))
                pending += inner
    return found
