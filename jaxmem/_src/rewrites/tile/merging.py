"""Put together the results of a reduction whose axis has been cut into tiles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Atom, Aval, Equation, Jaxpr
from jaxmem._src.jaxprs import avals
from jaxmem._src.jaxprs.dependence import perturbed_variables
from jaxmem._src.jaxprs.evaluate import bind, evaluate, input_avals, retrace
from jaxmem._src.jaxprs.walk import variables
from jaxmem._src.rewrites.maps.batches import widened

_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": lambda a, b: lax.stop_gradient(jnp.maximum(a, b)),  # see `with_extremes_as_sums`
    "min": lambda a, b: lax.stop_gradient(jnp.minimum(a, b)),
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


def neutral(merge: str, aval: Aval) -> Array:
    if merge == "last":
        return compat.zeros_like_aval(aval)
    zero = widened(compat.zeros_like_aval(aval))
    if merge in ("max", "min") and aval.dtype != bool:
        is_float = avals.is_inexact(aval)
        low, high = (-jnp.inf, jnp.inf) if is_float else (jnp.iinfo(zero).min, jnp.iinfo(zero).max)
        return jnp.full_like(zero, low if merge == "max" else high)
    if merge == "sum" and avals.is_inexact(aval):
        return -zero  # to which even -0.0 can be added
    return ~zero if merge in ("and", "min") else jnp.ones_like(zero) if merge == "prod" else zero


def merged(merge: str, so_far: Array, part: Array) -> Array:
    """With "last", every tile gives the whole result."""
    return part if merge == "last" else _OPERATIONS[merge](so_far, widened(part))


def with_extremes_as_sums(jaxpr: Jaxpr, is_large: Callable[[Atom], bool]) -> Jaxpr:
    """Give each large maximum or minimum its derivative through a sum, which tiles can share.

    JAX divides that derivative equally among the tied elements. A maximum of the tiles' maxima
    would divide it among the tied tiles.
    """
    has_tangent = perturbed_variables(jaxpr, range(len(jaxpr.invars)))
    reached, targets = {*variables(jaxpr.outvars)}, set()
    for eqn in reversed(jaxpr.eqns):
        has_cotangent = any(var in reached and avals.is_inexact(var.aval) for var in eqn.outvars)
        if (eqn.effects or has_cotangent) and eqn.primitive.name != "stop_gradient":
            reached.update(variables(eqn.invars))
            is_extreme = eqn.primitive.name in ("reduce_max", "reduce_min")
            if is_extreme and eqn.outvars[0] in has_tangent and is_large(eqn.invars[0]):
                targets.add(id(eqn))

    def apply(eqn: Equation, *args: Array) -> Arrays:
        if id(eqn) not in targets:
            return bind(eqn, *args)
        (x,), axes = args, eqn.params["axes"]
        (best,) = bind(eqn, lax.stop_gradient(x))
        is_tied = lax.eq(x, lax.expand_dims(best, axes))
        slope = lax.reduce_sum(lax.select(is_tied, _only_slope(-x), jnp.zeros_like(x)), axes)
        # Adding a zero would lose the sign of -0.0.
        return [best - slope / lax.reduce_sum(is_tied.astype(x.dtype), axes)]

    if not targets:
        return jaxpr
    return retrace(lambda *args: evaluate(jaxpr, *args, apply=apply), input_avals(jaxpr))


@jax.custom_jvp
def _only_slope(x: Array) -> Array:
    """Zero, with the derivative of `x`. `x - stop_gradient(x)` would be NaN at infinity."""
    return lax.select(lax.eq(x, x), jnp.zeros_like(x), x)


_only_slope.defjvp(lambda primals, tangents: (_only_slope(*primals), tangents[0]))
