"""An upper bound on a program's memory. It uses no model of XLA, so no compile has to check it."""

import math

from jaxmem._src import compat
from jaxmem._src.compat import Equation, Jaxpr
from jaxmem._src.cost.device import Device
from jaxmem._src.jaxprs import avals, primitives, walk

# These expand to code that their equation does not show.
_HIDING_CODE = primitives.names("call_hi_primitive linear_solve linear_call jaxmem_tangent vprim")


def all_bytes(jaxpr: Jaxpr) -> float:
    """Returns the bytes of all the jaxpr's arrays together, as if none were fused or freed.

    Returns infinity if an equation expands to code whose arrays the jaxpr does not show.
    """

    def made_by(eqn: Equation) -> float:
        if eqn.primitive.name in _HIDING_CODE:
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
