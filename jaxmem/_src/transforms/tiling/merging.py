"""Put together the results of a reduction whose axis has been cut into tiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src.compat import Aval, Equation
from jaxmem._src.program import avals
from jaxmem._src.transforms.maps import widened

# A result so far. For the extreme of floats, also how many elements reach it.
Partial = tuple[Any, ...]

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


def _counts_ties(merge: str, value: Any) -> bool:
    return merge in ("max", "min") and avals.is_inexact(value)


def partial(eqn: Equation, merge: str, result: Any, operand: Any) -> Partial:
    """Of one tile."""
    if not _counts_ties(merge, result):
        return (widened(result),)
    axes = eqn.params["axes"]
    return result, jnp.sum(operand == lax.expand_dims(result, axes), axes, jnp.float32)


def neutral(merge: str, aval: Aval) -> Partial:
    zero = jnp.zeros(aval.shape, aval.dtype)
    if _counts_ties(merge, aval):
        return zero + (-jnp.inf if merge == "max" else jnp.inf), zero.astype(jnp.float32)
    if merge in ("max", "min") and aval.dtype != bool:
        limits = jnp.iinfo(aval.dtype)
        return (jnp.full_like(zero, limits.min if merge == "max" else limits.max),)
    return (~zero if merge in ("and", "min") else widened(zero + 1 if merge == "prod" else zero),)


def merged(merge: str, a: Partial, b: Partial) -> Partial:
    operation = _OPERATIONS[merge]
    if len(a) == 1:
        return (operation(a[0], b[0]),)
    best = lax.stop_gradient(operation(a[0], b[0]))
    ties = [jnp.where(value == best, count, 0) for value, count in (a, b)]
    total = ties[0] + ties[1]
    return _extreme(
        operation, a[0], b[0], *((each / total).astype(best.dtype) for each in ties)
    ), total


def _extreme(operation: Callable[[Any, Any], Any], *args: Any) -> Any:
    """JAX shares the derivative equally among tied elements, not among tied tiles."""

    def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
        return extreme(*primals), primals[2] * tangents[0] + primals[3] * tangents[1]

    extreme = jax.custom_jvp(lambda a, b, *shares: operation(a, b))
    extreme.defjvp(rule)
    return extreme(*args)
