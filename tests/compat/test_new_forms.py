"""JAX's coming forms of checkpoints, scans and custom rules, which flags turn on today."""

import jax
import jax.numpy as jnp
import pytest
from generator.prelude import flags
from helpers import MIB, W, assert_close, gradient_peak
from jax import lax

import jaxmem


@pytest.fixture(params=["remat3", "custom_vjp3", "custom_jvp3"])
def new_form(request):
    if f"jax_{request.param}" not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    with flags(request.param):
        yield


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -1e-4, 1e-4),))


def loss(w, scan=lax.scan):
    step = jax.checkpoint(lambda u, _: (u + 0.01 * jnp.sin(jax.nn.relu(clipped(u)) * w), None))
    return scan(step, w, length=400)[0].mean()


def test_a_report_has_the_loop_and_xlas_figure(new_form):
    report = jaxmem.inspect(loss, (W,), budget=MIB)
    assert report.holders[0].steps == 400
    assert report.confirmed.peak_bytes == pytest.approx(gradient_peak(loss, W), rel=0.02)


@pytest.mark.parametrize("new_form", ["remat3"], indirect=True)
def test_the_figure_is_for_the_new_form_where_the_old_one_keeps_more(new_form):
    layer = jax.checkpoint(jax.nn.gelu, policy=jax.checkpoint_policies.everything_saveable)

    def deep(w):
        return lax.scan(lambda u, _: (layer(u * w), None), w, length=400)[0].mean()

    report = jaxmem.inspect(deep, (W,), budget=MIB)
    assert report.confirmed.peak_bytes == pytest.approx(gradient_peak(deep, W), rel=0.02)


@pytest.mark.parametrize(
    "make",
    [
        lambda: jax.grad(jaxmem.shrink(loss, MIB)),
        lambda: jaxmem.shrink(jax.grad(loss), MIB),
        lambda: jax.grad(lambda w: loss(w, jaxmem.scan)),
    ],
    ids=["a loss", "a program", "our scan"],
)
def test_a_rewrite_fits_and_has_the_same_gradient(make, new_form):
    compiled = jax.jit(make()).lower(W).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < MIB
    assert_close(compiled(W), jax.jit(jax.grad(loss))(W))


@pytest.mark.parametrize("new_form", ["scan3"], indirect=True)
def test_the_new_scan_which_jax_cannot_yet_differentiate(new_form):
    def total(w):
        return lax.scan(lambda u, _: (jnp.sin(u * w),) * 2, w, length=400)[1].sum()

    small = jaxmem.shrink(total, MIB, grad=False)
    assert small.plan(W).remedies == ("tile",)
    assert_close(small(W), jax.jit(total)(W))
