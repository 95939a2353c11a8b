"""The shares of the peak by XLA's own schedule and buffers, for where the estimate is far off.

Each equation is given a number as a named scope, and the program is compiled again. XLA keeps those
scopes in the names of its instructions, which leads from each buffer back to its equation.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxmem._src import compat
from jaxmem._src.compat import Aval, Equation, Jaxpr
from jaxmem._src.cost import buffers, shares, xla
from jaxmem._src.cost.estimate import Computation, Estimate, estimate
from jaxmem._src.cost.graph import ZERO_FILL, Node, Origin, Value
from jaxmem._src.cost.shares import Share
from jaxmem._src.jaxprs import avals, scopes, walk
from jaxmem._src.jaxprs.evaluate import with_jaxprs

_NUMBER = re.compile(r"#(\d+)#")
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex", "pred": "bool_"}

_Place = tuple[Node, Computation, tuple[Node, ...]]  # a node, where it stands, and its trail


class _Number(str):
    """The scope that numbers an equation."""


def at_peak(
    jaxpr: Jaxpr, needs: Estimate, shardings: xla.Shardings, donated: Sequence[int]
) -> list[Share] | None:
    """None where XLA does not tell."""
    eqns: list[Equation] = []
    numbered = _numbered(jaxpr, eqns, {})
    with tempfile.TemporaryDirectory(prefix="jaxmem-") as folder:
        xla.compiled(numbered, needs, shardings, donated, dump_to=folder)
        live = buffers.at_peak(Path(folder))
    if live is None:
        return None
    finder = _Finder(eqns, estimate(numbered, needs.device, donated).main)
    return [*map(finder.share_of, live)]


def _numbered(jaxpr: Jaxpr, eqns: list[Equation], known: dict[int, Jaxpr]) -> Jaxpr:
    """Each equation's number is its place in `eqns`, to which it is added."""

    def number(eqn: Equation) -> Equation:
        eqn = with_jaxprs(eqn, lambda inner: _numbered(inner, eqns, known))
        names = eqn.source_info.name_stack.extend(_Number(f"#{len(eqns)}#"))
        eqns.append(eqn.replace(source_info=eqn.source_info.replace(name_stack=names)))
        return eqns[-1]

    if id(jaxpr) not in known:
        known[id(jaxpr)] = compat.with_equations(jaxpr, [*map(number, jaxpr.eqns)])
    return known[id(jaxpr)]


def _numbers(where: walk.Located) -> tuple[str, ...]:
    """Of an equation and of the calls around it, innermost first."""
    return tuple(mark for eqn in where.outwards() for mark in scopes.marks_of(eqn, _Number)[:1])


class _Finder:
    """Finds each buffer among the values of the estimate's graphs, stored there or not."""

    def __init__(self, eqns: list[Equation], main: Computation) -> None:
        self._eqns, self._main = eqns, main
        self._nodes: dict[int, dict[tuple[str, ...], Node]] = {}
        self._taken: set[tuple[Value, tuple[Node, ...]]] = set()

    def share_of(self, buffer: buffers.Buffer) -> Share:
        aval = _aval_of(buffer)
        places = [place for name in buffer.op_names for place in self._places(name)]
        # A loop's stack is written by an instruction in its body, so the loops come next.
        for node, computation, trail in places:
            for value in node.outputs:
                if _is_like(value.aval, aval) and (value, trail) not in self._taken:
                    self._taken.add((value, trail))
                    return shares.of_value(value, computation, trail, buffer.nbytes)
        if not places:
            return Share(buffer.nbytes, Value(aval, buffer.nbytes))
        node, _, trail = places[0]
        if node.op == "scan" and any(_is_like(value.aval, aval) for value in node.outputs):
            node = Node(ZERO_FILL, [], [], node.origin)
        else:
            node = Node("copy", node.inputs, [], node.origin)
        return Share(buffer.nbytes, Value(aval, buffer.nbytes, node), trail)

    def _places(self, op_name: str) -> list[_Place]:
        """The node of this name, and then the loops and branches around it."""
        return [*self._down_to(op_name.partition(";")[0])][::-1]

    def _down_to(self, op_name: str) -> Iterator[_Place]:
        computations, trail, where = [self._main], tuple[Node, ...](), None
        for number in _NUMBER.findall(op_name):
            where = walk.Located(self._eqns[int(number)], where)
            for computation in computations:
                node = self._nodes_of(computation).get(_numbers(where))
                if node is not None:
                    yield node, computation, trail
                    computations, trail = computation.inner.get(node, []), (*trail, node)
                    where = None
                    break
        if where and computations:  # the estimate has merged it with another, or made it a view
            backward = compat.is_backward(where.eqn.source_info.name_stack)
            yield Node("copy", [], [], Origin(where, backward)), computations[0], trail

    def _nodes_of(self, computation: Computation) -> dict[tuple[str, ...], Node]:
        """Of the nodes that serve one equation, the last has its result."""
        if id(computation) not in self._nodes:
            nodes = computation.graph.nodes
            self._nodes[id(computation)] = {_numbers(node.origin.where): node for node in nodes}
        return self._nodes[id(computation)]


def _aval_of(buffer: buffers.Buffer) -> Aval:
    name = re.sub(r"^[a-z]+", lambda kind: _KINDS.get(kind[0], kind[0]), buffer.type)
    return jax.core.ShapedArray(buffer.shape, jnp.dtype(getattr(jnp, name, jnp.uint8)))


def _is_like(aval: Aval, other: Aval) -> bool:
    """XLA may have merged the axes of an array, or put them in another order."""
    is_same_type = getattr(aval, "dtype", None) == other.dtype
    return is_same_type and avals.elements(aval) == avals.elements(other)
