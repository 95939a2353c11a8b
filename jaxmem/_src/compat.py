"""Every private or version-dependent JAX name, behind helpers named for their meaning.

Tested with JAX 0.7.2, 0.10, 0.11 and 0.12. What differs between them:

- Before 0.9, a primitive takes its functions as operands, and a tracer finds its own aval.
- Before 0.8, `pmap` is a primitive of its own, and no `shard_map`.
- Before 0.10, an aval's varying axes are its `vma`, and a traceback goes on past its trace.
- `ClosedJaxpr` is a class of its own up to 0.10. Later, a `Jaxpr` carries its constants itself.
- `scan` has `num_consts` and `num_carry` up to 0.10, and `ft_in` from 0.11.
- From 0.12, `checkify`'s rules take a context, and those for dead code the live inputs.
- From 0.12, JAX passes closed-over constants to XLA as arguments, so that XLA counts them.
"""

import contextlib
import functools
import inspect
import itertools
import math
import os
import pathlib
import re
import sys
import uuid
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from traceback import walk_stack
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
from jax._src import (
    ad_util,
    api,
    checkify,
    compiler,
    config,
    core,
    debugging,
    dispatch,
    literals,
    mesh,
    monitoring,
    path,
    pjit,
    sharding_impls,
    source_info_util,
    util,
    xla_bridge,
)
from jax._src.interpreters import ad, batching, mlir, partial_eval, pxla
from jax._src.lax import lax as lax_internal
from jax._src.lib import _jax
from jax._src.state import AbstractRef, RefEffect
from jax.experimental import topologies
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr

from jaxmem._src.errors import JaxmemError
from jaxmem._src.hooks import Hook

# JAX's classes for these differ between versions, so they are named for the reader alone.
Jaxpr = Any  # open or closed: both have `constvars`, `invars`, `eqns`, `outvars` and `effects`
Equation = Any
Var = Any
Atom = Any  # a variable or a literal
Aval = Any
Traceback = Any
Array = Any  # what a variable holds: an array, a tracer, or one of NumPy's or Python's numbers
PyTree = Any
Indices = tuple[int, ...]  # of inputs or outputs
Arrays = Sequence[Array]
Cotangents = dict[int, Array]  # by the index of their output; a symbolic zero is left out
Pushed = tuple[Arrays, Arrays]  # what a JVP rule returns: the outputs and their tangents
BatchAxes = Sequence[Any]  # of each operand: an int, or None if it is not mapped
Batched = tuple[Arrays, BatchAxes]  # what a batching rule returns
CompilerOptions = tuple[tuple[str, Any], ...]  # as given to `jax.jit`
FlatFunction = Callable[..., Arrays]  # from a jaxpr's inputs to its outputs

_JAXPR_TYPES = (core.Jaxpr, ClosedJaxpr)
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
VERSION: tuple[int, ...] = jax.__version_info__[:2]
OPAQUE_PMAP = "xla_pmap" if VERSION < (0, 8) else None  # the name of its primitive
_KEEPS_OUTER_FRAMES = VERSION < (0, 10)


# Tracing, lowering and compiling, as `jax.monitoring` names them.
COMPILE_EVENTS = (
    dispatch.JAXPR_TRACE_EVENT,
    dispatch.JAXPR_TO_MLIR_MODULE_EVENT,
    dispatch.BACKEND_COMPILE_EVENT,
)


enable_x64 = config.enable_x64
set_current_trace = core.set_current_trace

# What a literal or a constant on the host can be. JAX's own class was no `np.ndarray` at first.
_LITERAL_ARRAY = getattr(literals, "TypedNdArray", None) or vars(literals)["LiteralArray"]
HOST_VALUES = int, float, complex, np.generic, np.ndarray, _LITERAL_ARRAY


def stop_listening(listener: Callable[..., None]) -> None:
    """To the durations of `jax.monitoring`."""
    if hasattr(monitoring, "unregister_event_duration_listener"):
        monitoring.unregister_event_duration_listener(listener)
    else:
        monitoring._unregister_event_duration_listener_by_callback(listener)  # type: ignore[attr-defined]


def bind(eqn: Equation, args: Arrays) -> Any:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    return eqn.primitive.bind(*functions, *args, **params)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def consts_of(jaxpr: Jaxpr) -> Arrays:
    return getattr(jaxpr, "consts", ())


def in_form_of(model: Jaxpr, closed: Jaxpr) -> Jaxpr:
    """`closed`, made open if `model` is, so that it can take its place in an equation."""
    return closed if hasattr(model, "consts") else closed.jaxpr


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.outvars), instantiate=True)
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, closed.consts)


def without_weak_type(aval: Aval) -> Aval:
    return aval.strip_weak_type()


def as_weak_as(value: Array, aval: Aval) -> Array:
    """`value`, weakly typed if and only if `aval` is."""
    if getattr(aval, "weak_type", None) in (None, getattr(jax.typeof(value), "weak_type", None)):
        return value
    return lax_internal._convert_element_type(value, aval.dtype, aval.weak_type)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, AbstractRef)


def is_on_host(aval: Aval) -> bool:
    return getattr(aval, "memory_space", None) is core.MemorySpace.Host


def is_transposable(primitive: core.Primitive) -> bool:
    return primitive in ad.primitive_transposes or primitive in ad.fancy_transposes


def inputs_used_for(jaxpr: Jaxpr, outputs: Collection[int]) -> list[int]:
    wanted = [k in outputs for k in range(len(jaxpr.outvars))]
    _, used = partial_eval.dce_jaxpr(jaxpr.jaxpr, wanted)
    return [i for i, is_used in enumerate(used) if is_used]


def jvp_jaxpr(jaxpr: Jaxpr, perturbed: Collection[int]) -> tuple[Jaxpr, tuple[int, ...]]:
    """The JVP for tangents of these inputs, and the outputs whose tangents it returns."""
    is_perturbed = [i in perturbed for i in range(len(jaxpr.invars))]
    pushed, nonzero_outputs = ad.jvp_jaxpr(jaxpr, is_perturbed, False)
    return pushed, tuple(k for k, is_nonzero in enumerate(nonzero_outputs) if is_nonzero)


def row_aval(aval: Aval) -> Aval:
    return core.mapped_aval(aval.shape[0], 0, aval)


def sets_shardings(jit: Equation) -> bool:
    shardings = *jit.params["in_shardings"], *jit.params["out_shardings"]
    return not all(isinstance(each, sharding_impls.UnspecifiedValue) for each in shardings)


def is_jaxs_own_rule(eqn: Equation) -> bool:
    """Whether a `custom_jvp` is that of one of JAX's functions, such as `relu`."""
    info = getattr(eqn.params.get("jvp_jaxpr_fun"), "debug_info", None)
    folders = (os.path.join(_JAX_FOLDER, "_src", name) for name in ("nn", "numpy", "ops", "scipy"))
    return any(folder in getattr(info, "func_src_info", "") for folder in folders)


def is_rule_of_smooth_function(eqn: Equation) -> bool:
    """Whether it is a rule of JAX's that agrees everywhere with its function's own derivative.

    That of `relu` does not at zero, nor that of `logaddexp` where its operands are equal.
    """
    smooth = "_softmax", "logit"
    return is_jaxs_own_rule(eqn) and function_name(eqn.params["call_jaxpr"]) in smooth


def is_normaliser(eqn: Equation) -> bool:
    """Whether it is JAX's `logsumexp` or `softmax`, with no weights and no mask.

    From 0.12 they have custom rules. Their bodies, with the maximum held constant, are what JAX
    differentiated before, and have the same derivatives.
    """
    if eqn.primitive.name != "custom_jvp_call" or not is_jaxs_own_rule(eqn):
        return False
    types = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    is_plain = len(types) == 2 and jax.dtypes.issubdtype(types[0], jax.numpy.floating)
    return is_plain and function_name(eqn.params["call_jaxpr"]) in ("_logsumexp_impl", "_softmax")


def high_level_name(eqn: Equation) -> str | None:
    """From 0.12, some of JAX's functions are one opaque primitive, such as "CustomRoot"."""
    kind = type(eqn.params.get("_prim"))
    return kind.__name__ if kind.__module__.startswith("jax.") else None


def parameters_of_high_level(value: Any) -> list[Any] | None:
    """If it is such a primitive. Two of them are equal only if their jaxprs are one object."""
    is_one = type(value).__module__.startswith("jax.") and hasattr(value, "in_avals_flat")
    return [*value.params.items()] if is_one else None


def expand(eqn: Equation, *args: Array) -> Arrays:
    """Compute such a primitive with ordinary ones. That loses its derivative rule."""
    return eqn.primitive.to_lojax(*args, **eqn.params)


def is_called_by_solver(eqn: Equation) -> bool:
    """Whether Equinox, or one of the solvers that are built on it, makes this call itself."""
    files = (code.co_filename for code, _ in code_locations(eqn.source_info.traceback))
    outside = (file for file in files if not file.startswith(_JAX_FOLDER) and "_unvmap" not in file)
    return not {"equinox", "diffrax", "optimistix", "lineax"}.isdisjoint(
        next(outside, "").split(os.sep)
    )


def file_that_calls(rule: Equation) -> str:
    """The file whose code calls a custom rule, past JAX's and Equinox's wrappers for such rules."""
    files = (code.co_filename for code, _ in code_locations(rule.source_info.traceback))
    wrapper = os.path.join("equinox", "_ad.py")
    return next((f for f in files if not (f.startswith(_JAX_FOLDER) or f.endswith(wrapper))), "")


def is_equinox_side_channel(value: Any) -> bool:
    """Whether a parameter only hands the structure of a primitive's results to its caller."""
    return type(value).__module__ == "equinox.internal._primitive"


def is_librarys_solver(eqn: Equation) -> bool:
    """Whether a custom rule is that of `odeint`, of Equinox's loops or of a library of solvers."""
    files = (code.co_filename for code, _ in code_locations(eqn.source_info.traceback))
    folders = (set(file.split(os.sep)) for file in files)
    known = {"diffrax", "optimistix", "lineax", "jaxopt", "ott"}
    for parts in itertools.takewhile({"jax", "equinox", *known}.intersection, folders):
        if parts & known or parts >= {"equinox", "_loop"} or parts >= {"jax", "ode.py"}:
            return True
    return False


def empty_name_stack() -> Any:
    return source_info_util.new_name_stack()


def function_name(jaxpr: Jaxpr) -> str:
    return jaxpr.jaxpr.debug_info.func_name


def zeros_like_aval(aval: Aval) -> Array:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):  # JAX's would be a key's tangent
        return as_varying_as(jax.numpy.zeros(aval.shape, aval.dtype), aval)
    return ad_util.zeros_like_aval(aval)


def scan_layout(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    raise JaxmemError(f"jaxmem does not understand `scan` as JAX {jax.__version__} traces it.")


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
    """Turn those flags off. JAX then traces the same functions to equations that we can read."""
    with contextlib.ExitStack() as stack:
        for flag in _OPAQUE_FORMS:
            if flag.value:
                stack.enter_context(flag(False))
        yield


_staging_jit = Hook(partial_eval.custom_staging_rules, pjit.jit_p)


@contextlib.contextmanager
def taking_compiler_options() -> Iterator[dict[str, Any]]:
    """Yields those of the jitted functions that are traced, for which JAX would raise."""
    taken: dict[str, Any] = {}

    def stage(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
        taken.update(params["compiler_options_kvs"])
        return original(*args, **params | {"compiler_options_kvs": ()})

    with _staging_jit.around(stage):
        yield taken


def has_side_effects(code: Jaxpr | Equation) -> bool:
    """Whether it prints, calls out or touches a ref. The use of a named axis does not count."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in code.effects)


def only_prints(code: Jaxpr | Equation) -> bool:
    """Whether its side effects, if any, are those of `jax.debug`, which may be repeated."""
    harmless = core.NamedAxisEffect, debugging.DebugEffect, debugging.OrderedDebugEffect
    return all(isinstance(effect, harmless) for effect in code.effects)


def is_self_contained(jaxpr: Jaxpr) -> bool:
    """Whether its side effects, if any, are on refs that it makes itself."""
    harmless = core.NamedAxisEffect, core.InternalMutableArrayEffect
    return all(isinstance(effect, harmless) for effect in jaxpr.effects)


def without_axis(effects: Any, name: Hashable) -> Any:
    return frozenset(effects) - {core.NamedAxisEffect(name)}


def uses_outer_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, RefEffect) for effect in jaxpr.effects)


def has_own_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)


def without_own_refs(closed: Jaxpr) -> Jaxpr:
    """With arrays in the place of the refs that it makes itself. That drops its custom rules."""
    return pxla._discharge_internal_refs(closed) if has_own_refs(closed) else closed


def has_axis_effect(jaxpr: Jaxpr) -> bool:
    return any(isinstance(effect, core.NamedAxisEffect) for effect in jaxpr.effects)


def outer_axes() -> set[Hashable]:
    """The names of the `vmap`s and the `shard_map`s around what is being traced."""
    return set(core.get_axis_env().axis_sizes)


def devices_of_old_pmap() -> int:
    """Of those around what is being traced, where `pmap` has no mesh."""
    sizes = core.get_axis_env().axis_sizes.items() if OPAQUE_PMAP else ()
    return math.prod(size for name, size in sizes if type(name).__name__ == "_TempAxisName")


def axes_crossed(eqn: Equation) -> set[Hashable]:
    """Those along which a collective passes values. Not every one has an effect that tells."""
    if eqn.primitive.name in ("axis_index", "pvary"):
        return set()
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return {axis for axis in (axes if isinstance(axes, tuple) else [axes]) if type(axis) is not int}


def is_backward(name_stack: Any) -> bool | None:
    """Whether the outermost derivative in a name stack is transposed. None where there is none."""
    for entry in name_stack.stack:
        if isinstance(entry, source_info_util.Transform) and entry.name in ("transpose", "jvp"):
            return entry.name == "transpose"
    return None


def is_transposed(name_stack: Any) -> bool:
    """Whether any derivative in a name stack is, as the inner one of a Hessian."""
    transforms = (e for e in name_stack.stack if isinstance(e, source_info_util.Transform))
    return any(entry.name == "transpose" for entry in transforms)


def is_vmapped(eqns: Iterable[Equation]) -> bool:
    entries = (entry for eqn in eqns for entry in eqn.source_info.name_stack.stack)
    return any(isinstance(e, source_info_util.Transform) and e.name == "vmap" for e in entries)


def scope_names(name_stack: Any) -> list[str]:
    """The very objects that were given to `jax.named_scope`, outermost first."""
    return [entry.name for entry in name_stack.stack if isinstance(entry, source_info_util.Scope)]


def vmapped_size(value: Array) -> int:
    """How many values this one stands for, under the `vmap`s that directly surround it."""
    if not isinstance(value, batching.BatchTracer):
        return 1
    size = value.val.shape[value.batch_dim] if isinstance(value.batch_dim, int) else 1
    return size * vmapped_size(value.val)


def code_locations(traceback: Traceback) -> Iterator[tuple[Any, int]]:
    """The code object and line number of each frame, innermost first, up to its trace's start."""
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if _KEEPS_OUTER_FRAMES and code.co_name == "trace_to_jaxpr_dynamic":
                return
            yield code, traceback.code_addr2line(code, offset)


def call_site(traceback: Traceback) -> Hashable:
    """The very instruction, outside JAX, that called into JAX. Finer than a line."""
    frames = zip(*traceback.raw_frames(), strict=True) if traceback is not None else ()
    return next((at for at in frames if not at[0].co_filename.startswith(_JAX_FOLDER)), None)


def calling_line(traceback: Traceback) -> Any:
    """The line, outside JAX, that called into JAX."""
    places = code_locations(traceback)
    return next((at for at in places if not at[0].co_filename.startswith(_JAX_FOLDER)), None)


def is_jitted(fn: Callable[..., Any]) -> bool:
    return hasattr(fn, "_jit_info")


def static_arguments(fn: Callable[..., Any]) -> tuple[Sequence[int], Sequence[str]]:
    """The positions and names of the arguments that a jitted function holds static."""
    info = getattr(fn, "_jit_info", None)
    if info is None:
        return (), ()
    positions = info.static_argnums
    if hasattr(fn, "__self__"):  # a method: `self` was counted, but is not passed
        positions = [i - 1 if i > 0 else i for i in positions if i != 0]
    return positions, info.static_argnames


def trace_settings() -> Hashable:
    """The flags and contexts that make `jax.jit` trace again when they change."""
    return config.trace_context()


def settings_text() -> str:
    """JAX's versions, and all the flags and contexts that could change a trace or a compile."""
    flags = sorted(item for item in jax.config.values.items() if not _IDLE_FLAGS.search(item[0]))
    around = (
        jax.sharding.get_abstract_mesh(),
        current_mesh(),
        [*core.get_axis_env().axis_sizes.items()],
    )
    return repr((jax.__version__, jaxlib.__version__, os.environ.get("XLA_FLAGS"), flags, around))


_IDLE_FLAGS = re.compile("cache|log|traceback|explain|dump|pprint")


def full_text(jaxpr: Jaxpr) -> str:
    """The usual way to print an equation leaves some of its parameters out."""
    return jaxpr.pretty_print(custom_pp_eqn_rules=False, use_color=False)


def cache_folder() -> pathlib.Path | None:
    """That of the persistent compilation cache, if it is on. It may be a bucket, as for JAX."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"]
    return path.Path(folder) if is_on else None


def current_mesh() -> Any:
    """The one given to `jax.set_mesh`, also under `jax.jit`."""
    return mesh.get_concrete_mesh()


def shard_map_options(eqn: Equation) -> dict[str, Any]:
    """The keywords with which `jax.shard_map` makes such an equation."""
    options = {key: eqn.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
    return options | {"axis_names": frozenset(axes)}


def folds_constants() -> bool:
    """Whether this is inside `jax.ensure_compile_time_eval`."""
    return bool(config.eager_constant_folding.value)


def is_tracing() -> bool:
    return not core.trace_state_clean()


def _jacobian_mode(code: Any) -> str | None:
    is_jaxs = code.co_name == "jacfun" and code.co_filename.startswith(_JAX_FOLDER)
    return code.co_qualname.partition(".")[0] if is_jaxs else None


def is_part_of_jacobian(eqn: Equation) -> bool:
    return any(_jacobian_mode(code) for code, _ in code_locations(eqn.source_info.traceback))


class JacobianCall(NamedTuple):
    """A call of the function that `jax.jacrev` or `jax.jacfwd`, its `mode`, has returned."""

    mode: str
    fun: Callable[..., Any]
    argnums: Any
    has_aux: bool
    args: Sequence[Any]
    kwargs: dict[str, Any]


_making_basis = Hook(api, "_std_basis")


@contextlib.contextmanager
def observing_jacobians(observer: Callable[[JacobianCall], None]) -> Iterator[None]:
    """Call `observer` for each Jacobian that this thread traces, also in what `jit` has cached."""

    def basis(original: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        caller = sys._getframe(2)
        if mode := _jacobian_mode(caller.f_code):
            observer(JacobianCall(mode, *map(caller.f_locals.get, JacobianCall._fields[1:])))  # type: ignore[arg-type]
        return original(tree)

    # This metadata is part of the key of every cache of traces.
    with _making_basis.around(basis), set_xla_metadata(jaxmem=uuid.uuid4().hex):
        yield


def transformation_of(fn: Callable[..., Any]) -> tuple[str, dict[str, Any]] | None:
    """For what `jax.grad`, `jax.vmap` or the like has returned: that name, and its arguments."""
    while (code := getattr(fn, "__code__", None)) and code.co_filename.startswith(_JAX_FOLDER):
        name, closure = code.co_qualname.partition(".")[0], inspect.getclosurevars(fn).nonlocals
        if name == "grad":
            return name, transformation_of(closure["value_and_grad_f"])[1]  # type: ignore[index]
        if name in ("value_and_grad", "jacfwd", "jacrev", "vmap"):
            return name, dict(closure)
        if name != "api_boundary":
            break
        fn = closure["fun"]
    return None


def checks_varying_axes() -> bool:
    """Whether the `shard_map` that is being traced tracks which values differ between devices."""
    return bool(config._check_vma.value)


def varying_axes(aval: Aval) -> frozenset[Hashable]:
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


def as_varying_as(value: Array, aval: Aval) -> Array:
    """`value`, marked to differ between the devices of a `shard_map` wherever `aval` does."""
    missing = varying_axes(aval) - varying_axes(jax.typeof(value))
    return core.pvary(value, tuple(missing)) if missing else value


def compile_only_gpu(target_config: str) -> jax.Device | None:
    """A device for XLA's description of a card. None without the CUDA plugin."""
    jax.devices()  # this loads the plugins, each of which gives up if it finds no driver
    for name in "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12":
        if "cuda" not in xla_bridge._topology_factories and (plugin := sys.modules.get(name)):
            unchecked = Hook(plugin, "_check_cuda_versions").around(lambda *args, **kwargs: None)
            try:
                with unchecked:
                    plugin.initialize()
            except Exception as error:  # as a plugin of another version does
                warnings.warn(
                    f"jaxmem: {name} does not load: {error}", RuntimeWarning, stacklevel=1
                )
    if "cuda" not in xla_bridge._topology_factories:
        return None
    options = {"target_config": target_config, "topology": "1x1x1"}
    return topologies.get_topology_desc(platform="cuda", **options).devices[0]


def is_compile_only(device: jax.Device) -> bool:
    return isinstance(device.client, _jax.CompileOnlyPyClient)


_finding_backend = Hook(mlir.ModuleContext, "get_backend")
_compiling = Hook(compiler, "compile_or_get_cached")


@contextlib.contextmanager
def compiling_for_figures() -> Iterator[None]:
    """What this thread compiles is never run, and bypasses the persistent cache.

    A host callback then compiles for a device that is not there, to the same opaque call as on a
    real one. JAX would look for that device's backend, and try to hand it the Python function.
    """

    def uncached(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        names = "backend", "computation", "executable_devices", "compile_options"
        return compiler.backend_compile_and_load(*(given[name] for name in names), ())  # type: ignore[call-arg]

    def own_backend(original: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        return context.backend or original(context, *args, **kwargs)

    with _finding_backend.around(own_backend), _compiling.around(uncached):
        yield


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Equation]) -> Jaxpr:
    if isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(eqns=[*eqns])
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=[*eqns]), jaxpr.consts)


def xla_counts_constants() -> bool:
    """From 0.12.2 it always does, and the flag is gone."""
    return bool(jax.config.values.get("jax_use_simplified_jaxpr_constants", True))


def cpu_keeps_checkpoint_barriers() -> bool:
    """Whether XLA's CPU backend keeps what `jax.checkpoint` recomputes apart from the original."""
    return VERSION >= (0, 11)


def hoisting_drops_custom_jvp() -> bool:
    """Whether a scan inlines a `custom_jvp` in its body when it moves constant work out of that."""
    return VERSION < (0, 12)


def erf_inv_scratch_copies() -> int:
    """The arrays that XLA stores along the way when it draws from a normal distribution."""
    return 6 if VERSION >= (0, 12) else 0


def is_while_reversal_error(error: BaseException) -> bool:
    return "Reverse-mode differentiation does not work for lax.while_loop" in str(error)


def is_custom_vjp_error(error: BaseException) -> bool:
    return "forward-mode autodiff (jvp) to a custom_vjp" in str(error)


def new_primitive(
    name: str, abstract_eval: Callable[..., Any], expand: FlatFunction, batched: Callable[..., Any]
) -> core.Primitive:
    """A primitive with several results.

    Args:
      abstract_eval: returns the results' avals. The effects are those of the parameter `jaxpr` or
        `linear`, if it has one.
      expand: the JAX function as which it is run, compiled and checkified.
      batched: `batched(args, axes, axis, **params)` returns the results and their batch axes.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def with_effects(*avals: Aval, **params: Any) -> tuple[list[Aval], Any]:
        code = params.get("jaxpr", params.get("linear"))
        return [*abstract_eval(*avals, **params)], core.no_effects if code is None else code.effects

    primitive.def_effectful_abstract_eval(with_effects)
    _register_expansion(primitive, expand)
    _register_batching(primitive, batched)
    return primitive


def _register_expansion(primitive: core.Primitive, expand: Callable[..., Any]) -> None:
    expand = tracing_openly()(expand)
    primitive.def_impl(expand)
    mlir.register_lowering(primitive, mlir.lower_fun(expand))
    # From 0.12, a jaxpr that holds `searchsorted` or the like has to be expanded before that.
    primitive.to_lojax = expand  # type: ignore[method-assign]

    def check(*args: Any, **params: Any) -> Any:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
        context, (error, checks, *operands) = args[:at], args[at:]
        jaxpr = jax.make_jaxpr(lambda *operands: list(expand(*operands, **params)))(*operands)
        return checkify.checkify_jaxpr(*context, jaxpr, checks, error, *operands)

    checkify.error_checks[primitive] = check


def register_dce(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """`rule(used_outputs, eqn)` returns which inputs are used, and what is left of the equation."""
    partial_eval.dce_rules[primitive] = lambda used, *args: rule(used, args[-1])  # type: ignore[misc]


class BatchAxis(NamedTuple):
    """The axis of the `vmap` that a batching rule serves."""

    name: Hashable
    size: int
    data: Any


def batched_aval(aval: Aval, axis: BatchAxis) -> Aval:
    return core.unmapped_aval(axis.size, 0, aval, axis.data.explicit_mesh_axis)


def batch_axis_first(x: Array, place: int | None, axis: BatchAxis) -> Array:
    """Moved or broadcast there, and sharded as the axis of the `vmap` is."""
    return batching.bdim_at_front(x, place, axis.size, axis.data.explicit_mesh_axis)


def batch_jaxpr(jaxpr: Jaxpr, axes: BatchAxes, axis: BatchAxis) -> tuple[Jaxpr, list[Any]]:
    """`jaxpr` under a `vmap`, and the batch axis of each output: None if it is not mapped."""
    mapped, out_axes = batching.batch_jaxpr2(jaxpr, axis.data, tuple(axes))
    return mapped, list(out_axes)


def _register_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:

    def adapted(data: Any, args: Arrays, axes: BatchAxes, **params: Any) -> Any:
        name = None if data.name is core.no_axis_name else data.name
        if name is None and all(axis is None for axis in axes):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        return rule(args, axes, BatchAxis(name, data.size, data), **params)

    batching.fancy_primitive_batchers[primitive] = adapted


_adding_equation = Hook(partial_eval.JaxprStackFrame, "add_eqn")


def observing_equations(observer: Callable[[Traceback], None]) -> AbstractContextManager[None]:
    """Call `observer` for each equation that this thread traces, however deeply nested.

    Nothing else can stop a trace that would take hours.
    """

    def add(original: Callable[..., None], frame: Any, eqn: Equation) -> None:
        original(frame, eqn)
        observer(eqn.source_info.traceback)

    return _adding_equation.around(add)


def current_trace() -> Any:
    return core.trace_ctx.trace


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


# For `jaxmem run`: where JAX compiles, and where it evaluates


class Lowering(NamedTuple):
    """A program that JAX is about to compile. `device` is None where nothing has placed it."""

    jaxpr: Jaxpr
    name: str
    donated: Indices
    shardings: tuple[Any, ...]
    device: jax.Device | None
    compiler_options: CompilerOptions


def intercept_lowering(replace: Callable[[Lowering], Jaxpr], may_wait: bool) -> None:
    """From now on, in every thread, JAX compiles the jaxpr that `replace` returns.

    Args:
      may_wait: whether `replace` only looks. After an explicit `.lower()`, it is then called by
        `.compile()`, which can bring more options.
    """
    original = pjit._pjit_lower

    @functools.wraps(original)
    def lower(jaxpr: Jaxpr, shardings: Any, *rest: Any, **options: Any) -> Any:
        if options.get("lowering_platforms"):  # it is for export
            return original(jaxpr, shardings, *rest, **options)
        _, _, _, is_donated, _, name, _, _, own = rest
        placed = [each for each in shardings if getattr(each, "_is_concrete", False)]
        local = (device for each in placed for device in each.addressable_devices)
        device = min(local, key=lambda device: device.id, default=None)
        donated = tuple(i for i, flag in enumerate(is_donated) if flag)
        lowering = Lowering(jaxpr, name, donated, tuple(shardings), device, own)
        if not (may_wait and sys._getframe(2).f_code.co_name == "lower"):
            return original(replace(lowering), shardings, *rest, **options)
        lowered = original(jaxpr, shardings, *rest, **options)
        weakly = weakref.proxy(lowered)

        def compile(compiler_options: Any = None, **others: Any) -> Any:
            replace(lowering._replace(compiler_options=(*own, *(compiler_options or {}).items())))
            return pxla.MeshComputation.compile(weakly, compiler_options, **others)

        lowered.compile = compile  # type: ignore[method-assign]
        return lowered

    pjit._pjit_lower = lower  # type: ignore[assignment]


def ready_to_lower(closed: Jaxpr, like: Jaxpr) -> Jaxpr:
    """With no high-level primitive left, and with the names of the other's inputs and outputs."""
    lower: Any = getattr(partial_eval, "lower_jaxpr2", partial_eval.lower_jaxpr)
    closed = lower(closed) if closed.is_high else closed
    named = closed.jaxpr.replace(debug_info=like.jaxpr.debug_info)
    return named if hasattr(named, "consts") else ClosedJaxpr(named, closed.consts)


NAMELESS = "arrays"  # in the place of an argument's name


def argument_names(jaxpr: Jaxpr) -> list[str]:
    """For each input, the argument that it is a leaf of."""
    paths = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.invars))
    return [re.split(r"[.[]", path)[0] or NAMELESS for path in paths]


def arrays_in(closed: Jaxpr) -> list[Array]:
    """Those that it closes over. From 0.12 they are literals, at any depth."""
    return [*consts_of(closed), *(array for array, _ in core.jaxpr_const_args(closed.jaxpr))]


def current_traceback() -> Traceback:
    return source_info_util.current().traceback


def leaves_of(tree: PyTree) -> list[Any]:
    """Empty for a tree that JAX cannot flatten, so that the error comes from JAX's own call."""
    try:
        return jax.tree.leaves(tree)
    except (TypeError, ValueError):
        return []


_TRACERS_TAKE_AVALS = "aval" in inspect.signature(core.Tracer.__init__).parameters


def is_naming_a_function() -> bool:
    """JAX looks for the name of a pullback in its text, which shows all its residuals."""
    frames = walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "fun_sourceinfo" for frame, _ in frames)


class BaseTracer(core.Tracer):
    __slots__ = () if _TRACERS_TAKE_AVALS else ("aval",)

    def __init__(self, trace: core.Trace, aval: Aval) -> None:
        if _TRACERS_TAKE_AVALS:
            super().__init__(trace, aval)
        else:
            super().__init__(trace)  # type: ignore[call-arg]
            self.aval = aval


class BaseTrace(core.EvalTrace):
    """Lies where JAX evaluates. All that it does goes through a subclass's `process_primitive`."""

    def _inline(self, fun: Any, args: Arrays) -> Arrays:
        with core.set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_call(self, primitive: Any, fun: Any, args: Arrays, params: Any, /) -> Arrays:
        return self._inline(fun, args)

    def process_custom_jvp_call(
        self, _: Any, fun: Any, jvp: Any, args: Arrays, /, **__: Any
    ) -> Arrays:
        return self._inline(fun, args)

    def process_custom_vjp_call(
        self, _: Any, fun: Any, fwd: Any, bwd: Any, args: Arrays, /, **__: Any
    ) -> Arrays:
        return self._inline(fun, args)

    def process_shard_map(
        self, primitive: Any, fun: Any, args: Arrays, *rest: Any, **params: Any
    ) -> Any:
        with evaluating():
            arrays = [*map(core.full_lower, args)]
            return core.eval_trace.process_shard_map(primitive, fun, arrays, *rest, **params)  # type: ignore[attr-defined]


_RUN_FLAGS = (
    config.enable_x64,
    config.default_device,
    config.default_matmul_precision,
    config.debug_nans,
    config.debug_infs,
    config.disable_jit,
    config.transfer_guard_host_to_device,
    config.transfer_guard_device_to_device,
    config.transfer_guard_device_to_host,
)


class RunSettings(NamedTuple):
    """The settings that act when an operation is run, and that its equation does not record."""

    flags: tuple[Any, ...]
    mesh: Any

    @classmethod
    def now(cls) -> "RunSettings":
        return cls(tuple(flag.value for flag in _RUN_FLAGS), current_mesh())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for flag, value in zip(_RUN_FLAGS, self.flags, strict=True):
                if flag.value != value:
                    stack.enter_context(flag(value))
            yield


def evaluating() -> AbstractContextManager[Any]:
    """Outside any transformation that is under way."""
    return core.eval_context()


def evaluate_now(primitive: core.Primitive, args: Arrays, params: dict[str, Any]) -> Any:
    with core.set_current_trace(core.eval_trace):
        return core.eval_trace.process_primitive(primitive, args, params)


def pure_results(primitive: core.Primitive, args: Arrays, params: Any) -> list[Aval] | None:
    """The types of an operation's results. None if it has effects, or is more than arrays."""
    # A jaxpr in the cache would keep its constants alive, and has its types at hand anyway.
    has_jaxpr = "branches" in params or any(map(is_jaxpr, params.values()))
    find = _pure_results if has_jaxpr else _known_pure_results
    try:
        return find(primitive, *map(core.typeof, args), **params)
    except (NotImplementedError, TypeError, ValueError):
        # It has no rule, or running it raises the error that the user is to see.
        return None


def _pure_results(
    primitive: core.Primitive, /, *operands: Aval, **params: Any
) -> list[Aval] | None:
    results, effects = primitive.abstract_eval(*operands, **params)
    results = [*results] if primitive.multiple_results else [results]
    is_plain = all(type(aval) is core.ShapedArray for aval in (*operands, *results))
    return results if is_plain and not effects and primitive.name != "rng_uniform" else None


_known_pure_results = util.cache()(_pure_results)


def new_var(aval: Aval) -> Var:
    return core.Var(aval)


def new_equation(
    primitive: core.Primitive, operands: Sequence[Var], results: Sequence[Aval], params: Any
) -> Equation:
    """Placed at the line and in the scopes that are being run."""
    outputs, here = [*map(new_var, results)], source_info_util.current()
    return core.new_jaxpr_eqn([*operands], outputs, primitive, params, core.no_effects, here)


def new_jaxpr(eqns: Sequence[Equation], outputs: Sequence[Var]) -> Jaxpr:
    """Closed. Its inputs are the variables that it reads and does not make."""
    made = {var for eqn in eqns for var in eqn.outvars}
    read = [*(x for eqn in eqns for x in eqn.invars if isinstance(x, core.Var)), *outputs]
    inputs = [var for var in dict.fromkeys(read) if var not in made]
    info = core.DebugInfo("jaxmem", "deferred", None, None)
    return ClosedJaxpr(core.Jaxpr([], inputs, [*outputs], [*eqns], debug_info=info), [])
