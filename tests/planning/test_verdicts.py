"""A verdict is XLA's, an estimate is called one, and what cannot be judged gets no verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, W, assert_close, f32, gradient_peak, recommended, rollout, xla_memory
from jax import lax
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding

import jaxmem
from jaxmem._src.cost import cards, xla
from jaxmem._src.cost.device import MEMORY_SCHEDULER
from jaxmem._src.reports import assembly


def lengths(segments, positions):
    """XLA stores this mask, which the estimate takes for fused into both reductions."""
    is_same = (segments[:, :, None] == segments[:, None, :]) & (segments[:, :, None] > 0)
    ids = jnp.where(
        is_same & (positions[:, :, None] >= positions[:, None, :]), segments[..., None], 0
    )
    return ids.max(2), ids.max(1)


SEGMENTS = (jnp.ones((2, 4096), int),) * 2


def test_a_program_that_the_estimate_takes_for_small_is_judged_by_xla():
    needs = xla_memory(lengths, *SEGMENTS).temp_size_in_bytes
    report = jaxmem.inspect(lengths, SEGMENTS, budget="34MiB")
    assert (report.confirmed.temp_bytes, report.fits) == (needs, needs < 34 * MIB)


def test_the_headline_of_a_program_that_is_over_is_xlas():
    report = jaxmem.inspect(rollout, (W,), budget=MIB)
    assert report.confirmed.peak_bytes == pytest.approx(gradient_peak(rollout, W), abs=64)
    assert recommended(report).confirmed
    assert "That is an estimate" not in str(report)


@pytest.mark.parametrize("options", [{"budget": "1GiB"}, {"budget": MIB, "confirm": False}])
def test_an_estimate_is_called_one(options, monkeypatch):
    monkeypatch.setattr(xla, "confirm", lambda *args: pytest.fail("it was compiled"))
    report = jaxmem.inspect(rollout, (W,), **options)
    assert "That is an estimate." in str(report) and "That is an estimate." in report.to_html()
    assert not any(option.confirmed for option in report.options)


def test_a_long_unrolled_program_keeps_its_estimate_and_says_why(monkeypatch):
    def unrolled(w):
        for _ in range(30):
            w = jnp.sin(w)
        return w, w

    monkeypatch.setattr(assembly, "_MOST_TO_WAIT_FOR", 20)
    report = jaxmem.inspect(unrolled, (W,), budget="100KiB")
    assert not report.confirmed and "30 unrolled operations" in " ".join(report.notes)
    assert jaxmem.inspect(unrolled, (W,), budget="100KiB", confirm=True).confirmed


def test_automatic_axes_on_a_card_get_no_verdict_without_its_compiler(monkeypatch):
    monkeypatch.setattr(cards, "compile_only_devices", lambda card, count=1: [])
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    spread = NamedSharding(mesh, jax.P("rows"))
    args = (jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=spread),)

    def step(w):
        return w - jax.grad(lambda w: jnp.tanh(w).sum())(w)

    options = {"budget": "48MiB", "device": "h100"}
    assert jaxmem.inspect(step, args, budget="48MiB").fits
    report = jaxmem.inspect(step, args, **options)
    assert report.fits is None and "for each device" not in str(report)
    with pytest.raises(jaxmem.JaxmemError, match="cannot tell whether step fits"):
        jaxmem.shrink(step, **options).plan(*args)


def loops_in_turn(rates):
    def run(rate):
        start = jnp.arange(2000.0)
        return lax.fori_loop(0, 200, lambda i, x: x + rate * (jnp.roll(x, 1) - x), start).var()

    return sum(map(run, rates))


@pytest.mark.slow
def test_a_functions_own_compiler_options_count():
    step, rates = jax.grad(loops_in_turn), jnp.full(6, 0.1)
    tuned = jax.jit(step, compiler_options=dict([MEMORY_SCHEDULER]))
    needs = tuned.lower(rates).compile().memory_analysis().temp_size_in_bytes
    assert jaxmem.inspect(tuned, (rates,), confirm=True).confirmed.temp_bytes == needs
    for budget, is_rewritten in (needs + 4096, False), (needs // 4, True):
        small = jaxmem.shrink(tuned, budget)
        assert bool(small.plan(rates).remedies) == is_rewritten
        assert_close(small(rates), step(rates), 1e-3)


def test_a_cure_that_xla_has_not_seen_is_marked():
    report = jaxmem.inspect(rollout, (f32(4096),), budget=MIB)
    marked = [line for line in str(report).splitlines() if "~" in line and "marks" not in line]
    assert len(marked) == sum(o.peak_bytes is not None and not o.confirmed for o in report.options)
    assert marked


def test_a_figure_is_not_taken_from_a_program_that_differs_only_in_a_constant():
    def needs(flags):
        def fn(x):
            return lax.cond(jnp.any(flags), lambda: jnp.sort(jnp.outer(x, x))[3], lambda: x)

        report = jaxmem.inspect(fn, (W[:1000],), grad=False, confirm=True)
        return report.confirmed.temp_bytes, xla_memory(fn, W[:1000]).temp_size_in_bytes

    assert all(ours == xlas for ours, xlas in map(needs, [np.zeros(2, bool), np.ones(2, bool)]))


def test_nor_from_the_same_program_on_a_larger_mesh():
    peaks = []
    for count in 4, 2:
        mesh = jax.make_mesh((count,), ("x",), (AxisType.Explicit,), devices=jax.devices()[:count])
        spread = jax.device_put(jnp.ones(2**18), NamedSharding(mesh, jax.P("x")))
        small = jaxmem.shrink(lambda x: jnp.sin(x), "1GiB", grad=False)
        jax.jit(lambda x, small=small: peaks.append(small.plan(x).peak_bytes)).trace(spread)
    assert peaks == [MIB // 2, MIB]


def test_a_primitive_that_expands_to_large_arrays_is_not_taken_for_small():
    def product(data, indices, x):
        return sparse.BCOO((data, indices), shape=(1000, 1000)) @ x

    args = f32(100_000), jax.ShapeDtypeStruct((100_000, 2), "int32"), f32(1000, 128)
    report = jaxmem.inspect(product, args, budget="12MiB", grad=False)
    assert report.confirmed.temp_bytes == xla_memory(product, *args).temp_size_in_bytes
