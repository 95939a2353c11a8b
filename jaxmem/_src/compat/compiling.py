"""Compile for a card that is not here, and know what each version of XLA does."""

import contextlib
import inspect
import pathlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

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


def compile_only_gpu(target_config: str) -> jax.Device | None:
    """Returns a compile-only device for the GPU that XLA's `target_config` describes.

    Returns None if the CUDA plugin is missing or does not load.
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
        return None
    options = {"target_config": target_config, "topology": "1x1x1"}
    return topologies.get_topology_desc(platform="cuda", **options).devices[0]


def is_compile_only(device: jax.Device) -> bool:
    return isinstance(device.client, _jax.CompileOnlyPyClient)


_finding_backend = Hook(Private("interpreters.mlir:ModuleContext"), "get_backend")


_compiling = Hook(compiler, "compile_or_get_cached")


@contextlib.contextmanager
def compiling_for_figures() -> Iterator[None]:
    """Makes this thread compile without the persistent cache, for programs that are never run.

    A host callback then compiles for a device that is not there, to the same opaque call as on a
    real one. JAX would look for that device's backend, and try to hand it the Python function.
    """

    def uncached(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        names = "backend", "computation", "executable_devices", "compile_options"
        return compiler.backend_compile_and_load(*(given[name] for name in names), ())

    def own_backend(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        return context.backend or original(context, *args, **kwargs)

    with _finding_backend.around(own_backend), _compiling.around(uncached):
        yield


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
