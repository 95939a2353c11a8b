"""Keep a loop's schedule the same across the batch of a `vmap`, whenever that is applied.

If each element of the batch had its own, every step would select over all the checkpoints.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Primitive


def max_over_batch(count: Array) -> Array:
    """Returns `count`, or under `vmap` its maximum over the batch axis."""
    return _batch_max.bind(count)[0]


def max_over_devices(count: Array, but: frozenset[Hashable] = frozenset()) -> Array:
    """Returns the maximum of `count` over the axes of a `shard_map`, except for those in `but`.

    The devices have to reverse a loop in step, because each step sums the gradient of the values
    that they share.
    """
    axes = compat.varying_axes(jax.typeof(count)) - but
    return lax.pmax(count, tuple(axes)) if axes else count


def true_unless_vmapped(flag: Array) -> Array:
    """Returns `flag` if a `vmap` maps it, and otherwise a constant True, which XLA folds away."""
    return _true.bind(flag)[0]


def where_rows(flags: Array, x: Array, y: Array) -> Array:
    """As `jnp.where`, but the axes of `flags` are the leading ones of `x`."""
    chosen = lax.broadcast_in_dim(flags, x.shape, range(flags.ndim))
    return lax.select(chosen, x, jnp.broadcast_to(y, x.shape))


_batch_max = compat.new_primitive(
    "jaxmem_batch_max",
    abstract_eval=lambda count: [count],
    expand=lambda count: [count],
    batched=lambda args, axes, axis: ([max_over_batch(jnp.max(args[0], initial=0))], [None]),
)
_true: Primitive = compat.new_primitive(
    "jaxmem_true",
    abstract_eval=lambda flag: [flag],
    expand=lambda flag: [jnp.ones_like(flag)],
    batched=lambda args, axes, axis: (_true.bind(*args) if axes[0] is None else args, axes),
)
