"""What one call of a jitted program needs, worked out without compiling it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Mapping

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.cost import fusion, liveness, operations, priority_fusion, schedules, timing
from jaxmem._src.cost.device import Device
from jaxmem._src.cost.graph import Graph, Node, Value
from jaxmem._src.cost.lowering import lower, lower_scan_step
from jaxmem._src.jaxprs import primitives, scopes, walk
from jaxmem._src.jaxprs.loop import Loop


@dataclasses.dataclass
class Computation:
    """A stretch of code that XLA schedules as one: the program, a loop's body or a branch."""

    graph: Graph
    peak: liveness.Peak
    durations: list[tuple[Node, float]]  # the predicted seconds of each kernel, in their order
    inner: "dict[Node, list[Computation]]"  # each loop's body and test, or a cond's branches
    overhead: float  # the seconds that go into launches and into waiting for predicates

    @functools.cached_property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.durations)

    @functools.cached_property
    def fusions(self) -> int:
        """How many of its own kernels XLA could merge with those of the next step of a loop."""
        return sum(
            node not in self.inner and node.op not in primitives.PRODUCTS
            for node, _ in self.durations
        )


@dataclasses.dataclass
class Estimate:
    """The memory and the time of one call. The peak is its inputs, outputs and temporaries."""

    main: Computation
    constants: list[Value]
    overwrites: Mapping[int, Value]  # from an output's index to the donated input that it reuses
    device: Device

    @property
    def temp_bytes(self) -> int:
        return self.main.peak.nbytes

    @property
    def arguments(self) -> list[Value]:
        """The inputs that the program reads or returns. `jax.jit` drops the others."""
        return [value for value in self.main.graph.inputs if value.users or value.is_output]

    @property
    def constant_bytes(self) -> int:
        return sum(value.nbytes for value in self.constants)

    @property
    def donated_bytes(self) -> int:
        return sum(value.nbytes for value in self.overwrites.values())

    @property
    def output_bytes(self) -> int:
        return sum(value.nbytes for value in self.main.graph.outputs) - self.donated_bytes

    @functools.cached_property
    def peak_bytes(self) -> int:
        inputs = sum(value.nbytes for value in self.arguments) + self.constant_bytes
        return inputs + self.output_bytes + self.temp_bytes

    @property
    def seconds(self) -> float:
        return self.main.seconds + self.temp_bytes * self.device.speeds.fresh_byte

    @property
    def residual_bytes(self) -> int:
        """The bytes that the forward pass makes and the backward pass reads, before any fusion."""
        return sum(
            value.nbytes
            for node in self.main.graph.nodes
            if node.op not in primitives.FILLERS
            for value in node.outputs
            if is_residual(value)
        )


def is_residual(value: Value) -> bool:
    made_forwards = value.node is not None and not value.node.origin.backward
    return made_forwards and any(user.origin.backward for user in value.users)


def estimate(jaxpr: Jaxpr, device: Device, donated: Collection[int] = ()) -> Estimate:
    """Estimates a closed jaxpr's memory and time. `donated` has the indices of donated inputs."""
    graph = lower(compat.without_dead_code(jaxpr), device)
    overwrites = _pair_donations(graph, donated)
    analysis = _Analysis(device)
    main = analysis.computation(graph, overwrites)
    return Estimate(main, list(analysis.constants.values()), overwrites, device)


def _pair_donations(graph: Graph, donated: Collection[int]) -> dict[int, Value]:
    offered = collections.defaultdict(list)
    for index in sorted(donated, reverse=True):
        value = graph.inputs[index]
        offered[value.aval.shape, value.aval.dtype].append(value)
    return {
        index: matches.pop()
        for index, output in enumerate(graph.outputs)
        if (matches := offered[output.aval.shape, output.aval.dtype])
    }


class _Analysis:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.constants: dict[int, Value] = {}
        self._computations: dict[Hashable, list[Computation]] = {}

    def computation(self, graph: Graph, overwrites: Mapping[int, Value]) -> Computation:
        self.constants.update(graph.constants)
        device = self._device
        kernels = (
            priority_fusion.fuse(graph, device) if device.fuses_by_time else fusion.fuse(graph)
        )
        inner = {
            kernel.root: computations
            for kernel in kernels
            if (computations := self._inner_computations(kernel.root))
        }

        @functools.cache
        def inner_bytes(kernel: fusion.Kernel) -> int:
            if kernel.root in inner:
                return max(computation.peak.nbytes for computation in inner[kernel.root])
            return max(operations.scratch_bytes(node, device) for node in kernel.members)

        peaks = (
            (liveness.find_peak(graph, order, overwrites, inner_bytes, device), order)
            for order in schedules.tried_on(device, kernels)
        )
        peak, order = min(peaks, key=lambda pair: pair[0].nbytes)
        durations, overhead = [], 0.0
        for kernel in order:
            if (node := kernel.root) in inner:
                durations.append(
                    (node, _control_flow_seconds(node, inner[node], device, "seconds"))
                )
                overhead += _control_flow_seconds(node, inner[node], device, "overhead")
            else:
                durations.append((node, timing.kernel_seconds(kernel, device)))
                overhead += device.speeds.tiny_kernel
        return Computation(graph, peak, durations, inner, overhead)

    def _inner_computations(self, node: Node) -> list[Computation]:
        if node.op not in primitives.CONTROL_FLOW:
            return []
        eqn = node.origin.eqn
        layout = compat.scan_layout(eqn) if node.op == "scan" else None
        key = layout, *map(id, walk.inner_jaxprs(eqn))
        if key not in self._computations:
            self._computations[key] = self._analyse(eqn)
        return self._computations[key]

    def _analyse(self, eqn: Equation) -> list[Computation]:
        if eqn.primitive.name == "cond":
            return [self.computation(lower(b, self._device), {}) for b in eqn.params["branches"]]
        loop = Loop.of(eqn)
        step = lower(loop.body, self._device) if loop.test else lower_scan_step(eqn, self._device)
        carries = step.inputs[loop.consts - loop.test_consts :][: loop.carries]
        tests = [self.computation(lower(loop.test, self._device), {})] if loop.test else []
        return [self.computation(step, dict(enumerate(carries))), *tests]


def _control_flow_seconds(
    node: Node, computations: list[Computation], device: Device, part: str
) -> float:
    seconds = [getattr(computation, part) for computation in computations]
    wait = 0 if node.op == "scan" else device.speeds.decision
    if node.op == "cond":
        return wait + (min if scopes.is_seldom_dear(node.origin.eqn) else max)(seconds)
    if device.gains_by_unrolling:  # a pass also launches a kernel that counts
        fusions, steps = computations[0].fusions, Loop.of(node.origin.eqn).unroll or math.inf
        wait += device.speeds.kernel * ((fusions + 1) / steps - fusions)
    return scopes.steps_of(node.origin.eqn) * (wait + sum(seconds))
