"""Run a region as a checkpointed loop over its tiles."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmem._src import compat
from jaxmem._src.autodiff import precision
from jaxmem._src.autodiff.opaque import tie
from jaxmem._src.autodiff.recompute import checkpoint_in_loop
from jaxmem._src.compat import Array, Arrays, FlatFunction, Jaxpr, PyTree, Var
from jaxmem._src.jaxprs import avals, meshes
from jaxmem._src.jaxprs.evaluate import restricted, retrace
from jaxmem._src.rewrites.tile import merging
from jaxmem._src.rewrites.tile.calls import Splitter
from jaxmem._src.rewrites.tile.regions import Region
from jaxmem._src.rewrites.tile.shards import Shards
from jaxmem._src.rewrites.tile.window import Window


@dataclasses.dataclass(eq=False)
class TiledLoop:
    """The function of a region: a checkpointed scan over whole tiles, and then what is left.

    Attributes:
      size: how many of the region's units make a tile.
      shards: how its axis lies on the devices. `size` is a multiple of their number.
      has_tangent: the variables that will be differentiated. It is None if no derivative is taken.
      again: tiles a tile's jaxpr along a second axis, given its perturbed inputs.
    """

    region: Region
    size: int
    splitter: Splitter
    shards: Shards
    has_tangent: set[Var] | None
    again: Callable[[Jaxpr, list[int]], FlatFunction] | None

    def __post_init__(self) -> None:
        region, has_tangent = self.region, self.has_tangent or ()
        self._merges, self._tiled_again = region.merges, dict[int, FlatFunction]()
        self._perturbed = [i for i, var in enumerate(region.invars) if var in has_tangent]
        # Stacking would hold a result twice, unless the stack's layout is already the result's.
        self._in_place = {
            k: axis
            for k, (var, axis) in enumerate(region.outputs)
            if k not in self._merges
            and var not in has_tangent
            and self.shards.devices == 1
            and (axis or region.units % self.size)
            and not avals.is_key(var.aval)
        }

    def _window(self, start: Array, size: int) -> Window:
        is_strided = self.shards.devices > 1 and not self.shards.mesh
        return Window(start, size, self.region.units, is_strided, self.shards.mesh_axes)

    def _tile(self, size: int, cut: Sequence[bool], start: Array, *args: Array) -> list[Array]:
        """Computes one tile's outputs, followed by its counts of ties.

        `cut[i]` says whether input `i` is a tile already. If not, it is the whole array.
        """
        region, window = self.region, self._window(start, size)
        pairs = zip(region.inputs, cut, args, strict=True)
        tiles = {(var, axis if is_cut else None): x for (var, axis), is_cut, x in pairs}
        self.splitter.run(region.steps, tiles, window)
        return [*(tiles[key] for key in region.outputs), *region.ties(tiles, window).values()]

    def _step(self, size: int, cut: Sequence[bool], whole: Arrays) -> Any:
        """Returns the scan's body, which computes one tile.

        Its carry holds the results that are merged or written in place. It stacks the others.
        """
        merges, region = self._merges, self.region
        is_narrow = precision.has_narrow_floats(eqn for eqn, _ in region.steps)

        def one_tile(*args: Array) -> Arrays:
            args = tie(*args)
            tile: FlatFunction = functools.partial(self._tile, size, cut)
            if is_narrow:
                tile = precision.with_wide_sums(tile, [k for k in merges if merges[k] == "sum"])
            if self.again:
                tile = self._again(self.again, tile, size, args)
            return tile(*args)

        body: FlatFunction = one_tile
        if is_narrow and self.has_tangent is not None:
            shared = [i for i, (_, axis) in enumerate(region.inputs, 1) if axis is None]
            body = precision.on_batches(one_tile, [0, *whole], shared)

        def step(partials: dict[int, Array], row: PyTree) -> PyTree:
            start, rows = row
            results = body(start, *(rows.get(i, x) for i, x in enumerate(whole)))
            count = len(region.outputs)
            own = dict(enumerate(results[:count]))
            ties = dict(zip(self.region.extremes, results[count:], strict=True))
            merged = {
                k: merging.merged(how, partials[k], own.pop(k), ties.get(k))
                for k, how in merges.items()
            }
            window = self._window(start, size)
            merged |= {k: window.put(partials[k], own.pop(k), d) for k, d in self._in_place.items()}
            return merged, own

        return step

    def _again(
        self, again: Callable[..., FlatFunction], tile: FlatFunction, size: int, args: Arrays
    ) -> FlatFunction:
        """Returns the function `tile`, tiled along a second axis. Its first input is its start."""
        if size not in self._tiled_again:
            jaxpr = retrace(tile, avals.of(args))
            self._tiled_again[size] = again(jaxpr, [i + 1 for i in self._perturbed])
        return self._tiled_again[size]

    def __call__(self, *args: Array) -> list[Array]:
        results = self._on_each_device(args) if self.shards.mesh else self._loop(0, 1, args)
        return [merging.finished(results[k], var.aval) for k, var in enumerate(self.region.outvars)]

    def _on_each_device(self, args: Arrays) -> dict[int, Array]:
        """Maps the loop over the shards, and only then adds up their sums."""
        region, shards, count = self.region, self.shards, self.shards.devices

        def by_device(i: int, x: Array) -> Array:
            if (axis := region.inputs[i][1]) is None:
                return shards.copied(x)
            parts = meshes.split_axis(x, axis, (count, x.shape[axis] // count))
            return shards.placed(jnp.moveaxis(parts, axis, 0))

        own = [
            i for i, key in enumerate(region.inputs) if key[1] is not None or i in self._perturbed
        ]
        firsts = shards.placed(lax.iota(np.int32, count) * (region.units // count))
        loop = restricted(
            lambda first, *xs: self._loop(first, count, xs), [0, *args], [0, *(i + 1 for i in own)]
        )
        results = jax.vmap(loop)(firsts, *(by_device(i, args[i]) for i in own))

        def joined(k: int, parts: PyTree) -> Array:
            var, axis = region.outputs[k]
            if axis is None or k in self._merges:
                return merging.across_devices(self._merges[k], parts)
            whole = meshes.joined_axes(jnp.moveaxis(parts, 0, axis), axis, 2)
            return meshes.sharded_as(whole, var.aval)

        return {k: joined(k, parts) for k, parts in results.items()}

    def _loop(self, first: Array, parts: int, args: Arrays) -> dict[int, Array]:
        """Tiles one of so many `parts` of the axis, which begins at the unit `first`."""
        region, size, units = self.region, self.size // parts, self.region.units // parts
        count, rest = divmod(units, size)
        # Perturbed inputs go in as the scan's `xs`, whose gradients it stacks. If each step sliced
        # one, each step would add a whole array to its gradient.
        cut = [
            axis is not None and (i in self._perturbed or parts > 1)
            for i, (_, axis) in enumerate(region.inputs)
        ]
        axes: dict[int, Any] = {i: axis for i, (_, axis) in enumerate(region.inputs) if cut[i]}
        window = self._window(0, size)._replace(units=units)
        outputs = [var.aval for var in region.outvars]
        partials = {k: merging.neutral(how, outputs[k]) for k, how in self._merges.items()}
        partials |= {k: compat.zeros_like_aval(outputs[k]) for k in self._in_place}

        step = checkpoint_in_loop(self._step(size, cut, args))
        starts = lax.iota(np.int32, count) * (1 if window.is_strided else size)
        stacked = {i: window.stack(args[i], axis) for i, axis in axes.items()}
        partials, stacks = lax.scan(
            step, partials, (first + starts if parts > 1 else starts, stacked)
        )
        results = {k: window.unstack(stack, region.outputs[k][1]) for k, stack in stacks.items()}
        if rest:  # Padding it to a whole tile would put NaN into gradients.
            window = window._replace(start=count * size, size=rest)
            own = {i: window.of(args[i], axis) for i, axis in axes.items()}
            row = first + np.int32(window.start), own
            partials, last = jax.checkpoint(self._step(rest, cut, args))(partials, row)
            for k, whole in results.items():
                results[k] = jnp.concatenate([whole, last[k]], region.outputs[k][1])
        return results | partials
