"""Compute one tile of a primitive. Tiles keep their rank, so most parameters stay as they are."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Arrays, Equation
from jaxmem._src.jaxprs import high_level, primitives
from jaxmem._src.jaxprs.evaluate import bind
from jaxmem._src.jaxprs.splits import SUMMED, Split, index_axes
from jaxmem._src.rewrites.tile import random
from jaxmem._src.rewrites.tile.window import Window

# For each primitive, the parameter that holds a shape, and whether its axes are those of the
# operand and not of the result.
_SHAPES = {
    "broadcast_in_dim": ("shape", False),
    "iota": ("shape", False),
    "reshape": ("new_sizes", False),
    "slice": ("limit_indices", True),
    "dynamic_slice": ("slice_sizes", True),
    "gather": ("slice_sizes", True),
    "empty": ("shape", False),
}


def of_primitive(eqn: Equation, split: Split, window: Window, args: Arrays) -> list[Array]:
    name = eqn.primitive.name
    if name == "gather" and split.merge:
        return [_gather_from_tile(eqn, split.operands[0], window, *args)]
    if name == "scatter-add" and split.merge:  # only the first tile may count the array added to
        return bind(eqn, window.once(args[0]), *args[1:])
    if name in primitives.SCATTERS and split.operands[1:] == (None, None):
        return _scatter_into_tile(eqn, split.operands[0], window, *args)
    if name == "random_bits" and split.operands[0] is None:
        return [random.tile_of_bits(eqn, split.results[0], window, *args)]
    if elementwise := high_level.ELEMENTWISE.get(compat.high_level_name(eqn)):
        return [*elementwise(*args)]
    if name == "transpose" and split.results[0] != SUMMED and window.size == 1:
        return [_transposed_row(eqn, split, *args)]
    if name == "vprim":
        size = window.extent(eqn.params["__axis_size"])
        return bind(eqn.replace(params=eqn.params | {"__axis_size": size}), *args)
    if name == "empty2":
        return [compat.zeros_like_aval(window.aval_of(eqn.outvars[0].aval, split.results[0]))]
    if name not in _SHAPES:
        return bind(eqn, *args)

    parameter, is_operands = _SHAPES[name]
    axis, sizes = (split.operands if is_operands else split.results)[0], [*eqn.params[parameter]]
    if axis is None or (name == "gather" and split.operands[1] is not None):
        return bind(eqn, *args)
    length = sizes[axis]
    sizes[axis] = window.extent(length)
    if name == "iota" and axis == eqn.params["dimension"]:
        changes = {"shape": tuple(sizes), "dtype": jnp.dtype("int32")}
        (counted,) = bind(eqn.replace(params=eqn.params | changes))
        return [window.position(counted, length).astype(eqn.params["dtype"])]
    return bind(eqn.replace(params=eqn.params | {parameter: tuple(sizes)}), *args)


def _transposed_row(eqn: Equation, split: Split, tile: Array) -> Array:
    """XLA merges a transpose into a product only if it does not have an axis of length one."""
    gone: Any = split.operands[0]
    if tile.shape[gone] > 1:
        return bind(eqn, tile)[0]
    order = [d - (d > gone) for d in eqn.params["permutation"] if d != gone]
    row = lax.transpose(lax.squeeze(tile, [gone]), order)
    return lax.expand_dims(row, [eqn.params["permutation"].index(gone)])


def _gather_from_tile(
    eqn: Equation, axis: Any, window: Window, table: Array, indices: Array
) -> Array:
    """Gathers from one tile of the table, with zero for an index that lies in another tile.

    An index that is out of bounds belongs to the nearest tile.
    """
    length = eqn.invars[0].aval.shape[axis]
    column = eqn.params["dimension_numbers"].start_index_map.index(axis)
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    nearest = jnp.clip(wanted := indices[..., column], 0, length - 1)
    place = jnp.clip(window.local(nearest, length), 0, table.shape[axis] - 1)
    is_here = window.position(place, length) == nearest
    place = jnp.where(is_here, place + wanted - nearest, 0)
    local = indices.at[..., column].set(place.astype(indices.dtype))
    promises = {"unique_indices": False, "indices_are_sorted": False}
    (found,) = bind(eqn.replace(params=eqn.params | promises), table, local)
    is_here = lax.broadcast_in_dim(is_here, found.shape, index_axes(eqn))
    return lax.select(is_here, found, jnp.full_like(found, -0.0))


def _scatter_into_tile(eqn: Equation, axis: Any, window: Window, *args: Array) -> list[Array]:
    """Scatters into one tile. Indices of other tiles are moved out of bounds, and so dropped."""
    (tile, indices, updates), shape = args, eqn.invars[0].aval.shape
    targets = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        highest = np.array([shape[d] - _window_size(eqn, d) for d in targets], indices.dtype)
        indices = jnp.clip(indices, 0, jnp.broadcast_to(highest, indices.shape))
    wanted = indices[..., column := targets.index(axis)]
    place = jnp.clip(window.local(wanted, shape[axis]), 0, tile.shape[axis] - 1)
    place = jnp.where(window.position(place, shape[axis]) == wanted, place, tile.shape[axis])
    changes = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "indices_are_sorted": False}
    local = indices.at[..., column].set(place.astype(indices.dtype))
    return bind(eqn.replace(params=eqn.params | changes), tile, local, updates)


def _window_size(scatter: Equation, axis: int) -> int:
    numbers, (table, _, updates) = scatter.params["dimension_numbers"], scatter.invars
    gone = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    kept = [d for d in range(table.aval.ndim) if d not in gone]
    return updates.aval.shape[numbers.update_window_dims[kept.index(axis)]] if axis in kept else 1
