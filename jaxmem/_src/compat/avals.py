"""The types of values: weak, on the host, a ref, or varying between devices."""

from collections.abc import Hashable

import jax

from jaxmem._src.compat.aliases import Array, Aval
from jaxmem._src.compat.private import ad_util, batching, config, core, lax_internal, state


def without_weak_type(aval: Aval) -> Aval:
    return aval.strip_weak_type()


def as_weak_as(value: Array, aval: Aval) -> Array:
    """`value`, weakly typed if and only if `aval` is."""
    if getattr(aval, "weak_type", None) in (None, getattr(jax.typeof(value), "weak_type", None)):
        return value
    return lax_internal._convert_element_type(value, aval.dtype, aval.weak_type)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, state.AbstractRef)


def is_on_host(aval: Aval) -> bool:
    return getattr(aval, "memory_space", None) is core.MemorySpace.Host


def row_aval(aval: Aval) -> Aval:
    return core.mapped_aval(aval.shape[0], 0, aval)


def zeros_like_aval(aval: Aval) -> Array:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):  # JAX would return a key's tangent
        return as_varying_as(jax.numpy.zeros(aval.shape, aval.dtype), aval)
    return ad_util.zeros_like_aval(aval)


def checks_varying_axes() -> bool:
    """Whether the `shard_map` that is being traced tracks which values differ between devices."""
    return bool(config._check_vma.value)


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


def as_varying_as(value: Array, aval: Aval) -> Array:
    """`value`, marked to differ between the devices of a `shard_map` wherever `aval` does."""
    missing = varying_axes(aval) - varying_axes(jax.typeof(value))
    return core.pvary(value, tuple(missing)) if missing else value


def vmapped_size(value: Array) -> int:
    """Returns the product of the sizes of the `vmap`s that directly batch `value`, or 1."""
    if not isinstance(value, batching.BatchTracer):
        return 1
    size = value.val.shape[value.batch_dim] if isinstance(value.batch_dim, int) else 1
    return size * vmapped_size(value.val)
