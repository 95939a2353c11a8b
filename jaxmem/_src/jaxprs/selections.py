"""Find the arrays that must not be computed twice, because their exact bits matter.

XLA may round an array differently each time that it computes it. So in `x == x.max()`, which is
also how JAX differentiates a maximum, no element of a recomputed `x` may equal the first maximum.
"""

from collections.abc import Sequence

from jaxmem._src.compat import Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.dependence import perturbed_variables

_SELECTING = primitives.names("""
    reduce_max reduce_min top_k approx_top_k sort cummax cummin reduce_window_max reduce_window_min
""")
_COMPARING = primitives.names("eq ne ge gt le lt")
_MOVING = primitives.VIEWS | primitives.names("""
    broadcast_in_dim transpose convert_element_type slice dynamic_slice gather rev
""")


def compared_with_own_elements(eqns: Sequence[Equation]) -> set[Var]:
    """The floating arrays that are compared with elements that were selected from them."""
    sources: dict[Var, Var] = {}  # the array whose elements each variable holds
    selected: set[Var] = set()
    found: set[Var] = set()

    def source_of(var: Var) -> Var:
        return sources.get(var, var)

    for eqn in eqns:
        name, operands = eqn.primitive.name, walk.variables(eqn.invars)
        if (name in _SELECTING or name in _MOVING) and walk.variables(eqn.invars[:1]):
            sources[eqn.outvars[0]] = source_of(operands[0])
            if name in _SELECTING or operands[0] in selected:
                selected.add(eqn.outvars[0])
        elif name in _COMPARING and len(operands) == 2 and selected.intersection(operands):
            first, second = map(source_of, operands)
            if first is second and avals.is_inexact(first.aval):
                found.add(first)
        elif name in primitives.CONTROL_FLOW:  # its body may compare them
            chosen = {source_of(var) for var in operands if var in selected}
            others = {source_of(var) for var in operands if var not in selected}
            found |= {var for var in chosen & others if avals.is_inexact(var.aval)}
    return found


def under_differentiated_extremes(jaxpr: Jaxpr) -> set[Var]:
    """Returns the arrays whose maximum or minimum will be differentiated.

    JAX's derivative compares each of them with that extreme, as in `x == x.max()`.
    """
    has_tangent = perturbed_variables(jaxpr, range(len(jaxpr.invars)))
    reached, found = {*walk.variables(jaxpr.outvars)}, set()
    for eqn in reversed(jaxpr.eqns):
        has_cotangent = any(var in reached and avals.is_inexact(var.aval) for var in eqn.outvars)
        if (eqn.effects or has_cotangent) and eqn.primitive.name != "stop_gradient":
            reached.update(walk.variables(eqn.invars))
            if eqn.primitive.name in ("reduce_max", "reduce_min") and eqn.outvars[0] in has_tangent:
                found.update(walk.variables(eqn.invars[:1]))
    return found
