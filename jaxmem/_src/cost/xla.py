"""XLA's own figure for a program, from compiling it without running it."""

import contextlib
import dataclasses
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, FlatFunction, Jaxpr
from jaxmem._src.cost import logs
from jaxmem._src.cost.device import jaxs_default
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import avals, fingerprints, meshes, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, input_avals
from jaxmem._src.sizes import format_size, parse_size

_MOST_TO_COMPILE = 2**60  # XLA counts bytes in 64 bits, and ends the process if they overflow
_STATED_NEED = re.compile(r"temporaries \((?P<temp>[\d.]+[KMGT])\)|Used (?P<peak>[\d.]+[KMGT]) of")

_asking = PerThread()

Shardings = Sequence[jax.NamedSharding | None]


@dataclasses.dataclass(frozen=True)
class Confirmed:
    """XLA's figures for one call: the peak, and the temporaries in it."""

    peak_bytes: int
    temp_bytes: int


_known: dict[Hashable, Confirmed] = {}


class OutOfMemory(JaxmemError):
    """XLA refuses to compile a program that is too large for its device, as it does on a TPU."""

    def __init__(self, message: str, needs: Estimate) -> None:
        super().__init__(message.strip().partition("\n")[0])
        self.confirmed = None
        if stated := _STATED_NEED.search(message):
            nbytes = parse_size(stated["temp"] or stated["peak"], lambda: 0)
            fixed = needs.peak_bytes - needs.temp_bytes
            peak = nbytes + fixed * bool(stated["temp"])
            self.confirmed = Confirmed(peak, max(peak - fixed, 0))


def is_being_asked() -> bool:
    """Whether what this thread compiles is only for its figures, and will not be run."""
    return bool(_asking.value)


def why_not_ask(jaxpr: Jaxpr, needs: Estimate) -> str | None:
    """Why XLA cannot be asked about this program, or None if it can."""
    device = needs.device
    if device.handle is None:
        return "XLA's CUDA plugin is not installed. On Linux, the extra jaxmem[cuda] brings it"
    if needs.peak_bytes > _MOST_TO_COMPILE:
        return f"{format_size(needs.peak_bytes)} is too much for XLA to count"
    if not walk.can_stand_alone(jaxpr):
        return (
            "it is part of the transformation that it is called in. Inspect it outside, or pass "
            "confirm=False"
        )
    is_spread = meshes.meshes_in(jaxpr) or jax.sharding.get_abstract_mesh().manual_axes
    if is_spread and device.handle.client is not jaxs_default().client:
        return "its mesh is made of other devices"
    return None


def confirm(
    jaxpr: Jaxpr, needs: Estimate, shardings: Shardings = (), donated: Sequence[int] = ()
) -> Confirmed:
    """Returns XLA's figures for one device. They are cached, so a program is compiled only once.

    Args:
      shardings: the shardings of the jaxpr's first inputs, with None where one is not known.
    """
    device, placement = needs.device, ([*shardings], [*donated], needs.constant_bytes)
    key = (
        fingerprints.portable(jaxpr, placement, device.name, device.compile_options),
        device.handle,
    )
    if key not in _known:
        _known[key] = _confirm(jaxpr, needs, shardings, donated)
    return _known[key]


def _confirm(
    jaxpr: Jaxpr, needs: Estimate, shardings: Shardings, donated: Sequence[int]
) -> Confirmed:
    memory = compiled(jaxpr, needs, shardings, donated).memory_analysis()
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


def compiled(
    jaxpr: Jaxpr,
    needs: Estimate,
    shardings: Shardings,
    donated: Sequence[int],
    dump_to: str | None = None,
) -> jax.stages.Compiled:
    """Compiles the jaxpr for the device of `needs`. The result is to be inspected, not run."""
    device = needs.device
    options = dict(device.compile_options) | ({"xla_dump_to": dump_to} if dump_to else {})
    is_usual = device.is_present and not dump_to
    try:
        with (
            _asking.set_to(True),
            jax.disable_jit(False),
            _standing_alone(jaxpr, shardings) as (fn, inputs),
        ):
            traced = jax.jit(fn, donate_argnums=tuple(donated)).trace(*inputs)
            with (
                jax.default_device(device.handle),
                contextlib.nullcontext() if is_usual else compat.compiling_for_figures(),
            ):
                lowered = traced.lower()
                with logs.withheld():
                    return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if device.is_accelerator and "RESOURCE_EXHAUSTED" in str(error):
            raise OutOfMemory(str(error), needs) from error
        raise JaxmemError(f"XLA cannot compile this program: {error}") from error


@contextlib.contextmanager
def _standing_alone(
    jaxpr: Jaxpr, shardings: Shardings
) -> Iterator[tuple[FlatFunction, list[Array]]]:
    """Yields a function that evaluates the jaxpr, and the abstract inputs to compile it for.

    A jaxpr that was traced under `shard_map` or `pmap` compiles only under a `shard_map`, so the
    function then wraps it in one.
    """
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
