"""The graph of operations that XLA is given, in which repeated work is merged."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, Equation
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import walk
from jaxmem._src.jaxprs.avals import nbytes

# The operation that makes a buffer of zeros, which XLA copies to start the outputs of each scan.
ZERO_FILL = "zero_fill"


class Origin(NamedTuple):
    """The equation that a node computes or serves."""

    where: walk.Located
    backward: bool | None  # None where no derivative says which pass it belongs to

    @property
    def eqn(self) -> Equation:
        return self.where.eqn


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    aval: Aval
    nbytes: int
    node: "Node | None" = None  # None for an input or a constant
    users: "list[Node]" = dataclasses.field(default_factory=list)
    is_output: bool = False
    scalar: Any = None  # a scalar constant's value: it is compiled in, and so takes no memory


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin

    @property
    def is_implied(self) -> bool:
        """Whether XLA adds this node, so that its operation is not its equation's primitive."""
        return self.op != self.origin.eqn.primitive.name


@dataclasses.dataclass
class Graph:
    inputs: list[Value]
    constants: dict[int, Value]  # by the id of the array
    nodes: list[Node]  # each after its operands
    outputs: list[Value]


class Builder:
    """Collects the nodes of one graph, and merges those that compute the same value."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._nodes: list[Node] = []
        self._constants: dict[int, Value] = {}
        self._scalars: dict[Hashable, Value] = {}
        self._merged: dict[Hashable, list[Value]] = {}

    def nbytes(self, aval: Aval) -> int:
        """Returns an array's bytes on the device: 0 on an accelerator if it is in host memory."""
        return 0 if self.device.is_accelerator and compat.is_on_host(aval) else nbytes(aval)

    def constant(self, array: Array, aval: Aval) -> Value:
        if isinstance(array, compat.HOST_VALUES) and not aval.shape:
            scalar = np.asarray(array).item()
            return self._scalars.setdefault((scalar, aval.dtype), Value(aval, 0, scalar=scalar))
        return self._constants.setdefault(id(array), Value(aval, nbytes(aval)))

    def add(
        self, op: str, args: list[Value], avals: Sequence[Aval], origin: Origin, details: Any = ()
    ) -> list[Value]:
        """Add a node, or find one with the same operands, shape and `details`.

        Nodes whose details are None or cannot be hashed are never merged.
        """
        key = op, details, getattr(avals[0], "shape", None) if avals else None, *args
        try:
            known = self._merged.get(key)
        except TypeError:
            known = details = None
        if known is not None:
            return known
        node = Node(op, args, [], origin)
        node.outputs = [Value(aval, self.nbytes(aval), node) for aval in avals]
        self._nodes.append(node)
        if details is not None:
            self._merged[key] = node.outputs
        return node.outputs

    def one(
        self, op: str, args: list[Value], aval: Aval, origin: Origin, details: Any = ()
    ) -> Value:
        return self.add(op, args, [aval], origin, details)[0]

    def finish(self, inputs: list[Value], outputs: list[Value]) -> Graph:
        """Returns the graph without its dead nodes, and with each value's `users` filled in."""
        for value in outputs:
            value.is_output = True
        needed = []
        for node in reversed(self._nodes):
            has_effects = node.origin.eqn.effects and not node.is_implied
            if has_effects or any(value.users or value.is_output for value in node.outputs):
                needed.append(node)
                for value in dict.fromkeys(node.inputs):
                    value.users.append(node)
        constants = {key: value for key, value in self._constants.items() if value.users}
        return Graph(inputs, constants, needed[::-1], outputs)
