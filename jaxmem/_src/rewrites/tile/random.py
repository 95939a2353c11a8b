"""Compute one tile of a random draw, with the same bits as that part of the whole draw.

With partitionable threefry, JAX's default, each element is a hash of the key and of its own index.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Equation
from jaxmem._src.rewrites.tile.window import Window

_Index = tuple[Array, Array]  # a 64-bit index, as its high and its low half


def tile_of_bits(eqn: Equation, axis: Any, window: Window, keys: Array) -> Array:
    whole, first = eqn.outvars[0].aval, keys.ndim
    shape = window.aval_of(whole, axis).shape
    high = low = jnp.zeros((), np.uint32)
    for d in range(first, whole.ndim):
        along = lax.iota(np.int32, shape[d])
        along = (window.position(along, whole.shape[d]) if d == axis else along).astype(np.uint32)
        parts = _times(along, math.prod(whole.shape[d + 1 :]))
        more_high, more_low = (lax.broadcast_in_dim(part, shape, (d,)) for part in parts)
        low = low + more_low
        if math.prod(whole.shape[first:]) > 2**32:
            high = high + more_high + (low < more_low).astype(np.uint32)
    data = jax.random.key_data(keys)
    halves = (lax.broadcast_in_dim(data[..., i], shape, range(first)) for i in (0, 1))
    if window.mapped_axes:  # on a CPU, JAX cannot lower it unless all operands are sharded alike
        halves, high = (half | (low & 0) for half in halves), high | (low & 0)
    one, other = compat.threefry2x32(*halves, jnp.broadcast_to(high, shape), low)
    if eqn.params["bit_width"] == 64:
        return one.astype(whole.dtype) << np.uint64(32) | other.astype(whole.dtype)
    return (one ^ other).astype(whole.dtype)


def _times(x: Array, factor: int) -> _Index:
    """Returns `x * factor` in 64 bits. JAX may lack 64-bit integers, so we use 16-bit pieces."""
    upper, lower = x >> 16, x & 0xFFFF
    f0, f1, f2 = (
        np.uint32(factor & 0xFFFF),
        np.uint32(factor >> 16 & 0xFFFF),
        np.uint32(factor >> 32),
    )
    middle = upper * f0 + (lower * f0 >> 16)
    carry = (middle & 0xFFFF) + lower * f1 >> 16
    return x * f2 + upper * f1 + (middle >> 16) + carry, x * np.uint32(factor & 0xFFFFFFFF)
