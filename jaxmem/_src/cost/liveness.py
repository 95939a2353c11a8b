"""Give a graph's kernels their buffers as XLA does, and find when these hold the most."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxmem._src import compat
from jaxmem._src.cost import operations
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.cost.graph import ZERO_FILL, Graph, Node, Value
from jaxmem._src.jaxprs import primitives
from jaxmem._src.jaxprs.loop import Loop


@dataclasses.dataclass(eq=False, slots=True)
class _Buffer:
    """Memory that is reused: each value in it is written over the one before."""

    contents: list[tuple[int, Value]]  # each with the moment at which it is written
    first: int
    last: int
    is_temporary: bool = True

    @property
    def nbytes(self) -> int:
        return self.contents[0][1].nbytes

    def overlaps(self, other: "_Buffer") -> bool:
        return self.first <= other.last and other.first <= self.last

    def value_at(self, moment: int) -> Value:
        written = [value for since, value in self.contents if since <= moment]
        return written[-1] if written else self.contents[0][1]


class Peak(NamedTuple):
    nbytes: int  # of temporaries: neither inputs nor outputs
    values: list[Value]  # the temporaries that are live then
    running: Node | None
    course: Sequence[int] = ()  # the bytes of temporaries while each kernel runs
    stacks: Sequence[tuple[int, int, Value]] = ()  # scans' stacks: (first, last moment, value)


def find_peak(
    graph: Graph,
    order: list[Kernel],
    overwrites: Mapping[int, Value],
    inner_bytes: Callable[[Kernel], int],
    device: Device,
) -> Peak:
    """Finds the moment at which the temporaries hold the most, if the kernels run in `order`.

    Args:
      overwrites: for the index of an output, the input whose memory it has to end up in: a
        loop's carry, or a donated argument.
      inner_bytes: gives the bytes that a kernel needs inside, such as a loop body's temporaries.
    """
    if not order:
        return Peak(0, [], None)
    # A breadth-first schedule allocates scans' stacks first, since those kernels have no operands.
    allocates_stacks_first = not device.schedules_for_memory
    buffers, last_reads = _assign(graph, order, set(overwrites.values()), allocates_stacks_first)
    spare = []  # outputs, whose memory is free until they are written
    for index, value in enumerate(graph.outputs):
        buffer = buffers.get(value)
        if buffer is None or not buffer.is_temporary:
            continue
        old = overwrites.get(index)
        if old is None:
            spare.append(buffer)
        # While the old value is still being read, the new one has to wait in a temporary.
        buffer.is_temporary = old is not None and last_reads.get(old, -1) >= buffer.first
    temporaries = [b for b in dict.fromkeys(buffers.values()) if b.is_temporary and b.nbytes]
    temporaries += _zero_fills(order) if allocates_stacks_first else []
    _reuse_outputs(spare, temporaries)

    changes = [0] * (len(order) + 2)
    for buffer in temporaries:
        if buffer.is_temporary:
            changes[buffer.first] += buffer.nbytes
            changes[buffer.last + 1] -= buffer.nbytes
    held = itertools.accumulate(changes)
    totals = [live + inner_bytes(kernel) for kernel, live in zip(order, held, strict=False)]
    moment = max(range(len(order)), key=totals.__getitem__)
    values = [
        buffer.value_at(moment)
        for buffer in temporaries
        if buffer.is_temporary and buffer.first <= moment <= buffer.last
    ]
    starts = ((buffer, buffer.contents[0][1]) for buffer in temporaries if buffer.is_temporary)
    stacks = [
        (buffer.first, min(buffer.last, len(order) - 1), value)
        for buffer, value in starts
        if value.node
        and (value.node.op == ZERO_FILL or is_stack(value.node, value.node.outputs.index(value)))
    ]
    return Peak(totals[moment], values, order[moment].root, totals, stacks)


def _assign(
    graph: Graph, order: list[Kernel], writable: set[Value], allocates_stacks_first: bool
) -> tuple[dict[Value, _Buffer], dict[Value, int]]:
    """The buffer of each stored value, and the last moment at which each value is read."""
    last_reads = {value: now for now, kernel in enumerate(order) for value in kernel.reads}
    last_reads.update(dict.fromkeys(graph.outputs, len(order)))
    buffers = {
        value: _Buffer([(0, value)], 0, last_reads.get(value, -1), is_temporary=False)
        for value in writable
    }
    for now, kernel in enumerate(order):
        node = kernel.root
        is_barrier = node.op == "optimization_barrier"
        taken: set[_Buffer] = set()
        for index, value in enumerate(node.outputs):
            last = last_reads.get(value, now)
            for operand in _overwritable(kernel, index):
                buffer = buffers.get(operand)
                if buffer is None or buffer.nbytes != value.nbytes:
                    continue
                if is_barrier or (buffer.last == now and buffer not in taken):
                    buffer.last = max(buffer.last, last)
                    if not is_barrier:
                        buffer.contents.append((now, value))
                    break
            else:
                if is_barrier:
                    continue
                first = 0 if allocates_stacks_first and is_stack(node, index) else now
                buffer = _Buffer([(now, value)], first, last)
            taken.add(buffer)
            buffers[value] = buffer
    return buffers, last_reads


def _overwritable(kernel: Kernel, index: int) -> list[Value]:
    """The operands that a kernel's result can be written over."""
    node = kernel.root
    if node.op in primitives.LOOPS:
        return (
            [] if is_stack(node, index) else [node.inputs[Loop.of(node.origin.eqn).consts + index]]
        )
    if node.op in operations.UPDATES or node.op == "optimization_barrier":
        return node.inputs[index : index + 1]
    if node.op == "triangular_solve":
        return node.inputs[1:]
    return [value for value, elementwise in kernel.reads.items() if elementwise]


def is_stack(node: Node, index: int) -> bool:
    return node.op == "scan" and index >= compat.scan_layout(node.origin.eqn)[1]


def _zero_fills(order: list[Kernel]) -> list[_Buffer]:
    """Returns a buffer of zeros for each shape and dtype that more than one scan stacks.

    XLA fills one such buffer, and copies it to start each of those scans' outputs.
    """
    fillers: dict[tuple[object, ...], dict[int, Value]] = collections.defaultdict(dict)
    for now, kernel in enumerate(order):
        for index, value in enumerate(kernel.root.outputs):
            if is_stack(kernel.root, index):
                fillers[value.aval.shape, value.aval.dtype][now] = value
    buffers = []
    for stacks in fillers.values():
        if len(stacks) > 1:
            now, stack = next(iter(stacks.items()))
            maker = Node(ZERO_FILL, [], [], order[now].root.origin)
            buffers.append(_Buffer([(0, Value(stack.aval, stack.nbytes, maker))], 0, now))
    return buffers


_MOST_REUSES = 32  # keeps the search linear; the largest outputs are the ones that matter


def _reuse_outputs(outputs: list[_Buffer], temporaries: list[_Buffer]) -> None:
    """Until an output is written, XLA reuses its buffer for temporaries, one at a time."""
    by_size = sorted(temporaries, key=lambda buffer: -buffer.nbytes)
    for output in sorted(outputs, key=lambda buffer: -buffer.nbytes)[:_MOST_REUSES]:
        placed: list[_Buffer] = []
        for buffer in by_size:
            if len(placed) == _MOST_REUSES:
                break
            fits = buffer.nbytes <= output.nbytes and buffer.last < output.first
            if fits and buffer.is_temporary and not any(map(buffer.overlaps, placed)):
                buffer.is_temporary = False
                placed.append(buffer)
