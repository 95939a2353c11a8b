"""Put together the results of a reduction whose axis has been cut into tiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff.precision import widened
from jaxmem._src.compat import Array, Aval, Equation, PyTree
from jaxmem._src.jaxprs import avals

_OPERATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


class Extreme(NamedTuple):
    """A maximum or a minimum so far, and how many elements tie for it.

    JAX divides the derivative equally among those. Merging by the values alone would divide it
    among the tied tiles.
    """

    value: Array
    ties: Array


def is_extreme(merge: str, aval: Aval) -> bool:
    return merge in ("max", "min") and avals.is_inexact(aval)


def neutral(merge: str, aval: Aval) -> PyTree:
    if merge == "last":
        return compat.zeros_like_aval(aval)
    zero = widened(compat.zeros_like_aval(aval))
    if is_extreme(merge, aval):
        return Extreme(jnp.full_like(zero, -jnp.inf if merge == "max" else jnp.inf), zero)
    if merge in ("max", "min") and aval.dtype != bool:
        return jnp.full_like(zero, jnp.iinfo(zero).min if merge == "max" else jnp.iinfo(zero).max)
    if merge == "sum" and avals.is_inexact(aval):
        return -zero  # -0.0 + x is x for any x, whereas 0.0 + -0.0 is 0.0
    return ~zero if merge in ("and", "min") else jnp.ones_like(zero) if merge == "prod" else zero


def ties_in(reduction: Equation, tile: Array, best: Array) -> Array:
    axes = reduction.params["axes"]
    count = lax.reduce_sum(
        lax.eq(tile, lax.expand_dims(best, axes)).astype(widened(best).dtype), axes
    )
    return jnp.maximum(count, 1)  # none may match, if XLA recomputes and rounds the tile anew


def merged(merge: str, so_far: PyTree, part: Array, ties: Array = None) -> PyTree:
    """Merges one tile's `part` into the result `so_far`.

    If `merge` is "last", every tile computes the whole result, and the latest is kept.
    """
    if isinstance(so_far, Extreme):
        return _merged_extremes(merge, so_far, Extreme(widened(part), ties))
    return part if merge == "last" else _OPERATIONS[merge](so_far, widened(part))


def across_devices(merge: str, parts: PyTree) -> Array:
    """Merges the devices' results, which lie along the first axis."""
    reduce = getattr(lax, f"reduce_{merge}")
    if not isinstance(parts, Extreme):
        return reduce(parts, [0])
    best = reduce(lax.stop_gradient(parts.value), [0])
    ties = jnp.where(parts.value == best[None], parts.ties, 0)
    return best - _weighted_slope(-parts.value, ties / ties.sum(0, keepdims=True)).sum(0)


def finished(partial: PyTree, aval: Aval) -> Array:
    value = partial.value if isinstance(partial, Extreme) else partial
    return value if value.dtype == aval.dtype else value.astype(aval.dtype)


def _merged_extremes(merge: str, *both: Extreme) -> Extreme:
    best = _OPERATIONS[merge](*(lax.stop_gradient(each.value) for each in both))
    ties = [jnp.where(each.value == best, each.ties, 0) for each in both]
    total = ties[0] + ties[1]
    # Each slope is zero, but carries the derivative of a tied value. We subtract the slope of the
    # negated value, because adding a zero would lose the sign of -0.0.
    slopes = (_weighted_slope(-each.value, n / total) for each, n in zip(both, ties, strict=True))
    return Extreme(best - next(slopes) - next(slopes), total)


@jax.custom_jvp
def _weighted_slope(x: Array, weight: Array) -> Array:
    """Returns zero, with the derivative of `x` times `weight`, even where `x` is infinite."""
    return lax.select(lax.eq(x, x), jnp.zeros_like(x), x)


_weighted_slope.defjvps(lambda tangent, _, x, weight: tangent * weight, None)
