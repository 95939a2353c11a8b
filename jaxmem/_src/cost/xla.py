"""XLA's own figure for a program, from compiling it without running it."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxmem._src import compat
from jaxmem._src.compat import Array, Aval, FlatFunction, Jaxpr
from jaxmem._src.cost import cache, logs
from jaxmem._src.cost.device import jaxs_default
from jaxmem._src.cost.estimate import Estimate
from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import PerThread
from jaxmem._src.jaxprs import avals, fingerprints, meshes, walk
from jaxmem._src.jaxprs.evaluate import as_function, evaluate, input_avals
from jaxmem._src.sizes import format_size, parse_size

_MOST_TO_COMPILE = 2**50  # XLA ends the process if a count of bytes or of operations overflows
_STATED_NEED = re.compile(r"temporaries \((?P<temp>[\d.]+[KMGT])\)|Used (?P<peak>[\d.]+[KMGT]) of")

_asking = PerThread()

Shardings = Sequence[jax.NamedSharding | None]


@dataclasses.dataclass(frozen=True)
class Confirmed:
    """XLA's figures for one call: the peak, the temporaries in it, and what the host holds."""

    peak_bytes: int
    temp_bytes: int
    host_bytes: int = 0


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
    count = meshes.devices_of(jaxpr)
    if len(device.peers(count)) < count:
        return f'its mesh has {count} devices, and JAX has fewer. Name a card, as in device="h100"'
    is_spread = count > 1 or jax.sharding.get_abstract_mesh().manual_axes
    if is_spread and device.is_present and device.handle.client is not jaxs_default().client:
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
    compiler = device.name, device.compile_options, compat.version_of(device.handle)
    digest = fingerprints.portable(jaxpr, placement, compiler)
    if (key := (digest, device.handle)) not in _known:
        compute = functools.partial(_confirm, jaxpr, needs, shardings, donated)
        _known[key] = _saved(digest, compute) if device.card else compute()
    return _known[key]


def _saved(digest: str, compute: Callable[[], Confirmed]) -> Confirmed:
    """Keeps figures in JAX's persistent cache, which cannot hold a compile for an absent card."""
    with contextlib.suppress(TypeError):
        return Confirmed(*cache.load(name := f"figures-{digest}"))
    cache.save(name, dataclasses.astuple(figures := compute()))
    return figures


def _confirm(
    jaxpr: Jaxpr, needs: Estimate, shardings: Shardings, donated: Sequence[int]
) -> Confirmed:
    memory = memory_analysis(jaxpr, needs, shardings, donated)
    if memory is None:
        raise JaxmemError("This backend does not report a program's memory.")
    peak = (
        memory.temp_size_in_bytes
        + memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + (0 if compat.xla_counts_constants() else needs.constant_bytes)
    )
    on_host = (
        memory.host_temp_size_in_bytes
        + memory.host_argument_size_in_bytes
        + memory.host_output_size_in_bytes
        - memory.host_alias_size_in_bytes
    )
    return Confirmed(peak, memory.temp_size_in_bytes, on_host)


def memory_analysis(
    jaxpr: Jaxpr,
    needs: Estimate,
    shardings: Shardings,
    donated: Sequence[int],
    dump_to: str | None = None,
) -> Any:
    """Compiles the jaxpr for the device of `needs`, and returns XLA's account of its memory."""
    device = needs.device
    options = dict(device.compile_options) | ({"xla_dump_to": dump_to} if dump_to else {})
    assert device.handle is not None
    try:
        with (
            _asking.set_to(True),
            jax.disable_jit(False),
            _standing_alone(jaxpr, shardings) as (fn, inputs),
        ):
            traced = jax.jit(fn, donate_argnums=tuple(donated)).trace(*inputs)
            with jax.default_device(device.handle), logs.withheld():
                if device.is_present and not (dump_to or meshes.are_abstract(inputs)):
                    return traced.lower().compile(options).memory_analysis()
                with compat.lowering_for(device.handle):
                    lowered = traced.lower(lowering_platforms=(compat.platform_of(device.handle),))
                return compat.memory_analysis_on(device.peers, lowered, options)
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
