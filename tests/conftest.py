import gc
import os

import jax
import pytest

# The figures in the tests are a CPU's, also on a machine with a GPU.
jax.config.update("jax_platforms", "cpu")
# For parallel chains and for sharding. Everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000, 50, 100)
# A bug in a remedy would otherwise show only as a remedy that does not apply.
os.environ["JAXMEM_STRICT"] = "1"
# Most of the time goes into polishing machine code, which changes no figure of memory.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {QUICK}"

# What JAX or XLA cannot do before 0.10, or only in more memory. docs/api.md lists it for users.
NEEDS_JAX_0_10 = """
    test_a_branch_in_a_loop_in_a_custom_jvp_rule
    test_a_loop_in_a_custom_jvp_gets_no_binomial_schedule
    test_awkward_loops_keep_their_gradient_within_the_budget[scan_in_custom_jvp]
    test_a_derivative_taken_after_all_passes_a_ref_that_starts_from_a_constant
    test_an_nnx_step_updates_in_place
    test_segments_are_cut_inside_a_loop_and_for_each_of_two_gradients
    test_segments_are_few_however_long_the_code
    test_a_custom_vjp_that_two_passes_read_sees_its_whole_cotangent
    test_buffers_that_the_estimate_misses_get_their_line_and_site
    test_the_persistent_cache_does_not_hide_xlas_buffers
    test_forward_mode_is_finite_wherever_reverse_mode_is[svd]
    test_estimates_follow_xla_over_many_kinds_of_program
""".split()


@pytest.fixture(autouse=True)
def no_figures_from_other_tests(monkeypatch):
    monkeypatch.setattr("jaxmem._src.cost.xla._known", {})
    monkeypatch.setattr("jaxmem._src.planning.saved._timed", {})


def pytest_collection_modifyitems(items):
    for item in items if jax.__version_info__ < (0, 10) else ():
        if item.name.startswith(tuple(NEEDS_JAX_0_10)):
            item.add_marker(pytest.mark.skip(reason="needs JAX 0.10"))
