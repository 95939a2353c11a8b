"""Rows of a stacked array, which are only cut out if something needs them one by one."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src.compat import Array


class Lazy:
    """A value that is made into an `array` only if something needs one."""

    array: Array


@dataclasses.dataclass(eq=False)
class Row(Lazy):
    stack: Array
    index: int

    @functools.cached_property
    def array(self) -> Array:
        return lax.index_in_dim(self.stack, self.index, keepdims=False)


def array(value: Array | Lazy) -> Array:
    return value.array if isinstance(value, Lazy) else value


def stacked(values: Sequence[Array | Row], dtype: np.dtype) -> Array:
    """`jnp.stack(values)`, as one slice wherever they are rows of one array."""
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.extended)
    if not is_key and not any(isinstance(value, Row | jax.core.Tracer) for value in values):
        return np.stack([np.asarray(value, dtype) for value in values])
    pieces, start = [], 0
    while start < len(values):
        end = _end_of_run(values, start)
        first, last = values[start], values[end - 1]
        if end - start == 1:
            pieces.append(lax.expand_dims(array(first), [0]))
        else:
            low, high = sorted([first.index, last.index])
            stride = (high - low) // (end - start - 1)
            piece = lax.slice_in_dim(first.stack, low, high + 1, stride)
            pieces.append(piece if first.index < last.index else lax.rev(piece, [0]))
        start = end
    return jnp.concatenate(pieces)


def _end_of_run(values: Sequence[Array | Row], start: int) -> int:
    first, end = values[start], start + 1
    while isinstance(first, Row) and end < len(values):
        row = values[end]
        if not isinstance(row, Row) or row.stack is not first.stack or row.index == first.index:
            break
        if row.index - values[end - 1].index != values[start + 1].index - first.index:
            break
        end += 1
    return end
