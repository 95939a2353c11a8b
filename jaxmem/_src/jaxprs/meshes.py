"""The devices that a program is spread over."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, Jaxpr
from jaxmem._src.jaxprs import avals, walk


def sharding_of(value: Any) -> NamedSharding | None:
    """Returns the sharding of an array or `ShapeDtypeStruct` that is on several devices.

    Returns None if it is on one device, or is a tracer, whose devices are not known.
    """
    return (
        None if isinstance(value, jax.core.Tracer) else if_spread(getattr(value, "sharding", None))
    )


def if_spread(sharding: Any) -> NamedSharding | None:
    is_spread = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    return sharding if is_spread and sharding.mesh.size > 1 else None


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


def whole_along(x: Array, axis: int) -> Array:
    """Returns `x`, resharded so that each device has all of `axis` if it was explicitly sharded."""
    sharding = jax.typeof(x).sharding
    if not sharding.spec[axis]:
        return x
    spec = jax.P(*(None if d == axis else each for d, each in enumerate(sharding.spec)))
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, spec))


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


def automatic_devices(jaxpr: Jaxpr) -> int:
    """Returns the number of devices over which the compiler may shard the jaxpr automatically."""
    sizes = (np.prod([mesh.shape[axis] for axis in mesh.auto_axes]) for mesh in meshes_in(jaxpr))
    return int(max(sizes, default=1))


def placed_inputs(jaxpr: Jaxpr, shardings: Sequence[NamedSharding | None]) -> list[Any]:
    """Returns abstract inputs to compile the jaxpr for, with their shardings on real devices."""
    real = [each.mesh for each in shardings if each] + meshes_in(jaxpr) + [compat.current_mesh()]

    def placed(aval: Aval, sharding: NamedSharding | None) -> Any:
        if sharding is None and not (mesh := aval.sharding.mesh).empty:
            known = (m for m in real if isinstance(m, Mesh) and m.abstract_mesh == mesh)
            sharding = NamedSharding(next(known, None) or on_devices(mesh), aval.sharding.spec)
        return aval if sharding is None else avals.as_shape(aval, sharding)

    padded = [*shardings, *[None] * (len(jaxpr.invars) - len(shardings))]
    return [placed(var.aval, each) for var, each in zip(jaxpr.invars, padded, strict=True)]


def on_devices(mesh: AbstractMesh, axis_types: Any = None) -> Mesh:
    devices = np.reshape(jax.devices()[: mesh.size], mesh.axis_sizes)
    return Mesh(devices, mesh.axis_names, axis_types or mesh.axis_types)
