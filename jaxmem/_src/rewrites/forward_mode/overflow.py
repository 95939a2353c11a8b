"""Tell whether forward mode has failed, and stop a program that has nothing to fall back on."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._src.autodiff import batching
from jaxmem._src.compat import Array, Arrays
from jaxmem._src.errors import JaxmemError

_MESSAGE = (
    "jaxmem took the gradient of {} in forward mode, since nothing else fits the budget, and it is "
    "not finite. Reverse mode might give a number. Raise the budget, or pass "
    'remedies=["forward-mode"] to get forward mode\'s result as it is.'
)


def is_not_finite(arrays: Arrays) -> Array:
    return jnp.stack([jnp.any(~jnp.isfinite(x)) for x in arrays]).any()


def anywhere(flag: Array) -> Array:
    """Whether `flag` is true for any element of a `vmap`, or on any device of a `shard_map`.

    The answer is not batched, because a `cond` on a batched flag would run both branches.
    """
    return batching.max_over_devices(batching.max_over_batch(flag.astype(jnp.int32))) > 0


def unless_failed(name: str, values: Arrays, jacobians: Arrays) -> list[Array]:
    """Returns `jacobians`. At run time it raises if they are not finite although `values` are."""

    def stop() -> None:
        raise JaxmemError(_MESSAGE.format(name))

    has_failed = is_not_finite(jacobians) & ~is_not_finite(values)
    zero = jnp.zeros((), jnp.int32)
    # The Jacobians depend on the callback's result, so that XLA does not drop it.
    zero = lax.cond(anywhere(has_failed), lambda: jax.pure_callback(stop, zero), lambda: zero)
    return [x + zero.astype(x.dtype) for x in jacobians]
