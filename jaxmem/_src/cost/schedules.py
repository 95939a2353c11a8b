"""The orders in which XLA runs a graph's kernels."""

import collections
import heapq

from jaxmem._src.cost.device import Device
from jaxmem._src.cost.fusion import Kernel
from jaxmem._src.cost.graph import Value


def tried_on(device: Device, kernels: list[Kernel]) -> list[list[Kernel]]:
    """Returns the orders that XLA tries on this device. It keeps the one with the lowest peak."""
    if device.schedules_for_memory:
        return [_freeing_first(kernels), _depth_first(kernels), kernels]
    return [_breadth_first(kernels)]


class _Dependencies:
    def __init__(self, kernels: list[Kernel]) -> None:
        makers = {kernel.root: kernel for kernel in kernels}
        self.followers: dict[Kernel, list[Kernel]] = collections.defaultdict(list)
        self.waiting = {}
        for kernel in kernels:
            needs = {makers[value.node] for value in kernel.reads if value.node is not None}
            self.waiting[kernel] = len(needs)
            for need in needs:
                self.followers[need].append(kernel)
        self.first = [kernel for kernel in kernels if not self.waiting[kernel]]

    def ready_after(self, kernel: Kernel) -> list[Kernel]:
        for follower in self.followers[kernel]:
            self.waiting[follower] -= 1
        return [each for each in self.followers[kernel] if not self.waiting[each]]


def _breadth_first(kernels: list[Kernel]) -> list[Kernel]:
    """Each kernel starts as early as it can, so that many can run at once."""
    dependencies = _Dependencies(kernels)
    order = dependencies.first
    for kernel in order:
        order += dependencies.ready_after(kernel)
    return order


def _freeing_first(kernels: list[Kernel]) -> list[Kernel]:
    """XLA's list scheduler: next comes the kernel that frees the most, less what it allocates."""
    dependencies, places = _Dependencies(kernels), {k: i for i, k in enumerate(kernels)}
    readers: dict[Value, set[Kernel]] = collections.defaultdict(set)
    for kernel in kernels:
        for value in kernel.reads:
            if value.node is not None and not value.is_output:
                readers[value].add(kernel)
    queue: list[tuple[int, int]] = []

    def offer(kernel: Kernel) -> None:
        freed = sum(value.nbytes for value in kernel.reads if len(readers[value]) == 1)
        made = sum(value.nbytes for value in kernel.root.outputs)
        heapq.heappush(queue, (made - freed, places[kernel]))

    for kernel in dependencies.first:
        offer(kernel)
    order: dict[Kernel, None] = {}
    while queue:
        if (kernel := kernels[heapq.heappop(queue)[1]]) in order:
            continue
        order[kernel] = None
        for value in kernel.reads:
            readers[value].discard(kernel)
            for last in readers[value] if len(readers[value]) == 1 else ():
                if not dependencies.waiting[last]:
                    offer(last)
        for follower in dependencies.ready_after(kernel):
            offer(follower)
    return [*order]


def _depth_first(kernels: list[Kernel]) -> list[Kernel]:
    """Each kernel starts as late as it can: only when the result being computed needs it."""
    makers = {kernel.root: kernel for kernel in kernels}
    order: dict[Kernel, None] = {}
    entered: set[Kernel] = set()
    pending = [k for k in kernels if not any(value.users for value in k.root.outputs)][::-1]
    while pending:
        if (kernel := pending[-1]) in entered:
            order[pending.pop()] = None
        else:
            entered.add(kernel)
            pending += [makers[v.node] for v in reversed(kernel.reads) if v.node is not None]
    return [*order]
