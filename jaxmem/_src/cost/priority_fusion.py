"""Group a graph's nodes into kernels as XLA does for a GPU: by the time that each fusion saves.

A kernel is computed inside all of its readers or inside none. That saves writing its result and
reading it back, and costs reading its operands and doing its arithmetic once for each reader.
"""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
from typing import TypeVar

from jaxmem._src.cost import operations
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.cost.graph import Graph, Node, Value
from jaxmem._src.jaxprs import primitives
from jaxmem._src.jaxprs.avals import elements

T = TypeVar("T")

# A time is given as the bytes that an A100 would read from its memory meanwhile.
_LAUNCH = 1500
_CYCLE = 0.08
_CYCLES = dict.fromkeys(operations.REARRANGING, 0) | dict.fromkeys(primitives.TRANSCENDENTAL, 100)
_CYCLES |= {"div": 24, "rem": 24, "exp": 30, "sin": 1000, "cos": 1000, "pow": 600, "tanh": 200}
_CYCLES |= {"log": 260, "log1p": 240, "logistic": 60} | dict.fromkeys(operations.RANDOM_BITS, 300)
_PLAIN_CYCLES = 3
_CACHES = ((2**18, 20), (40 * 2**20, 2.5), (math.inf, 1))  # bytes, and how much faster it is

_MOST_OPERANDS = 96
_MOST_MEMBERS = 64  # stands in for XLA's limits on the size of a kernel's code
_MOST_SEARCHED = 100  # kernels, for a path between two. If there are more, one is assumed.
_MOST_STEPS = 4  # between a reduction and its use, in a softmax
_LONG_REDUCTION = 16  # elements: a shorter one is a plain loop

_PRODUCERS = operations.FUSIBLE | primitives.REDUCTIONS | operations.RANDOM_BITS
_CONSUMERS = _PRODUCERS | primitives.SCATTERS | {"dynamic_update_slice", "stack_row"}
_PARTIAL_READS = primitives.names("slice dynamic_slice gather broadcast_in_dim")

# An indexing stands for how an element of a kernel's root maps to the elements of a value that it
# reads or computes. It is a hash of the operations between them that are not elementwise. A value
# that is reached twice by the same indexing is read or computed once.
_ELEMENTWISE = 0
_Uses = dict[tuple[T, int], float]


@dataclasses.dataclass(frozen=True)
class _Body:
    root: Node
    members: _Uses[Node]  # the cycles that each takes
    reads: _Uses[Value]  # the fraction of each value that is read: above 1 under a broadcast
    reduces: bool
    normalises: bool

    @classmethod
    def of(cls, node: Node) -> "_Body":
        size = operations.extent(node) if node.outputs else 0
        indexing = _ELEMENTWISE if node.op in operations.ELEMENTWISE else id(node)
        reads = {
            (value, indexing): size / (elements(value.aval) or 1)
            if node.op in _PARTIAL_READS
            else 1
            for value in node.inputs
        }
        is_reduction = node.op in primitives.REDUCTIONS
        reduces = is_reduction and size >= _LONG_REDUCTION * elements(node.outputs[0].aval)
        cycles = size * _CYCLES.get(node.op, _PLAIN_CYCLES)
        return cls(node, {(node, _ELEMENTWISE): cycles}, reads, reduces, _normalises_rows(node))

    def with_producer(self, producer: "_Body") -> "_Body":
        value, members, reads = producer.root.outputs[0], dict(self.members), dict(self.reads)
        for outer in self.operands[value]:
            share = reads.pop((value, outer))
            members |= _reached(producer.members, outer, share)
            reads |= _reached(producer.reads, outer, share)
        flags = self.reduces or producer.reduces, self.normalises or producer.normalises
        return _Body(self.root, members, reads, *flags)

    @functools.cached_property
    def operands(self) -> dict[Value, list[int]]:
        """The values that the kernel reads, each with the indexings by which it is read."""
        indexings = collections.defaultdict(list)
        for value, indexing in self.reads:
            indexings[value].append(indexing)
        return dict(indexings)

    @functools.cached_property
    def time(self) -> float:
        is_update = self.root.op in operations.UPDATES
        traffic: float = 0 if is_update else sum(value.nbytes for value in self.root.outputs)
        for value, indexings in self.operands.items():
            if value.nbytes and not (is_update and value is self.root.inputs[0]):
                share = sum(self.reads[value, indexing] for indexing in indexings)
                speedup = next(faster for size, faster in _CACHES if value.nbytes < size)
                traffic += value.nbytes * (min(share, 1) + max(share - 1, 0) / speedup)
        return _LAUNCH + traffic + _CYCLE * sum(self.members.values())

    def kernel(self, in_place: bool) -> Kernel:
        reads = {x: in_place and ways == [_ELEMENTWISE] for x, ways in self.operands.items()}
        return Kernel(self.root, [*dict.fromkeys(node for node, _ in self.members)], reads)


def _normalises_rows(node: Node) -> bool:
    """Whether it combines an array with a reduction of that array's rows, as a softmax does."""
    if node.op not in ("sub", "div", "mul") or not (step := node.inputs[1].node):
        return False
    for _ in range(_MOST_STEPS):
        if step is None or step.op in primitives.REDUCTIONS:
            break
        step = max(step.inputs, key=lambda value: value.nbytes).node if step.inputs else None
    return step is not None and _reduces_rows(step) and step.inputs[0] is node.inputs[0]


def _reduces_rows(node: Node) -> bool:
    return node.op in primitives.REDUCTIONS and _reduced_axes(node) == [-1]


def _reduced_axes(node: Node) -> list[int]:
    """Returns the axes that a node reduces, as negative indices.

    A reduction that XLA adds, for a product with a vector, is taken to be along the last axis.
    """
    eqn = node.origin.eqn
    axes = eqn.params.get("axes", eqn.params.get("dimensions"))
    return [-1] if axes is None else [axis - eqn.invars[0].aval.ndim for axis in axes]


def _reached(uses: _Uses[T], outer: int, share: float) -> _Uses[T]:
    return {
        (used, hash((outer, inner)) if outer and inner else outer or inner): share * amount
        for (used, inner), amount in uses.items()
    }


def fuse(graph: Graph, device: Device) -> list[Kernel]:
    """The kernels of a graph, each after those whose results it reads."""
    fuser = _Fuser(_with_matrix_products_fused(graph, device))
    fuser.fuse_by_saving()
    fuser.fuse_into_siblings()
    apart = () if device.overwrites_beside_reductions else fuser.beside_reductions
    return [body.kernel(in_place=root not in apart) for root, body in fuser.bodies.items()]


class _Fuser:
    def __init__(self, bodies: dict[Node, _Body]) -> None:
        self.bodies = bodies  # by their roots
        self.beside_reductions: set[Node] = set()  # kernels that XLA merges with a reduction
        self._places = {root: place for place, root in enumerate(bodies)}
        self._readers: dict[Node, dict[Node, None]] = {root: {} for root in bodies}
        for root, body in bodies.items():
            for maker in _makers(body):
                self._readers[maker][root] = None

    def fuse_by_saving(self) -> None:
        queue: list[tuple[float, int, Node]] = []
        tickets, latest = itertools.count(), {}

        def rank(root: Node) -> None:
            latest[root] = next(tickets)
            if (saving := self._saving(root)) > 0:
                heapq.heappush(queue, (-saving, latest[root], root))

        for root in self.bodies:
            rank(root)
        while queue:
            _, ticket, root = heapq.heappop(queue)
            if ticket == latest[root]:
                for changed in self._readers[root] | _makers(self._fuse(root)):
                    rank(changed)

    def fuse_into_siblings(self) -> None:
        """Fuses a kernel into its readers if they are independent and traverse its result alike.

        XLA runs such readers as one kernel, which then need not store that result.
        """
        for root in reversed([*self.bodies]):
            readers = self._absorbing_readers(root)
            if (
                readers[1:]
                and _go_alike(readers, root.outputs[0])
                and self._are_independent(readers)
            ):
                self._fuse(root)
                if any(reader.reduces for reader in readers):
                    self.beside_reductions.update(reader.root for reader in readers)

    def _fuse(self, root: Node) -> _Body:
        producer, readers = self.bodies.pop(root), self._readers[root]
        for reader in readers:
            self.bodies[reader] = self.bodies[reader].with_producer(producer)
        for maker in _makers(producer):
            del self._readers[maker][root]
            self._readers[maker] |= readers
        return producer

    def _absorbing_readers(self, root: Node) -> list[_Body]:
        """Returns the readers of the kernel at `root` if it can be fused into all, and else []."""
        if root.op not in _PRODUCERS or len(root.outputs) != 1 or root.outputs[0].is_output:
            return []
        readers = [self.bodies[reader] for reader in self._readers[root]]
        return readers if all(_absorbs(reader, self.bodies[root]) for reader in readers) else []

    def _saving(self, root: Node) -> float:
        """Returns the time saved by computing the kernel at `root` inside each of its readers."""
        if not (readers := self._absorbing_readers(root)):
            return 0
        producer = self.bodies[root]
        if root.op in primitives.FILLERS and len(producer.members) == 1:
            return math.inf
        saving = producer.time
        for reader in readers:
            fused = reader.with_producer(producer)
            if len(fused.operands) > _MOST_OPERANDS or len(fused.members) > _MOST_MEMBERS:
                return 0
            saving += reader.time - fused.time
        return saving

    def _are_independent(self, bodies: list[_Body]) -> bool:
        roots = {body.root for body in bodies}
        first = min(map(self._places.__getitem__, roots))
        pending, seen = [*bodies], set()
        for body in pending:
            makers = [m for m in _makers(body) if m not in seen and self._places[m] >= first]
            if roots.intersection(makers) or len(pending) > _MOST_SEARCHED:
                return False
            seen.update(makers)
            pending += map(self.bodies.__getitem__, makers)
        return True


def _go_alike(readers: list[_Body], value: Value) -> bool:
    """Whether all the readers go through `value` in the same way.

    Each must read it elementwise or reduce it, and they must not mix reductions that include the
    last axis with reductions that do not.
    """
    along_rows = set()
    for reader in readers:
        reductions = {id(n): n for n, _ in reader.members if n.op in primitives.REDUCTIONS}
        for indexing in reader.operands[value]:
            if reduction := reductions.get(indexing):
                along_rows.add(-1 in _reduced_axes(reduction))
            elif indexing != _ELEMENTWISE:
                return False
    return len(along_rows) <= 1


def _makers(body: _Body) -> dict[Node, None]:
    return {value.node: None for value in body.operands if value.node}


def _with_matrix_products_fused(graph: Graph, device: Device) -> dict[Node, _Body]:
    """Returns the kernels that fusion starts from, keyed by their roots.

    Each is one node, except that a Triton matrix product takes in those of its producers that do
    not make it read more.
    """
    bodies: dict[Node, _Body] = {}
    read: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op in operations.FUSIBLE and not any(
            v in read or v.is_output for v in node.outputs
        ):
            continue
        body, pending = (
            _Body.of(node),
            [*node.inputs] if operations.is_triton_product(node, device) else [],
        )
        for value in pending:
            if value in body.operands and value.node and _suits_matrix_product(value.node):
                body = body.with_producer(_Body.of(value.node))
                pending += value.node.inputs
        bodies[node] = body
        read.update(body.operands)
    return dict(reversed(bodies.items()))


def _suits_matrix_product(node: Node) -> bool:
    if node.op in ("transpose", "broadcast_in_dim"):
        return True
    return node.op in operations.ELEMENTWISE and not operations.reads_more_than_it_writes(node)


def _absorbs(reader: _Body, producer: _Body) -> bool:
    root, value = reader.root, producer.root.outputs[0]
    if root.op not in _CONSUMERS or (root.op == "dynamic_update_slice" and value is root.inputs[0]):
        return False
    if producer.normalises:  # Triton runs it a row at a time
        others = (node for node, _ in reader.members if node.op in primitives.REDUCTIONS)
        if not all(map(_reduces_rows, others)):
            return False
    # Only elementwise work can follow a long reduction in its kernel.
    return not producer.reduces or (reader.operands[value] == [_ELEMENTWISE] and not reader.reduces)
