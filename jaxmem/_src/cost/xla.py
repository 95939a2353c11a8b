"""XLA's own figure for a program, from compiling it without running it."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, FlatFunction, Jaxpr
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.errors import JaxmemError
from jaxmem._src.jaxprs import avals, meshes, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, input_avals
from jaxmem._src.sizes import format_size

_MOST_TO_COMPILE = 2**60  # XLA counts bytes in 64 bits, and ends the process if they overflow


@dataclasses.dataclass(frozen=True)
class Confirmed:
    """XLA's figures for one call: the peak, and the temporaries in it."""

    peak_bytes: int
    temp_bytes: int


def obstacle(jaxpr: Jaxpr, needs: Estimate) -> str | None:
    """Why XLA cannot be asked about this program, or None if it can."""
    if needs.device.handle is None:
        return "there is no compiler for its device"
    if needs.peak_bytes > _MOST_TO_COMPILE:
        return f"{format_size(needs.peak_bytes)} is too much for XLA to count"
    if not walk.can_stand_alone(jaxpr):
        return (
            "it is part of the transformation that it is called in. Inspect it outside, or pass "
            "confirm=False"
        )
    return None


def confirm(
    jaxpr: Jaxpr,
    needs: Estimate,
    shardings: Sequence[jax.NamedSharding | None] = (),
    donated: Sequence[int] = (),
) -> Confirmed:
    """On one device. `shardings` are those of its first inputs, where they are known."""
    try:
        with jax.disable_jit(False), _standing_alone(jaxpr, shardings) as (fn, inputs):
            lowered = jax.jit(fn, donate_argnums=tuple(donated)).lower(*inputs)
            memory = lowered.compile(dict(needs.device.quick_compile_options)).memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        raise JaxmemError(f"XLA cannot compile this program: {error}") from error
    if memory is None:
        raise JaxmemError("This backend does not report a program's memory.")
    peak = (
        memory.temp_size_in_bytes
        + memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + (0 if compat.xla_counts_constants() else needs.constant_bytes)
    )
    return Confirmed(peak, memory.temp_size_in_bytes)


@contextlib.contextmanager
def _standing_alone(
    jaxpr: Jaxpr, shardings: Sequence[jax.NamedSharding | None]
) -> Iterator[tuple[FlatFunction, list[Array]]]:
    """What was traced for one device, under `shard_map` or `pmap`, only compiles under another."""
    mesh, inputs = jax.sharding.get_abstract_mesh(), input_avals(jaxpr)
    if not mesh.manual_axes:
        yield as_function(jaxpr), meshes.placed_inputs(jaxpr, shardings)
        return

    def typed_as(x: Array, aval: Aval) -> Any:
        x = compat.as_varying_as(x, aval)
        return jax.new_ref(x) if compat.is_ref(aval) else x

    def on_each_device(*args: Array) -> list[Array]:
        return [x[None] for x in evaluate(jaxpr, *map(typed_as, args, inputs))]

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        mapped = jax.shard_map(
            on_each_device,
            mesh=meshes.on_devices(mesh, (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)),
            in_specs=jax.P(),
            out_specs=jax.P(mesh.axis_names),
            check_vma=compat.checks_varying_axes(),
        )
        yield mapped, [*map(avals.as_shape, inputs)]


class Confirmer:
    """`confirm`, for a caller that traces the same program again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int], Confirmed] = {}

    def __call__(self, jaxpr: Jaxpr, needs: Estimate, *options: Sequence[Any]) -> Confirmed:
        key = hashlib.sha256(f"{jaxpr}{options}".encode()).digest(), needs.constant_bytes
        if key not in self._known:
            self._known[key] = confirm(jaxpr, needs, *options)
        return self._known[key]
