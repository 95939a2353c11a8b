"""Compile for a card that is not here, and know what each version of XLA does."""

import contextlib
import inspect
import pathlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.experimental import topologies

from jaxmem._src.compat.private import (
    VERSION,
    Private,
    _jax,
    compiler,
    dispatch,
    monitoring,
    path,
    xla_bridge,
)
from jaxmem._src.hooks import Hook


def compile_only_gpus(target_config: str, count: int) -> list[jax.Device]:
    """Returns compile-only devices for the GPU that XLA's `target_config` describes.

    There are none if the CUDA plugin is missing or does not load.
    """
    jax.devices()  # this loads the plugins, each of which gives up if it finds no driver
    for name in "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12":
        if "cuda" not in xla_bridge._topology_factories and (plugin := sys.modules.get(name)):
            unchecked = Hook(plugin, "_check_cuda_versions").around(lambda *args, **kwargs: None)
            try:
                with unchecked:
                    plugin.initialize()
            except Exception as error:  # a plugin for another version of JAX fails here
                warnings.warn(
                    f"jaxmem: {name} does not load: {error}", RuntimeWarning, stacklevel=1
                )
    if "cuda" not in xla_bridge._topology_factories:
        return []
    options = {"target_config": target_config, "topology": f"1x1x{count}"}
    return [*topologies.get_topology_desc(platform="cuda", **options).devices]


def target_names_libraries() -> bool:
    """Whether the description of a GPU has fields for its name and for CUB's version."""
    return VERSION >= (0, 12)


def allocator_grows() -> bool:
    """Whether JAX's allocator grows to all of a GPU, if it is not given a share."""
    return VERSION >= (0, 12)


def is_compile_only(device: jax.Device) -> bool:
    return isinstance(device.client, _jax.CompileOnlyPyClient)


_finding_backend = Hook(Private("interpreters.mlir:ModuleContext"), "get_backend")


_compiling = Hook(compiler, "compile_or_get_cached")


class _Compiled(Exception):
    """Ends a compile before JAX checks the executable against the devices of its meshes."""


def lowering_for(device: jax.Device) -> contextlib.AbstractContextManager[None]:
    """Lets a host callback lower for a device that is not there, to the same opaque call.

    JAX would look for that device's backend, and try to hand it the Python function.
    """
    return _finding_backend.around(lambda *args, **kwargs: device.client)


def memory_analysis_on(
    devices: Callable[[int], Sequence[jax.Device]],
    lowered: jax.stages.Lowered,
    options: dict[str, Any],
) -> Any:
    """Compiles for `devices(count)`, whatever the program's meshes name, and uses no cache."""
    lowering: Any = lowered._lowering
    chosen = tuple(devices(lowering.compile_args["num_devices"]))
    lowering._device_list, lowering.compile_args["backend"] = None, chosen[0].client

    def uncached(original: Any, *args: Any, **kwargs: Any) -> NoReturn:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        names = "backend", "computation", "executable_devices", "compile_options"
        raise _Compiled(compiler.backend_compile_and_load(*(given[name] for name in names), ()))

    try:
        with _compiling.around(uncached):
            return lowered.compile(options, device_assignment=chosen).memory_analysis()
    except _Compiled as done:
        return done.args[0].get_compiled_memory_stats()


def cache_folder() -> pathlib.Path | None:
    """Returns the persistent compilation cache's folder or cloud bucket, or None if it is off."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"]
    return path.Path(folder) if is_on else None


def xla_counts_constants() -> bool:
    """Whether XLA's figures include closed-over constants. From JAX 0.12.2 they always do."""
    return bool(jax.config.values.get("jax_use_simplified_jaxpr_constants", True))


def cpu_keeps_checkpoint_barriers() -> bool:
    """Whether XLA's CPU backend keeps what `jax.checkpoint` recomputes apart from the original."""
    return VERSION >= (0, 11)


def has_every_widening_product() -> bool:
    """Whether XLA can multiply any bfloat16 matrices into float32. On CPU, 0.10 fails for some."""
    return VERSION >= (0, 12)


def erf_inv_scratch_copies() -> int:
    """Returns how many temporary arrays XLA stores for `erf_inv`, which normal draws use."""
    return 6 if VERSION >= (0, 12) else 0


def compile_events() -> tuple[str, ...]:
    """Returns the names of the `jax.monitoring` events for tracing, lowering and compiling."""
    return (
        dispatch.JAXPR_TRACE_EVENT,
        dispatch.JAXPR_TO_MLIR_MODULE_EVENT,
        dispatch.BACKEND_COMPILE_EVENT,
    )


def stop_listening(listener: Callable[..., None]) -> None:
    """Unregisters a listener for the event durations of `jax.monitoring`."""
    if hasattr(monitoring, "unregister_event_duration_listener"):
        monitoring.unregister_event_duration_listener(listener)
    else:
        monitoring._unregister_event_duration_listener_by_callback(listener)


def version_of(device: jax.Device | None) -> str | None:
    """Returns the version of the runtime that compiles for the device, such as CUDA's."""
    return device and device.client.platform_version


def platform_of(device: jax.Device) -> str:
    """Returns the name under which JAX lowers for the device, such as "cuda" and not "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version else "cuda"
