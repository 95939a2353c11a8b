"""Every private or version-dependent JAX name, behind helpers named for their meaning.

Private names are looked up when they are used, so one that JAX drops ends only the feature that
needs it. `eager` and `lowering` serve one feature each, which imports them itself.

Tested with JAX 0.7.2, 0.10, 0.11 and 0.12. What differs between them:

- Before 0.9, a primitive takes its functions as operands, and a tracer finds its own aval.
- Before 0.8, `pmap` is a primitive of its own, and is not built on `shard_map`.
- Before 0.10, an aval's varying axes are its `vma`, and an equation's traceback includes the
  frames outside the function that is being traced.
- `ClosedJaxpr` is a class of its own up to 0.10. Later, a `Jaxpr` carries its constants itself.
- `scan` has `num_consts` and `num_carry` up to 0.10, and `ft_in` from 0.11.
- From 0.12, `checkify`'s rules take a context, and dead-code rules take the live inputs.
- From 0.12, JAX passes closed-over constants to XLA as arguments, so that XLA counts them.
"""

from jaxmem._src.compat.aliases import (
    Array,
    Arrays,
    Atom,
    Aval,
    BatchAxes,
    Batched,
    CompilerOptions,
    Cotangents,
    Equation,
    FlatFunction,
    Indices,
    Jaxpr,
    Literal,
    Primitive,
    Pushed,
    PyTree,
    Traceback,
    Var,
)
from jaxmem._src.compat.avals import (
    as_varying_as,
    as_weak_as,
    checks_varying_axes,
    is_on_host,
    is_ref,
    row_aval,
    varying_axes,
    vmapped_size,
    without_weak_type,
    zeros_like_aval,
)
from jaxmem._src.compat.compiling import (
    allocator_grows,
    cache_folder,
    compile_events,
    compile_only_gpus,
    cpu_keeps_checkpoint_barriers,
    erf_inv_scratch_copies,
    has_every_widening_product,
    is_compile_only,
    lowering_for,
    memory_analysis_on,
    platform_of,
    stop_listening,
    target_names_libraries,
    version_of,
    xla_counts_constants,
)
from jaxmem._src.compat.effects import (
    axes_crossed,
    has_axis_effect,
    has_own_refs,
    has_side_effects,
    is_self_contained,
    only_prints,
    uses_outer_refs,
    without_axis,
    without_own_refs,
)
from jaxmem._src.compat.functions import (
    JacobianCall,
    array_type,
    is_jitted,
    is_part_of_jacobian,
    observing_inner_gradients,
    observing_jacobians,
    static_arguments,
    tracing_anew,
    transformation_of,
)
from jaxmem._src.compat.jaxprs import (
    HOST_VALUES,
    NAMELESS,
    argument_names,
    arrays_in,
    bind,
    consts_of,
    eval_jaxpr,
    expand,
    full_text,
    function_name,
    high_level_name,
    in_form_of,
    inputs_used_for,
    is_jaxpr,
    is_transposable,
    jvp_jaxpr,
    make_jaxpr,
    parameters_of_high_level,
    scan_layout,
    sets_shardings,
    shard_map_options,
    solve_of,
    with_equations,
    without_dead_code,
)
from jaxmem._src.compat.placement import shardings_of
from jaxmem._src.compat.primitives import (
    BatchAxis,
    batch_axis_first,
    batch_jaxpr,
    batched_aval,
    is_sharding_type_error,
    new_primitive,
    threefry2x32,
)
from jaxmem._src.compat.private import VERSION
from jaxmem._src.compat.processes import publish, published
from jaxmem._src.compat.rules import (
    can_rebuild_scans_in_jvp_rules,
    file_that_calls,
    hoisting_drops_custom_jvp,
    is_called_by_solver,
    is_custom_vjp_error,
    is_equinox_side_channel,
    is_jaxs_own_primitive,
    is_jaxs_own_rule,
    is_librarys_solver,
    is_lineaxs_solve,
    is_normaliser,
    is_rule_of_smooth_function,
    is_while_reversal_error,
)
from jaxmem._src.compat.sources import (
    at_source,
    call_site,
    calling_line,
    code_locations,
    current_traceback,
    derivatives_in,
    empty_name_stack,
    is_backward,
    is_in_custom_rule,
    is_transposed,
    is_vmapped,
    scope_names,
)
from jaxmem._src.compat.tracing import (
    OPAQUE_PMAP,
    current_mesh,
    current_trace,
    devices_of_old_pmap,
    evaluating,
    folds_constants,
    has_escaped,
    is_eager,
    is_tracing,
    leaves_of,
    naming_manual_axes,
    observing_equations,
    outer_axes,
    set_current_trace,
    settings_text,
    taking_compiler_options,
    trace_settings,
    traces_opaquely,
    tracing_openly,
    value_if_known,
)
