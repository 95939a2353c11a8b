"""Find the masks and other patterns that cost next to nothing to make again, a tile at a time."""

from collections.abc import Callable, Sequence

from jaxmem._src.compat import Atom, Equation, Jaxpr, Var
from jaxmem._src.jaxprs import avals, primitives, walk
from jaxmem._src.jaxprs.selections import compared_with_own_elements
from jaxmem._src.rewrites.inside import constants_of, with_makers_inside

_CHEAP = primitives.ARITHMETIC | primitives.FILLERS | primitives.names("reshape squeeze transpose")
_SPREAD = 16  # a pattern has at least this many times the elements of each array it is made from


def patterns(eqns: Sequence[Equation]) -> set[Var]:
    """Returns the arrays that cheap operations make from far smaller ones, or from nothing."""
    found, stored = set[Var](), compared_with_own_elements(eqns)
    for eqn in eqns:
        if eqn.primitive.name in _CHEAP and (size := avals.elements(eqn.outvars[0].aval)) > 1:
            others = (var for var in walk.variables(eqn.invars) if var not in found)
            if eqn.outvars[0] not in stored and all(
                _SPREAD * avals.elements(var.aval) <= size for var in others
            ):
                found.add(eqn.outvars[0])
    return found


def inside_scans(jaxpr: Jaxpr, is_large: Callable[[Atom], bool]) -> Jaxpr:
    """Returns straight-line code in which each scan makes the large patterns that it reads.

    JAX hoists them out when it differentiates the scan, and they would then be held whole.
    """
    cheap = patterns(jaxpr.eqns)
    makers = [eqn for eqn in jaxpr.eqns if cheap.intersection(eqn.outvars)]

    scans = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan")
    read = {id(eqn): cheap.intersection(walk.variables(constants_of(eqn))) for eqn in scans}
    large = {key: masks for key, own in read.items() if (masks := [*filter(is_large, own)])}
    return with_makers_inside(
        jaxpr, {key: walk.live_equations(makers, own) for key, own in large.items()}
    )
