"""Figures and budgets are for one device. There are four here."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, assert_close, rollout
from jax.sharding import AxisType, NamedSharding

import jaxmem

RNG = np.random.default_rng(0)


def looped(w, x):
    return jax.lax.fori_loop(0, 200, lambda i, u: u + 0.01 * jnp.sin(u * w.mean(1)), x).mean()


def wide(w, x):
    return jax.nn.logsumexp(jnp.tanh(x @ w), axis=1).mean()


def on_each_device(fn, mesh):
    def mapped(w, x):
        return jax.lax.pmean(fn(w, x), "data")

    return jax.shard_map(mapped, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())


@pytest.fixture(params=["explicit", "automatic", "explicit shard_map", "automatic shard_map"])
def spread(request):
    """From a loss to the function and its arguments."""
    is_explicit = "explicit" in request.param
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit if is_explicit else AxisType.Auto,))
    w = jax.device_put(RNG.normal(size=(8, 1024)).astype("f"), NamedSharding(mesh, jax.P()))
    x = jax.device_put(RNG.normal(size=(2048, 8)).astype("f"), NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh) if is_explicit else contextlib.nullcontext():
        yield lambda fn: (on_each_device(fn, mesh) if "map" in request.param else fn, (w, x))


def compiled(fn, args):
    program = jax.jit(jax.value_and_grad(fn, (0, 1))).lower(*args).compile()
    memory = program.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return program, peak


@pytest.mark.parametrize("loss", [looped, wide])
def test_figures_and_budgets_are_for_each_device(spread, loss, request):
    fn, args = spread(loss)
    plain, peak = compiled(fn, args)
    report = jaxmem.inspect(fn, args, argnums=(0, 1))
    assert report.peak_bytes == pytest.approx(peak, rel=0.25)
    assert ("asked XLA" in str(report)) == ("automatic" in request.node.name)

    small = jaxmem.shrink(fn, MIB, argnums=(0, 1))
    assert small.plan(*args).remedies
    program, peak = compiled(small, args)
    assert peak <= MIB
    assert "all-gather" not in program.as_text()
    got, want = program(*args), plain(*args)
    assert_close(got, want)
    assert got[1][1].sharding.is_equivalent_to(want[1][1].sharding, 2)


def test_tiles_need_no_gather_where_jit_hides_the_sharding():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    x = jax.device_put(RNG.normal(size=(2048, 8)).astype("f"), NamedSharding(mesh, jax.P("data")))

    def loss(w, x):
        return (jnp.tanh(x @ w) * jnp.arange(2048.0)[:, None]).var(1).mean()

    args = jnp.asarray(RNG.normal(size=(8, 1024)), "float32"), x
    program, peak = compiled(jaxmem.shrink(loss, MIB, argnums=(0, 1)), args)
    assert (peak <= MIB, "all-gather" in program.as_text()) == (True, False)
    assert_close(program(*args), compiled(loss, args)[0](*args), 1e-3)


def test_shrink_inside_pmap():
    ws = jnp.linspace(0.1, 0.9, 4 * 4096).reshape(4, -1)
    assert_close(
        jax.pmap(jax.grad(jaxmem.shrink(rollout, MIB)))(ws), jax.vmap(jax.grad(rollout))(ws)
    )
