"""An upper bound on a program's memory. It uses no model of XLA, so no compile has to check it."""

import math

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import avals, primitives, walk

# Beside those that JAX exports, these make no large arrays other than their results. Any other
# primitive may expand to code that its equation does not show, as a sparse product does.
_IN_PLAIN_SIGHT = (
    primitives.ELEMENTWISE
    | primitives.VIEWS
    | primitives.FILLERS
    | primitives.ADDITIVE
    | primitives.CALLS
    | primitives.FACTORISATIONS
    | primitives.OVER_THE_BATCH
    | primitives.names("""
        split unstack tile optimization_barrier platform_index lu_pivots_to_permutation
        debug_callback debug_print pure_callback io_callback psum_invariant
    """)
)


def all_bytes(jaxpr: Jaxpr) -> float:
    """Returns the bytes of all the jaxpr's arrays together, as if none were fused or freed.

    Returns infinity if an equation may expand to code whose arrays the jaxpr does not show.
    """

    def made_by(eqn: Equation) -> float:
        if not (eqn.primitive.name in _IN_PLAIN_SIGHT or compat.is_jaxs_own_primitive(eqn)):
            return math.inf
        solves = filter(None, eqn.params.get("jaxprs", ()))  # of a `custom_linear_solve`
        further_steps = walk.inner_jaxprs(eqn) * max(eqn.params.get("unroll", 1) - 1, 0)
        return avals.bytes_made(eqn) + sum(map(made, (*solves, *further_steps)))

    made = walk.Tally(made_by)  # type: ignore[arg-type]
    given = *(var.aval for var in jaxpr.invars), *avals.of(compat.arrays_in(jaxpr))
    return made(jaxpr) + sum(map(avals.nbytes, given))


def margin(device: Device) -> int:
    """Returns the factor by which to multiply `all_bytes` to get a safe bound on this device.

    XLA adds copies and scratch space, and widens 16-bit floats on a CPU. A TPU pads to 8 x 128.
    """
    return 4 if device.is_modelled else 1024
