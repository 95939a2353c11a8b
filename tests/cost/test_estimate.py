"""The estimate against XLA's own figure."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, f32, rollout, xla_memory
from jax import lax

import jaxmem
from benchmarks.subjects.small_programs import PROGRAMS
from jaxmem._src.cost.device import CPU
from jaxmem._src.cost.estimate import estimate


def ratio_to_xla(fn, args):
    gradient = jax.value_and_grad(fn)
    estimated = estimate(jax.make_jaxpr(gradient)(*args), CPU).temp_bytes
    return estimated / xla_memory(gradient, *args).temp_size_in_bytes


@pytest.mark.slow
def test_estimates_follow_xla_over_many_kinds_of_program():
    ratios = {name: ratio_to_xla(*program) for name, program in PROGRAMS.items()}
    assert statistics.median(abs(ratio - 1) for ratio in ratios.values()) <= 0.05
    assert {name: ratio for name, ratio in ratios.items() if not 1 / 1.55 <= ratio <= 1.55} == {}


def test_a_fused_chain_needs_no_temporaries():
    report = jaxmem.inspect(lambda x: jnp.tanh(jnp.sin(x) * 2 + 1), (f32(10**7),), grad=False)
    assert (report.temp_bytes, report.peak_bytes) == (0, 8 * 10**7)


def test_a_table_that_a_loop_fills_is_updated_in_place():
    def fill(x):
        table = lax.fori_loop(
            0, 999, lambda i, t: t.at[i + 1].set(t[i] * x), jnp.ones((1000, 1000))
        )
        return table[-1]

    assert jaxmem.inspect(fill, (f32(1000),), grad=False).temp_bytes == pytest.approx(4e6, rel=0.01)


def test_a_checkpoint_around_a_whole_loop_has_no_residuals_and_saves_nothing():
    plain, wrapped = (
        jaxmem.inspect(fn, (f32(50_000),)) for fn in (rollout, jax.checkpoint(rollout))
    )
    assert plain.residual_bytes == pytest.approx(2 * 400 * 200_000, rel=0.01)
    assert wrapped.residual_bytes < MIB
    assert wrapped.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.01)


def test_a_loop_is_found_under_every_kind_of_nesting():
    @jax.custom_vjp
    def ruled(w):
        return rollout(w)

    ruled.defvjp(lambda w: jax.vjp(rollout, w), lambda pullback, g: pullback(g))

    def nested(w, flag):
        def outer(total, _):
            return total + lax.cond(flag, jax.jit(ruled), jnp.sum, w * total), None

        return lax.scan(jax.checkpoint(outer), 1.0, length=3)[0]

    report = jaxmem.inspect(nested, (f32(50_000), np.array(True)), confirm=True)
    assert report.temp_bytes == pytest.approx(report.confirmed.temp_bytes, rel=0.05)
    assert report.temp_bytes > 150e6


def test_the_peak_counts_arguments_constants_and_results_on_every_jax():
    table = np.ones((1000, 1000), np.float32)
    report = jaxmem.inspect(lambda w: jnp.vdot(w, table), (f32(1000, 1000),), confirm=True)
    assert report.peak_bytes - report.temp_bytes == pytest.approx(12e6, rel=0.001)
    assert report.confirmed.peak_bytes - report.confirmed.temp_bytes == pytest.approx(
        12e6, rel=0.001
    )


def test_a_donated_argument_is_not_counted_twice():
    def halve(x):
        return x / 2

    def peaks(fn, **options):
        report = jaxmem.inspect(fn, (f32(10**6),), grad=False, confirm=True, **options)
        return report.peak_bytes, report.confirmed.peak_bytes

    assert peaks(halve) == (8e6, 8e6)
    assert peaks(halve, donate_argnums=0) == (4e6, 4e6)
    assert peaks(jax.jit(halve, donate_argnums=0)) == (4e6, 4e6)


def test_a_product_that_is_transposed_is_made_once():
    def soft_minimum(xs, ys):
        return jax.nn.logsumexp((xs @ ys.T).T / 0.5, axis=1)

    args = f32(3000, 30), f32(2000, 30)
    estimated = jaxmem.inspect(soft_minimum, args, grad=False).temp_bytes
    assert estimated == pytest.approx(xla_memory(soft_minimum, *args).temp_size_in_bytes, rel=0.15)


def test_a_branch_that_is_always_taken_can_use_donated_memory():
    def step(x):
        return jax.lax.cond(jnp.zeros((), bool), lambda: x, lambda: jnp.sin(x)) * x

    report = jaxmem.inspect(step, (f32(10**6),), grad=False, donate_argnums=0, confirm=True)
    assert report.peak_bytes == pytest.approx(report.confirmed.peak_bytes, rel=0.01)
