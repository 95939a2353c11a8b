"""Holders from XLA's own buffers, where the estimate is far off."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from helpers import W, codes, f32, few_parameters, line_of, use_device
from jax import lax

import jaxmem
from jaxmem._src.cost import device
from jaxmem._src.planning.candidate import Candidate


def nested(w):
    def inner(u, _):
        return jnp.sin(u * w), None

    def outer(u, _):
        return lax.scan(inner, u, length=20)[0], None

    return lax.cond(w[0] > 0, lambda: lax.scan(outer, w, length=30)[0], lambda: w).sum()


def layers(w, x):
    for _ in range(3):
        x = jnp.tanh(x @ w)
    return jnp.sort(x).sum()


def places(holders):
    """Each holder that is a twentieth or more, with its lines down to its largest part."""
    total = sum(holder.bytes for holder in holders)
    large = [holder for holder in holders if 20 * holder.bytes >= total]
    return {(holder.stack, holder.steps, *places(holder.parts[:1])) for holder in large}


@pytest.mark.parametrize(
    ("fn", "args"),
    [(few_parameters, (f32(2),)), (nested, (W,)), (layers, (f32(64, 64), f32(8192, 64)))],
)
def test_where_the_estimate_is_right_xlas_buffers_name_the_same_lines(fn, args, monkeypatch):
    estimated = jaxmem.inspect(fn, args)
    monkeypatch.setattr(Candidate, "is_misjudged", True)
    report = jaxmem.inspect(fn, args, confirm=True)
    assert places(report.holders) == places(estimated.holders)
    assert codes(report) == codes(estimated)
    assert sum(holder.bytes for holder in report.holders) == report.confirmed.peak_bytes


def test_buffers_that_the_estimate_misses_get_their_line_and_site(monkeypatch):
    def model(x):
        scale = numpyro.sample("scale", dist.HalfNormal())
        numpyro.sample("y", dist.Normal(x[:, None], scale), obs=x)

    # A GPU's rules fuse the table away. The CPU, which compiles it, stores it.
    use_device(monkeypatch, device.GPU, memory_bytes=2**33, compile_options=())
    report = jaxmem.numpyro.inspect(model, (f32(2000),), budget="1GiB")
    largest, figure = report.holders[0], report.confirmed.peak_bytes
    assert figure > 100 * report.peak_bytes
    assert (largest.site, largest.stack[0].line) == ("y", line_of(model, '"y"'))
    assert (largest.bytes > 0.9 * figure, "f32[2000,2000]" in largest.label) == (True, True)
    assert report.timeline == ()


def test_the_persistent_cache_does_not_hide_xlas_buffers(tmp_path, monkeypatch):
    from jax.experimental.compilation_cache import compilation_cache

    monkeypatch.setattr(Candidate, "is_misjudged", True)
    monkeypatch.setattr("jaxmem._src.planning.candidate.at_peak", lambda needs: [])
    seconds = jax.config.jax_persistent_cache_min_compile_time_secs
    try:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(str(tmp_path))
        reports = [jaxmem.inspect(nested, (W,), confirm=True) for _ in range(2)]
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
        compilation_cache.set_cache_dir(None)
        compilation_cache.reset_cache()
    assert [*tmp_path.iterdir()]
    assert all(report.holders[0].steps == 30 for report in reports)
