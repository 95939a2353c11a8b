"""The devices that a program is spread over."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, Jaxpr, Var
from jaxmem._src.jaxprs import avals, walk

MeshAxes = tuple[Hashable, ...]


def shardings_of(
    values: Sequence[Any], if_hidden: Sequence[Any] = ()
) -> list[NamedSharding | None]:
    """Returns the sharding of each value, or None if it is on one device or JAX does not tell."""
    return [*map(if_spread, compat.shardings_of(values, if_hidden))]


def if_spread(sharding: Any) -> NamedSharding | None:
    """Returns a sharding over several devices in one form, as `P("x")` is also `P("x", None)`."""
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.size > 1):
        return None
    spec = _entries(sharding.spec)
    while spec and spec[-1] is None:
        spec.pop()
    return sharding.update(spec=sharding.spec.update(partitions=spec))


def on_mesh_of(x: Array, other: Array) -> Array:
    """Returns `x` replicated over the mesh of `other`, if that is explicit and `x` has no mesh.

    A constant's type has no mesh, and some primitives refuse it beside an operand that has one.
    """
    mesh = jax.typeof(other).sharding.mesh
    if mesh.empty:  # the next operation on `other` would put it on the current one
        mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.explicit_axes and jax.typeof(x).sharding.mesh.empty):
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, jax.P()))


def are_on_one(variables: Sequence[Var]) -> bool:
    """Whether all whose types have a mesh have the same, with the same kinds of axis."""
    own = (var.aval.sharding.mesh for var in variables if hasattr(var.aval, "sharding"))
    return len({mesh for mesh in own if not mesh.empty}) <= 1


def whole_along(x: Array, axis: int) -> Array:
    """Returns `x`, resharded so that each device has all of `axis` if it was explicitly sharded."""
    sharding = jax.typeof(x).sharding
    if not sharding.spec[axis]:
        return x
    spec = jax.P(*(None if d == axis else each for d, each in enumerate(sharding.spec)))
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, spec))


def axes_of(sharding: NamedSharding, axis: int | None = None) -> MeshAxes:
    """Returns the mesh axes that split one axis of an array, or any of its axes."""
    entries = _entries(sharding.spec)
    chosen = entries if axis is None else entries[axis : axis + 1]
    names = (name for entry in chosen for name in (entry if type(entry) is tuple else [entry]))
    return tuple(name for name in names if name in sharding.mesh.shape)


def _entries(spec: jax.P) -> list[Any]:
    return [*getattr(spec, "partitions", spec)]


def without(axes: Collection[Hashable], value: Any) -> Any:
    """Returns a sharding that does not use these mesh axes. Any other value is left as it is."""
    if not (isinstance(value, NamedSharding) and {*axes} & {*axes_of(value)}):
        return value
    entries = [
        tuple(name for name in own if name not in axes) or None if (own := axes_of(value, d)) else x
        for d, x in enumerate(_entries(value.spec))
    ]
    return value.update(spec=value.spec.update(partitions=entries))


def sharded_as(x: Array, aval: Aval) -> Array:
    """Returns `x`, resharded if its type is not split over the same explicit axes as `aval`."""
    is_alike = not getattr(aval, "shape", ()) or jax.typeof(x).sharding.spec == aval.sharding.spec
    return x if is_alike else jax.sharding.reshard(x, aval.sharding)


def split_axis(x: Array, axis: int, lengths: Sequence[int], sharded: int = 0) -> Array:
    """Reshapes one axis into several, of which that numbered `sharded` keeps its sharding."""
    own = _entries(jax.typeof(x).sharding.spec)[axis]
    return _regrouped(
        x, axis, 1, [(n, own if k == sharded else None) for k, n in enumerate(lengths)]
    )


def joined_axes(x: Array, axis: int, count: int) -> Array:
    """Reshapes `count` axes, of which at most one is sharded, into one."""
    own = next(filter(None, _entries(jax.typeof(x).sharding.spec)[axis : axis + count]), None)
    return _regrouped(x, axis, count, [(math.prod(x.shape[axis : axis + count]), own)])


def _regrouped(x: Array, axis: int, count: int, new: Sequence[tuple[int, Any]]) -> Array:
    sharding = jax.typeof(x).sharding
    old = [*zip(x.shape, _entries(sharding.spec), strict=True)]
    shape, entries = zip(*old[:axis], *new, *old[axis + count :], strict=True)
    stated = sharding.update(spec=sharding.spec.update(partitions=entries))
    return lax.reshape(x, shape, out_sharding=stated if any(entries) else None)


def meshes_in(jaxpr: Jaxpr) -> list[Any]:
    """Returns the meshes of several devices that a jaxpr's inputs are on or its equations name."""
    named = [getattr(var.aval, "sharding", None) for var in (*jaxpr.invars, *jaxpr.constvars)]
    for eqn, _ in walk.equations(jaxpr):
        if eqn.primitive.name in ("shard_map", "sharding_constraint", "device_put", "jit"):
            keys = "mesh", "sharding", "devices", "in_shardings", "out_shardings"
            values = [eqn.params[key] for key in keys if key in eqn.params]
            named += [each for v in values for each in (v if isinstance(v, tuple) else [v])]
    meshes = (getattr(each, "mesh", each) for each in named)
    return [m for m in dict.fromkeys(meshes) if isinstance(m, Mesh | AbstractMesh) and m.size > 1]


def automatic_devices(jaxpr: Jaxpr, shardings: Sequence[NamedSharding | None] = ()) -> int:
    """Returns the number of devices over which the compiler may shard the jaxpr automatically."""
    found = *meshes_in(jaxpr), *(each.mesh for each in shardings if each)
    return max(
        (math.prod(mesh.shape[axis] for axis in mesh.auto_axes) for mesh in found), default=1
    )


def devices_of(jaxpr: Jaxpr) -> int:
    return max((mesh.size for mesh in meshes_in(jaxpr)), default=1)


def placed_inputs(jaxpr: Jaxpr, shardings: Sequence[NamedSharding | None]) -> list[Any]:
    """Returns abstract inputs to compile the jaxpr for, on real devices if there are enough."""
    real = [each.mesh for each in shardings if each] + meshes_in(jaxpr) + [compat.current_mesh()]

    def placed(aval: Aval, sharding: NamedSharding | None) -> Any:
        sharding = sharding or aval.sharding
        if sharding.mesh.empty:
            return aval
        if isinstance(mesh := sharding.mesh, AbstractMesh):
            known = (m for m in real if isinstance(m, Mesh) and m.abstract_mesh == mesh)
            sharding = sharding.update(mesh=next(known, None) or on_devices(mesh))
        return avals.as_shape(aval, sharding)

    padded = [*shardings, *[None] * (len(jaxpr.invars) - len(shardings))]
    return [placed(var.aval, each) for var, each in zip(jaxpr.invars, padded, strict=True)]


def are_abstract(inputs: Sequence[Any]) -> bool:
    """Whether `placed_inputs` has found no devices for some of these."""
    placed = (x.sharding for x in inputs if isinstance(x, jax.ShapeDtypeStruct) and x.sharding)
    return any(isinstance(sharding.mesh, AbstractMesh) for sharding in placed)


def on_devices(mesh: AbstractMesh, axis_types: Any = None) -> Mesh | AbstractMesh:
    """Returns a mesh like this on JAX's first devices, or an abstract one if it is not theirs."""
    axes = mesh.axis_names, axis_types or mesh.axis_types
    if mesh.size > jax.device_count() or mesh.abstract_device is None:
        return mesh.update(axis_types=axes[1])
    return Mesh(np.reshape(jax.devices()[: mesh.size], mesh.axis_sizes), *axes)


def may_be_split(aval: Aval) -> bool:
    """Whether automatic axes may split an array of this type, which then does not show how."""
    mesh = aval.sharding.mesh if getattr(aval, "shape", ()) else None
    return bool(mesh and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes))


def automatic_shards(sharding: NamedSharding | None) -> int:
    """Returns the number of parts into which the sharding's automatic axes split an array."""
    if sharding is None:
        return 1
    mesh = sharding.mesh
    return math.prod(mesh.shape[name] for name in axes_of(sharding) if name in mesh.auto_axes)
