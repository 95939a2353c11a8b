"""Where in an axis a tile lies."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmem._src.compat import Array, Aval
from jaxmem._src.jaxprs import meshes


class Window(NamedTuple):
    """One tile of an axis. The axis has `units` equal parts, and the tile is `size` from `start`.

    Attributes:
      is_strided: whether its parts are spread evenly, so that each device has its share of them
        however the axis is sharded. `size` then divides `units`.
      mapped_axes: the mesh axes that a `vmap` around the tile has taken, and that its types lack.
    """

    start: Array
    size: int
    units: int
    is_strided: bool = False
    mapped_axes: meshes.MeshAxes = ()

    def extent(self, length: int) -> int:
        return self.size * (length // self.units)

    def aval_of(self, aval: Aval, axis: Any) -> Aval:
        """Returns the type of a tile of `aval`, or `aval` itself if `axis` is None or `SUMMED`."""
        if axis is None or axis < 0:
            return aval
        shape = *aval.shape[:axis], self.extent(aval.shape[axis]), *aval.shape[axis + 1 :]
        return aval.update(shape=shape, sharding=meshes.without(self.mapped_axes, aval.sharding))

    def once(self, x: Array) -> Array:
        """Returns `x` in the first tile and -0.0 in the others, so the tiles add up to `x`.

        Adding -0.0 leaves any number as it is.
        """
        return lax.select(jnp.equal(self.start, 0), x, jnp.full_like(x, -0.0))

    def position(self, local: Array, length: int) -> Array:
        """Converts an index into the tile to an index into the whole axis of this `length`."""
        part, stride = length // self.units, self.units // self.size if self.is_strided else 1
        skipped = local // part * part * (stride - 1) if stride > 1 else 0
        return local + self.start * part + skipped

    def local(self, position: Array, length: int) -> Array:
        """The inverse of `position`, for positions that lie in this tile."""
        part = length // self.units
        if not self.is_strided:
            return position - self.start * part
        return position // (part * self.units // self.size) * part + position % part

    def stack(self, x: Array, axis: int) -> Array:
        """Returns all the full-sized tiles of `x`, stacked along a new first axis."""
        count, extent = self.units // self.size, self.extent(x.shape[axis])
        if not self.is_strided:
            head = lax.slice_in_dim(x, 0, count * extent, axis=axis)
            return jnp.moveaxis(meshes.split_axis(head, axis, (count, extent), sharded=1), axis, 0)
        parts = meshes.split_axis(x, axis, (self.size, count, extent // self.size))
        return meshes.joined_axes(jnp.moveaxis(parts, axis + 1, 0), axis + 1, 2)

    def unstack(self, tiles: Array, axis: int) -> Array:
        if not self.is_strided:
            return meshes.joined_axes(jnp.moveaxis(tiles, 0, axis), axis, 2)
        parts = meshes.split_axis(tiles, axis + 1, (self.size, tiles.shape[axis + 1] // self.size))
        return meshes.joined_axes(jnp.moveaxis(parts, 0, axis + 1), axis, 3)

    def put(self, whole: Array, tile: Array, axis: Any) -> Array:
        """Writes a tile that is not strided into its place in `whole`."""
        start = self.position(0, whole.shape[axis])
        return lax.dynamic_update_slice_in_dim(
            whole, tile, start, axis, allow_negative_indices=False
        )

    def of(self, x: Array, axis: int) -> Array:
        if self.is_strided:
            return lax.dynamic_index_in_dim(self.stack(x, axis), self.start, keepdims=False)
        bounds = self.position(0, x.shape[axis]), self.extent(x.shape[axis])
        return lax.dynamic_slice_in_dim(x, *bounds, axis, allow_negative_indices=False)
