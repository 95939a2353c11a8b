"""Split the peak into shares by XLA's own schedule and buffers, when the estimate is far off.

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
    """Returns a share for each temporary that is live at XLA's peak.

    Returns None if XLA's dump lacks the files that list its buffers.
    """
    eqns: list[Equation] = []
    numbered = _numbered(jaxpr, eqns, {})
    with tempfile.TemporaryDirectory(prefix="jaxmem-") as folder:
        xla.memory_analysis(numbered, needs, shardings, donated, dump_to=folder)
        live = buffers.at_peak(Path(folder))
    if live is None:
        return None
    finder = _Finder(eqns, estimate(numbered, needs.device, donated).main)
    return [*map(finder.share_of, live)]


def _numbered(jaxpr: Jaxpr, eqns: list[Equation], known: dict[int, Jaxpr]) -> Jaxpr:
    """Returns the jaxpr with each equation, at any depth, in a named scope that gives its number.

    The equations are appended to `eqns`, and an equation's number is its index there.
    """

    def number(eqn: Equation) -> Equation:
        eqn = with_jaxprs(eqn, lambda inner: _numbered(inner, eqns, known))
        names = eqn.source_info.name_stack.extend(_Number(f"#{len(eqns)}#"))
        eqns.append(eqn.replace(source_info=eqn.source_info.replace(name_stack=names)))
        return eqns[-1]

    if id(jaxpr) not in known:
        known[id(jaxpr)] = compat.with_equations(jaxpr, [*map(number, jaxpr.eqns)])
    return known[id(jaxpr)]


def _numbers(where: walk.Located) -> tuple[str, ...]:
    """Returns the numbers of an equation and of the calls around it, innermost first."""
    return tuple(mark for eqn in where.outwards() for mark in scopes.marks_of(eqn, _Number)[:1])


class _Finder:
    """Matches each of XLA's buffers to a value in the estimate's graphs, even a fused one."""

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
        """Returns the node that `op_name` leads to, and then the loops and branches around it."""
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
        """Returns the nodes of a computation, keyed by the numbers of their equations.

        Where one equation became several nodes, the last is kept, since it makes the result.
        """
        if id(computation) not in self._nodes:
            nodes = computation.graph.nodes
            self._nodes[id(computation)] = {_numbers(node.origin.where): node for node in nodes}
        return self._nodes[id(computation)]


def _aval_of(buffer: buffers.Buffer) -> Aval:
    name = re.sub(r"^[a-z]+", lambda kind: _KINDS.get(kind[0], kind[0]), buffer.type)
    return jax.core.ShapedArray(buffer.shape, jnp.dtype(getattr(jnp, name, jnp.uint8)))


def _is_like(aval: Aval, other: Aval) -> bool:
    """Whether the two have the same dtype and number of elements.

    Shapes are not compared, because XLA may have merged or reordered the axes of an array.
    """
    is_same_type = getattr(aval, "dtype", None) == other.dtype
    return is_same_type and avals.elements(aval) == avals.elements(other)
