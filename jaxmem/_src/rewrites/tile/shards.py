"""Find how a region's axis is split between devices, so that each can tile its own rows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxmem._src.compat import Array, Var
from jaxmem._src.jaxprs import meshes, walk
from jaxmem._src.rewrites.tile import axes
from jaxmem._src.rewrites.tile.regions import Code, Region


class Shards(NamedTuple):
    """How a region's axis is split: into equal parts, on so many `devices`.

    Attributes:
      mesh, mesh_axes: given if each device is to add up its own tiles, so that a sum over the
        devices is taken only once. Otherwise each tile takes rows from all of them.
    """

    devices: int = 1
    mesh: AbstractMesh | None = None
    mesh_axes: meshes.MeshAxes = ()

    def placed(self, x: Array) -> Array:
        """Returns `x`, with one row of its first axis on each device."""
        assert self.mesh is not None
        if self.mesh_axes[0] in self.mesh.auto_axes:
            free = [jax.P.UNCONSTRAINED] * (x.ndim - 1)
            spec = jax.P(self.mesh_axes, *free)
            return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))
        return jax.sharding.reshard(x, self._explicit(jax.typeof(x).sharding.spec[1:]))

    def copied(self, x: Array) -> Array:
        """Returns `x` with a new first axis, so that each device has its own part of a gradient."""
        assert self.mesh is not None
        if self.mesh_axes[0] in self.mesh.auto_axes:
            return self.placed(lax.broadcast(x, [self.devices]))
        return lax.broadcast(
            x, [self.devices], out_sharding=self._explicit(jax.typeof(x).sharding.spec)
        )

    def _explicit(self, others: Any) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, jax.P(self.mesh_axes, *others))


def of_region(
    region: Region, code: Code, known: Mapping[Var, NamedSharding | None], automatic_devices: int
) -> Shards:
    """`known` has the shardings of the code's inputs, which types do not show on automatic axes."""
    ways = {
        (sharding.mesh.abstract_mesh, names)
        for sharding, axis in _cut_shardings(region, code, known)
        if (names := meshes.axes_of(sharding, axis))
    }
    counts = [math.prod(mesh.shape[name] for name in names) for mesh, names in ways]
    if len(ways) == 1 and region.units % counts[0] == 0:
        ((mesh, names),) = ways
        is_of_one_kind = len({name in mesh.auto_axes for name in names}) == 1
        if is_of_one_kind and counts[0] > 1 and _can_sum_once(region, code, known, names):
            return Shards(counts[0], mesh, names)
    if any(name in mesh.explicit_axes for mesh, names in ways for name in names):
        return Shards(math.lcm(*counts))
    # Where nothing tells, the compiler may have split the axis over any of the automatic axes.
    return Shards(math.gcd(math.lcm(*counts) if ways else automatic_devices, region.units))


def _cut_shardings(
    region: Region, code: Code, known: Mapping[Var, NamedSharding | None]
) -> Iterator[tuple[NamedSharding, int]]:
    """Yields each sharding that is stated for an array of the region, and the axis that is cut."""
    yield from ((own, axis) for var, axis in code.sources(region) if (own := known.get(var)))
    for eqn, split in region.steps:
        for var, axis in axes.cut_axes(eqn, split):
            constraint = (
                eqn.params["sharding"] if eqn.primitive.name == "sharding_constraint" else None
            )
            yield constraint if isinstance(constraint, NamedSharding) else var.aval.sharding, axis


def _can_sum_once(
    region: Region, code: Code, known: Mapping[Var, NamedSharding | None], names: meshes.MeshAxes
) -> bool:
    """Whether the devices' results can be merged, and nothing else is split over its mesh axes.

    Weights that are, as under FSDP, would otherwise be whole on each device, with their gradients.
    """

    def uses_them(sharding: object) -> bool:
        return isinstance(sharding, NamedSharding) and bool({*names} & {*meshes.axes_of(sharding)})

    whole = [var for var, axis in region.inputs if axis is None and var.aval.shape]
    for var in whole:
        makers = walk.variables(code.made_by(var).invars) if var in code.place else ()
        whole += [each for each in makers if each.aval.shape and each not in whole]
    summed = (var for var, axis in region.outputs if axis is None or axis < 0)
    shardings = *map(known.get, whole), *(var.aval.sharding for var in (*whole, *summed))
    return not {*region.merges.values()} & {"last", "prod"} and not any(map(uses_them, shardings))
