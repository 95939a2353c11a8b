"""The state of JAX's tracing, and ways to step into it."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jaxlib

from jaxmem._src.compat.aliases import (
    Equation,
    PyTree,
    Traceback,
)
from jaxmem._src.compat.private import (
    VERSION,
    Private,
    config,
    core,
    if_there,
    mesh,
    partial_eval,
    pjit,
)
from jaxmem._src.hooks import Hook

OPAQUE_PMAP = "xla_pmap" if VERSION < (0, 8) else None  # the name of its primitive


def is_tracing() -> bool:
    return not core.trace_state_clean()


def current_trace() -> Any:
    return core.trace_ctx.trace


def set_current_trace(trace: Any) -> AbstractContextManager[Any]:
    return core.set_current_trace(trace)


def is_eager() -> bool:
    """Whether operations are run at once, under any derivatives and `vmap`s that are under way."""
    trace = current_trace()
    while hasattr(trace, "parent_trace") and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = trace.parent_trace
    return isinstance(trace, core.EvalTrace)


def has_escaped(tracer: Any) -> bool:
    """Whether the trace that made this tracer has ended."""
    trace = current_trace()
    while trace is not None and trace is not tracer._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is None


def evaluating() -> AbstractContextManager[Any]:
    """Returns a context in which operations run eagerly, outside any current transformation."""
    return core.eval_context()


def value_if_known(x: Any) -> Any:
    """Returns an array's value, also under a derivative that is not compiled, or else None."""
    if isinstance(x, jax.core.Tracer):
        return x.to_concrete_value()
    return None if isinstance(x, jax.ShapeDtypeStruct) else x


def folds_constants() -> bool:
    """Whether this is inside `jax.ensure_compile_time_eval`."""
    return bool(config.eager_constant_folding.value)


def outer_axes() -> set[Hashable]:
    """The names of the `vmap`s and the `shard_map`s around what is being traced."""
    return set(core.get_axis_env().axis_sizes)


def naming_manual_axes() -> AbstractContextManager[Any]:
    """Lets code from the body of a `shard_map` be traced again outside it, with its collectives."""
    mesh = jax.sharding.get_abstract_mesh()
    return core.extend_axis_env_nd([(axis, mesh.shape[axis]) for axis in mesh.manual_axes])


def devices_of_old_pmap() -> int:
    """Returns the number of devices of the enclosing unnamed `pmap`s. From JAX 0.8 it is 1."""
    sizes = core.get_axis_env().axis_sizes.items() if OPAQUE_PMAP else ()
    return math.prod(size for name, size in sizes if type(name).__name__ == "_TempAxisName")


def current_mesh() -> Any:
    """Returns the concrete mesh that was given to `jax.set_mesh`, even under `jax.jit`."""
    return mesh.get_concrete_mesh()


def trace_settings() -> Hashable:
    """The flags and contexts that make `jax.jit` trace again when they change."""
    return config.trace_context()


_IDLE_FLAGS = re.compile("cache|log|traceback|explain|dump|pprint")


def settings_text() -> str:
    """JAX's versions, and all the flags and contexts that could change a trace or a compile."""
    flags = sorted(item for item in jax.config.values.items() if not _IDLE_FLAGS.search(item[0]))
    around = (
        jax.sharding.get_abstract_mesh(),
        current_mesh(),
        [*core.get_axis_env().axis_sizes.items()],
    )
    return repr((jax.__version__, jaxlib.__version__, os.environ.get("XLA_FLAGS"), flags, around))


_OPAQUE_FORMS = [
    getattr(config, flag)
    for flag in ("remat3", "scan3", "custom_vjp3", "custom_jvp3")
    if hasattr(config, flag)
]


def traces_opaquely() -> bool:
    """Whether a flag makes JAX hide checkpoints, scans or custom rules in high-level primitives."""
    return any(flag.value for flag in _OPAQUE_FORMS)


@contextlib.contextmanager
def tracing_openly() -> Iterator[None]:
    """Turns off the flags in `_OPAQUE_FORMS`, so that JAX traces to equations that we can read."""
    with contextlib.ExitStack() as stack:
        for flag in _OPAQUE_FORMS:
            if flag.value:
                stack.enter_context(flag(False))
        yield


_staging_jit = functools.cache(lambda: Hook(partial_eval.custom_staging_rules, pjit.jit_p))


@contextlib.contextmanager
def taking_compiler_options() -> Iterator[dict[str, Any]]:
    """Takes the `compiler_options` off each `jax.jit` that is traced, and yields a dict of them.

    JAX would otherwise raise, because only an outermost `jit` may have compiler options.
    """
    taken: dict[str, Any] = {}

    def stage(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
        taken.update(params["compiler_options_kvs"])
        return original(*args, **params | {"compiler_options_kvs": ()})

    with if_there(lambda: _staging_jit().around(stage)):
        yield taken


_adding_equation = Hook(Private("interpreters.partial_eval:JaxprStackFrame"), "add_eqn")


def observing_equations(observer: Callable[[Traceback], None]) -> AbstractContextManager[None]:
    """Call `observer` for each equation that this thread traces, however deeply nested.

    Nothing else can stop a trace that would take hours.
    """

    def add(original: Callable[..., None], frame: Any, eqn: Equation) -> None:
        original(frame, eqn)
        observer(eqn.source_info.traceback)

    return if_there(lambda: _adding_equation.around(add))


def leaves_of(tree: PyTree) -> list[Any]:
    """Returns the leaves, or [] if JAX cannot flatten the tree. JAX's own call raises later."""
    try:
        return jax.tree.leaves(tree)
    except (TypeError, ValueError):
        return []
