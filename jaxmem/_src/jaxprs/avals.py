"""The size and the name of an abstract value."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._src.compat import Array, Arrays, Aval, Equation, is_ref, row_aval

_SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def of(values: Arrays) -> list[Aval]:
    return [jax.typeof(value) for value in values]


def of_row(stack: Array) -> Aval:
    return row_aval(jax.typeof(stack))


def as_shape(aval: Aval, sharding: jax.NamedSharding | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def elements(aval: Aval) -> int:
    return math.prod(getattr(aval, "shape", ()))


def nbytes(aval: Aval) -> int:
    """Returns an array's bytes on one device: those of one shard, if its type is sharded."""
    dtype = getattr(aval, "dtype", None)  # a token has none
    if dtype is None:
        return 0
    sharding: Any = getattr(aval, "sharding", None)
    is_split = isinstance(sharding, jax.NamedSharding) and any(sharding.spec)
    return math.prod(sharding.shard_shape(aval.shape) if is_split else aval.shape) * dtype.itemsize


def is_inexact(value: Any) -> bool:
    """Whether a number, an array or an abstract value can have a derivative."""
    if isinstance(value, float | complex):
        return True
    dtype = getattr(value, "dtype", None)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.inexact)


def may_have_tangent(value: Any) -> bool:
    """Whether it is a traced array of floats, and so neither a constant nor a ref."""
    return isinstance(value, jax.core.Tracer) and is_inexact(value) and not is_ref(value.aval)


def is_at_hand(value: Any) -> bool:
    """Whether `value` is a JAX array of plain numbers, all of which this process can read."""
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and isinstance(value.dtype, np.dtype) and value.is_fully_addressable


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", bool), jax.dtypes.prng_key)


def is_narrow(value: Any) -> bool:
    """Whether an array or an abstract value holds floats of fewer than 32 bits."""
    return hasattr(value, "dtype") and is_inexact(value) and value.dtype.itemsize < 4


def real_numbers(value: Any) -> int:
    """Returns how many real numbers an inexact array holds. A complex element counts as two."""
    dtype = getattr(value, "dtype", type(value))
    return elements(value) * (2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1)


def bytes_made(eqn: Equation) -> int:
    return sum(nbytes(var.aval) for var in eqn.outvars)


def describe(aval: Aval, stacked: Sequence[int] = ()) -> str:
    """Returns the type as JAX prints it, with any `stacked` axes in front: "f32[2500,22000]"."""
    name = str(getattr(aval, "dtype", "token"))
    for long, short in _SHORT_NAMES.items():
        name = name.replace(long, short)
    shape = *stacked, *getattr(aval, "shape", ())
    return f"{name}[{','.join(map(str, shape))}]"
