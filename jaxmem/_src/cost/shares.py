"""Trace each buffer that is live at the peak to the operation that made its contents."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxmem._src import compat
from jaxmem._src.cost import liveness
from jaxmem._src.cost.estimate import Computation, Estimate
from jaxmem._src.cost.graph import ZERO_FILL, Node, Value
from jaxmem._src.jaxprs import primitives, scopes, walk

_DOUBT_OF_LOOPS, _DOUBT_OF_PRODUCTS = 1.5, 1.2  # how many times too high these parts may be


@dataclasses.dataclass(frozen=True)
class Share:
    """Part of the peak.

    Attributes:
      value: the array, or one step's row of it if it is a stack.
      trail: the loops and branches that `value` is made in, outermost first.
      stacked_by: the scans in `trail` that keep one such value for each of their steps.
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
        return bool(self.saved_by or (maker and not maker.origin.backward and is_read_later))

    @property
    def is_zero_fill(self) -> bool:
        return self.value.node is not None and self.value.node.op == ZERO_FILL

    @property
    def is_loop_residual(self) -> bool:
        return self.saved_by is not None and not scopes.checkpoints_of(self.saved_by.origin.eqn)

    @property
    def saved_by(self) -> Node | None:
        """The outermost loop that saves it for the backward pass, as residuals or checkpoints."""
        if self.stacked_by and self.for_backward:
            long = [node for node in self.stacked_by if node.origin.eqn.params["length"] > 1]
            return (long or self.stacked_by)[0]
        maker = self.value.node
        rows = maker is not None and scopes.checkpoints_of(maker.origin.eqn)
        return maker if rows and self.is_carry and self.value.aval.shape[:1] == (rows,) else None


def at_peak(estimate: Estimate) -> list[Share]:
    return list(_live_in(estimate.main, ()))


def surely_held(estimate: Estimate) -> float:
    """Returns bytes that XLA holds at once, however differently it fuses and orders its kernels.

    It stores what one loop saves. It also stores a product's result for the backward pass, and an
    operand of a convolution, since it computes neither again.
    """
    totals = collections.Counter[Node | None]()
    for share in at_peak(estimate):
        maker = share.value.node
        is_read = any(node.op == "conv_general_dilated" for node in share.readers)
        is_dear = (
            maker
            and maker.origin.backward is False
            and (is_read or maker.op in primitives.PRODUCTS)
        )
        if share.saved_by or is_dear:
            totals[share.saved_by] += share.nbytes
    return max(
        [totals.pop(None, 0) / _DOUBT_OF_PRODUCTS, *(n / _DOUBT_OF_LOOPS for n in totals.values())]
    )


def of_results(estimate: Estimate) -> dict[int, Share]:
    """Returns a share for each output, by its index. Those that reuse a donated input have none."""

    def made(value: Value) -> Value:  # under `vmap`, a stack is transposed afterwards
        return made(value.node.inputs[0]) if value.node and value.node.op == "transpose" else value

    main = estimate.main
    return {
        index: _to_its_source(Share(value.nbytes, made(value)), main)
        for index, value in enumerate(main.graph.outputs)
        if index not in estimate.overwrites
    }


def _live_in(computation: Computation, trail: tuple[Node, ...]) -> Iterator[Share]:
    yield from (of_value(v, computation, trail, v.nbytes) for v in computation.peak.values)
    running, live = computation.peak.running, sum(v.nbytes for v in computation.peak.values)
    if running in computation.inner:
        busiest = max(computation.inner[running], key=lambda inner: inner.peak.nbytes)
        yield from _live_in(busiest, (*trail, running))
    elif running and (scratch := computation.peak.nbytes - live):
        yield Share(scratch, running.outputs[0], trail)


def of_value(value: Value, computation: Computation, trail: tuple[Node, ...], nbytes: int) -> Share:
    recomputing = any(node.origin.backward for node in trail)
    is_twice = value.node is not None and _order_of(value.node, trail) > 1
    for_backward = recomputing or all(_is_derivative(user, is_twice) for user in value.users)
    for_backward = for_backward or any(_runs_again(value.node, user) for user in value.users)
    share = Share(nbytes, value, trail, (), for_backward, tuple(value.users))
    return _to_its_source(share, computation)


def _order_of(node: Node, trail: Sequence[Node]) -> int:
    """How many derivatives have been taken of a node that stands in these loops and branches."""
    return sum(walk.order_of(each.origin.where) for each in (*trail, node))


def forward_order_of(node: Node, trail: Sequence[Node]) -> int:
    """How many derivatives the user has taken of a node, or 0 if it is in a backward pass.

    A checkpoint or a custom rule may take one more, to supply the user's. That is not counted.
    """
    sources = [eqn.source_info for each in (*trail, node) for eqn in each.origin.where.outwards()]
    if any(compat.is_transposed(each.name_stack) for each in sources):
        return 0
    order = _order_of(node, trail)
    return order - (order > 1 and any(compat.is_in_custom_rule(each.traceback) for each in sources))


def _is_derivative(reader: Node, is_twice: bool) -> bool:
    """Whether `reader` is in a backward pass, or is another pass of a loop's second derivative."""
    is_inner = any(
        compat.is_transposed(e.source_info.name_stack) for e in reader.origin.where.outwards()
    )
    return bool(reader.origin.backward) or (
        is_twice and (is_inner or reader.op in primitives.CONTROL_FLOW)
    )


def _runs_again(loop: Node | None, reader: Node) -> bool:
    """Whether `reader` holds a later pass of the loop, as a solver does after `jax.linearize`."""
    if loop is None or loop.op != "scan" or not walk.order_of(loop.origin.where):
        return False
    if walk.order_of(reader.origin.where) >= walk.order_of(loop.origin.where):
        return False
    scans = (e for e, _ in walk.equations_of(reader.origin.eqn) if e.primitive.name == "scan")
    sites = (compat.call_site(eqn.source_info.traceback) for eqn in scans)
    return compat.call_site(loop.origin.eqn.source_info.traceback) in sites


def _to_its_source(share: Share, computation: Computation) -> Share:
    """Follow a stack into the body that fills it, and a branch's result into the branch."""
    node = share.value.node
    if node not in computation.inner:
        return share
    index = node.outputs.index(share.value)
    trail = (*share.trail, node)
    if node.op == "cond":
        for branch in computation.inner[node]:
            value = branch.graph.outputs[index]
            if value.node is not None and value.node.op not in primitives.FILLERS:
                return _to_its_source(dataclasses.replace(share, value=value, trail=trail), branch)
        return share
    if not liveness.is_stack(node, index):
        return dataclasses.replace(share, is_carry=True)

    step = computation.inner[node][0]
    (row,) = step.graph.outputs[index].node.inputs  # type: ignore[union-attr]
    share = dataclasses.replace(share, value=row, trail=trail, stacked_by=(*share.stacked_by, node))
    consts, carries = compat.scan_layout(node.origin.eqn)
    carried = step.graph.inputs[consts : consts + carries]
    if row in carried:  # the step before made it
        made = step.graph.outputs[carried.index(row)]
        return dataclasses.replace(share, value=made, is_carry=True)
    return _to_its_source(share, step)


def nodes_in(computation: Computation) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each node at any depth, with the loops and branches around it. A body is entered once."""
    pending: list[tuple[Computation, tuple[Node, ...]]] = [(computation, ())]
    seen = set()
    for current, trail in pending:
        yield from ((node, trail) for node in current.graph.nodes)
        for node, inner in current.inner.items():
            if id(inner) not in seen:
                seen.add(id(inner))
                pending += [(each, (*trail, node)) for each in inner]
