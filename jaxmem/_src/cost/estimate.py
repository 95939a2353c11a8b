"""What one call of a jitted program needs, worked out without compiling it."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping

from jaxmem._src import compat
from jaxmem._src.cost import fusion, liveness, primitives, timing
from jaxmem._src.cost.graph import Graph, Node, Value
from jaxmem._src.cost.lowering import lower, lower_scan_step
from jaxmem._src.jaxprs import walk


@dataclasses.dataclass
class Region:
    """A stretch of code that XLA schedules as one: the program, a loop's body or a branch."""

    graph: Graph
    peak: liveness.Peak
    durations: list[tuple[Node, float]]  # the predicted seconds of each kernel, in their order
    inner: "dict[Node, list[Region]]"  # of each loop and branch; a loop's body comes first

    @functools.cached_property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.durations)


@dataclasses.dataclass
class Estimate:
    main: Region
    constants: list[Value]
    donated_bytes: int

    @property
    def temp_bytes(self) -> int:
        return self.main.peak.nbytes

    @property
    def arguments(self) -> list[Value]:
        """Those that the program reads: `jax.jit` drops the others."""
        return [value for value in self.main.graph.inputs if value.users or value.is_output]

    @property
    def constant_bytes(self) -> int:
        return sum(value.nbytes for value in self.constants)

    @property
    def output_bytes(self) -> int:
        return sum(value.nbytes for value in self.main.graph.outputs) - self.donated_bytes

    @functools.cached_property
    def peak_bytes(self) -> int:
        inputs = sum(value.nbytes for value in self.arguments) + self.constant_bytes
        return inputs + self.output_bytes + self.temp_bytes

    @property
    def seconds(self) -> float:
        return self.main.seconds + timing.allocation_seconds(self.temp_bytes)

    @property
    def residual_bytes(self) -> int:
        """What the forward pass makes and the backward pass reads, before any fusion."""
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


def estimate(jaxpr: compat.Jaxpr, donated: Collection[int] = ()) -> Estimate:
    """The needs of a closed jaxpr, whose inputs at the indices `donated` may be overwritten."""
    graph = lower(compat.without_dead_code(jaxpr))
    overwrites = _pair_donations(graph, donated)
    analysis = _Analysis()
    main = analysis.region(graph, overwrites)
    donated_bytes = sum(value.nbytes for value in overwrites.values())
    return Estimate(main, list(analysis.constants.values()), donated_bytes)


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
    def __init__(self) -> None:
        self.constants: dict[int, Value] = {}
        self._regions: dict[Hashable, list[Region]] = {}

    def region(self, graph: Graph, overwrites: Mapping[int, Value]) -> Region:
        self.constants.update(graph.constants)
        order = liveness.schedule(fusion.fuse(graph))
        inner = {
            kernel.root: regions
            for kernel in order
            if (regions := self._inner_regions(kernel.root))
        }

        def inner_bytes(kernel: fusion.Kernel) -> int:
            if kernel.root in inner:
                return max(region.peak.nbytes for region in inner[kernel.root])
            return max(map(primitives.scratch_bytes, kernel.members))

        durations = [
            (kernel.root, _control_flow_seconds(kernel.root, inner[kernel.root]))
            if kernel.root in inner
            else (kernel.root, timing.kernel_seconds(kernel))
            for kernel in order
        ]
        peak = liveness.find_peak(graph, order, overwrites, inner_bytes)
        return Region(graph, peak, durations, inner)

    def _inner_regions(self, node: Node) -> list[Region]:
        if node.op not in ("scan", "while", "cond"):
            return []
        eqn = node.origin.eqn
        layout = compat.scan_layout(eqn) if node.op == "scan" else None
        key = layout, *map(id, walk.inner_jaxprs(eqn))
        if key not in self._regions:
            self._regions[key] = self._analyse(eqn)
        return self._regions[key]

    def _analyse(self, eqn: compat.Equation) -> list[Region]:
        if eqn.primitive.name == "cond":
            return [self.region(lower(branch), {}) for branch in eqn.params["branches"]]
        if eqn.primitive.name == "scan":
            step = lower_scan_step(eqn)
            consts, carries = compat.scan_layout(eqn)
            return [self.region(step, dict(enumerate(step.inputs[consts : consts + carries])))]
        step = lower(eqn.params["body_jaxpr"])
        return [
            self.region(step, dict(enumerate(step.inputs[eqn.params["body_nconsts"] :]))),
            self.region(lower(eqn.params["cond_jaxpr"]), {}),
        ]


def _control_flow_seconds(node: Node, regions: list[Region]) -> float:
    if node.op == "cond":
        return max(region.seconds for region in regions)
    return walk.steps_of(node.origin.eqn) * sum(region.seconds for region in regions)
