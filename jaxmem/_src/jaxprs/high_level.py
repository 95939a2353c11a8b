"""Expand the high-level primitives that JAX uses for `searchsorted`, `custom_root` and others."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation, FlatFunction, Jaxpr, Pushed
from jaxmem._src.jaxprs import rules
from jaxmem._src.jaxprs.evaluate import bind, retrace

ROOT_FINDING = "CustomRoot", "_RootLinearMap"
ELEMENTWISE: dict[str | None, FlatFunction] = {
    "Ldexp": lambda x, exponent: [jnp.ldexp(x, exponent)],
    "Frexp": jnp.frexp,
}


def expansion(eqn: Equation) -> Jaxpr | None:
    """Returns the jaxpr that a high-level primitive, or lineax's solve, expands to for XLA.

    Returns None for any other equation, and for one with effects or with operands that vary over
    the axes of a `shard_map`.
    """
    if compat.is_lineaxs_solve(eqn):
        expand = functools.partial(eqn.primitive.impl, **eqn.params)
    elif compat.high_level_name(eqn):
        expand = functools.partial(compat.expand, eqn)
    else:
        return None
    types = [atom.aval for atom in eqn.invars]
    if eqn.effects or any(map(compat.varying_axes, types)):
        return None
    with eqn.ctx.manager, compat.naming_manual_axes():
        return retrace(expand, types)


def as_call(eqn: Equation) -> Equation:
    """Returns a high-level equation as an ordinary call with the same results and derivatives.

    Returns `eqn` itself if there is no such call.
    """
    name = compat.high_level_name(eqn)
    if name not in ("SearchSorted", *ROOT_FINDING) or not (body := expansion(eqn)):
        return eqn

    def expanded(*args: Array) -> Arrays:
        return compat.expand(eqn, *(lax.stop_gradient(args) if name == "SearchSorted" else args))

    def jvp(primals: Arrays, tangents: Arrays) -> Pushed:
        whole = retrace(functools.partial(bind, eqn), types)
        given = {i: tangents[i] for i in rules.perturbed_among(tangents)}
        return rules.with_zeros(*rules.jvp_with_zeros(whole, primals, given))

    types, with_rule = [var.aval for var in body.invars], jax.custom_jvp(expanded)
    with_rule.defjvp(jvp, symbolic_zeros=True)
    with eqn.ctx.manager:
        (call,) = retrace(with_rule if name == "CustomRoot" else jax.jit(expanded), types).eqns
    is_alike = len(call.invars) == len(eqn.invars) and len(call.outvars) == len(eqn.outvars)
    return eqn.replace(primitive=call.primitive, params=call.params) if is_alike else eqn
