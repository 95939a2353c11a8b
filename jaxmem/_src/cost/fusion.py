"""Group a graph's nodes into kernels, as XLA does for a CPU."""

import collections
import dataclasses

from jaxmem._src.cost import operations
from jaxmem._src.cost.graph import Graph, Node, Value
from jaxmem._src.jaxprs import primitives
from jaxmem._src.jaxprs.avals import elements

# XLA's own limits.
_MOST_COPIES = 15  # of one cheap operation, across kernels
_SMALLEST_LIBRARY_OPERATION = 4096  # elements


@dataclasses.dataclass(eq=False, slots=True)
class Kernel:
    """Nodes that run as one. Only the results of its root take memory."""

    root: Node
    members: list[Node]
    # The values that the kernel reads. True marks one of which each element is read only to compute
    # the same element of the result, so that the result can overwrite it.
    reads: dict[Value, bool]


# The kernels that compute a node, and whether each uses it element by element.
_Consumers = dict[Kernel, bool]
_FusedInto = dict[Node, _Consumers]


def fuse(graph: Graph) -> list[Kernel]:
    """The kernels of a graph, each after those whose results it reads."""
    library = _library_groups(graph)
    depths = _depths(graph, library)
    fused_into: _FusedInto = {}
    kernels = []
    for node in reversed(graph.nodes):
        root = library.get(node, node)
        if root is not node:
            (kernel,) = fused_into[root]
            uses = node.outputs[0].users
            aligned = (fused_into[u][kernel] and u.op in operations.ELEMENTWISE for u in uses)
            fused_into[node] = {kernel: all(aligned)}
        else:
            found = None if node in library else _consumers(node, fused_into, library, depths)
            consumers, stored = found or ({}, True)
            if stored:
                kernels.append(Kernel(node, [], {}))
                consumers[kernels[-1]] = True
            fused_into[node] = consumers
        for kernel in fused_into[node]:
            kernel.members.append(node)
    for kernel in kernels:
        _collect_reads(kernel, fused_into)
    return kernels[::-1]


def _consumers(
    node: Node, fused_into: _FusedInto, library: dict[Node, Node], depths: dict[Node, int]
) -> tuple[_Consumers, bool]:
    """The kernels that compute `node` on the fly, and whether it is also stored."""
    if node.op not in operations.FUSIBLE:
        return {}, True
    value = node.outputs[0]
    costly = node.op in operations.COSTLY
    consumers: _Consumers = {}
    stored = value.is_output
    for user in value.users:
        if user in library or not _absorbs(user, value):
            stored = True
            continue
        for kernel, is_aligned in fused_into[user].items():
            if costly and operations.extent(kernel.root) > elements(value.aval):
                return {}, True  # it would be computed again for each element of a broadcast
            elementwise = is_aligned and user.op in operations.ELEMENTWISE
            consumers[kernel] = consumers.get(kernel, True) and elementwise
    copies = len(consumers) + stored
    if copies == 1 or node.op in primitives.FILLERS:
        return consumers, stored
    if costly or copies > _MOST_COPIES:
        return {}, True
    # XLA repeats an operation on several large operands only where it can fuse every path from
    # it to its users. That test takes quadratic time, so two cheaper ones stand in for it here.
    if operations.reads_more_than_it_writes(node):
        is_behind = any(depths[user] > depths[node] for user in value.users)
        is_shared = len(value.users) > 1
        if stored or is_behind or (is_shared and _feed_each_other(consumers, fused_into)):
            return {}, True
    return consumers, stored


def _feed_each_other(kernels: _Consumers, fused_into: _FusedInto) -> bool:
    return any(
        reader in kernels and reader not in fused_into[kernel.root]
        for kernel in kernels
        for value in kernel.root.outputs
        for user in value.users
        for reader in fused_into[user]
    )


def _absorbs(user: Node, value: Value) -> bool:
    if user.op == "dynamic_update_slice":
        return value is not user.inputs[0]
    return user.op in operations.ABSORBING or user.op == "stack_row"


def _depths(graph: Graph, library: dict[Node, Node]) -> dict[Node, int]:
    """Returns, for each node, the largest number of unfusible nodes on any path to it."""
    depths: dict[Node, int] = {}
    after: dict[Node | None, int] = {None: 0}
    for node in graph.nodes:
        depths[node] = max((after[value.node] for value in node.inputs), default=0)
        fusible = node.op in operations.FUSIBLE and node not in library
        shared = node.op in operations.COSTLY and len(node.outputs[0].users) > 1
        after[node] = depths[node] + (shared or not fusible)
    return depths


def _collect_reads(kernel: Kernel, fused_into: _FusedInto) -> None:
    for node in kernel.members:
        elementwise = fused_into[node][kernel] and node.op in operations.ELEMENTWISE
        for value in node.inputs:
            if value.node is None or kernel not in fused_into[value.node]:
                kernel.reads[value] = kernel.reads.get(value, True) and elementwise


def _library_groups(graph: Graph) -> dict[Node, Node]:
    """Map each node that the CPU's reduction library runs to the last node of its group."""
    roots: dict[Node, Node] = {}

    def is_free(node: Node | None) -> bool:
        return node is not None and node not in roots and _library_runs(node)

    for start in reversed(graph.nodes):
        if start.op not in operations.LIBRARY_REDUCTIONS or not is_free(start):
            continue
        group = [start]
        while len(users := group[-1].outputs[0].users) == 1 and is_free(users[0]):
            if group[-1].outputs[0].is_output or users[0].op == "dot_general":
                break
            group.append(users[0])
        root = group[-1]
        roots.update(dict.fromkeys(group, root))
        # A producer joins once all its users have: the library's kernels have one result.
        joined: collections.Counter[Value] = collections.Counter()
        for node in group:
            for value in dict.fromkeys(node.inputs):
                joined[value] += 1
                is_inner = joined[value] == len(value.users) and not value.is_output
                if is_inner and value.node and is_free(value.node):
                    roots[value.node] = root
                    group.append(value.node)
    return roots


def _library_runs(node: Node) -> bool:
    if node.op not in operations.LIBRARY_OPERATIONS:
        return False
    if not all(operations.is_library_type(v.aval.dtype) for v in (*node.inputs, *node.outputs)):
        return False
    return operations.extent(node) >= _SMALLEST_LIBRARY_OPERATION
