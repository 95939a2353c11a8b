"""Figures and budgets are for one device. There are four here."""

import contextlib
import re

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


def two_layers(ws, x):
    return jnp.mean(jnp.tanh(jnp.tanh(x @ ws[0]) @ ws[1]) ** 2)


def data_parallel(kind, rows=4 * 1031):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    ws = [RNG.normal(size=shape).astype("f") / 16 for shape in [(8, 256), (256, 256)]]
    x = RNG.normal(size=(rows, 8)).astype("f")
    return mesh, jax.device_put(
        (ws, x), (NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("data")))
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_step", [False, True])
def test_each_device_tiles_its_own_rows_and_the_gradient_is_summed_once(kind, is_step):
    mesh, args = data_parallel(kind)
    with jax.set_mesh(mesh):
        budget, options = 2 * MIB, {"remedies": ["tile"]}
        if is_step:
            small = jaxmem.shrink(jax.grad(two_layers), budget, **options)
        else:
            small = jax.grad(jaxmem.shrink(two_layers, budget, **options))
        program = jax.jit(small).lower(*args).compile()
        assert_close(program(*args), jax.jit(jax.grad(two_layers))(*args), 1e-3)
    in_loops, outside = program.as_text().split("\nENTRY")
    assert (" while(" in outside, "all-reduce(" in outside) == (True, True)
    assert not re.search(r"all-(reduce|gather|to-all)\(", in_loops)
    assert program.memory_analysis().temp_size_in_bytes < budget


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_maximum_is_merged_once_too_and_its_ties_share_the_gradient(kind):
    def loss(ws, x):
        h = jnp.tanh(x @ ws[0])
        return jnp.mean(h**2) + h.max()

    mesh, (ws, x) = data_parallel(kind)
    rows = np.array(x) / 9
    rows[[0, 1, 700, 2000]] = 1  # ties in one tile, in another tile, and on another device
    x = jax.device_put(rows, x.sharding)
    with jax.set_mesh(mesh):
        small = jax.grad(jaxmem.shrink(loss, MIB // 2, argnums=(0, 1), remedies=["tile"]), (0, 1))
        program = jax.jit(small).lower(ws, x).compile()
        assert_close(program(ws, x), jax.jit(jax.grad(loss, (0, 1)))(ws, x), 1e-3)
    in_loops, outside = program.as_text().split("\nENTRY")
    assert (" while(" in outside, "all-reduce(" in in_loops) == (True, False)


def test_arguments_on_one_device_do_not_take_the_shardings_of_an_earlier_call():
    _, args = data_parallel(AxisType.Auto, 4096)
    small, fresh = (jaxmem.shrink(two_layers, 8 * MIB) for _ in range(2))
    small.plan(*args)
    local = jax.tree.map(np.asarray, args)
    assert small.plan(*local).changes == fresh.plan(*local).changes != ()


def test_weights_that_are_sharded_with_the_rows_stay_sharded():
    mesh, (ws, x) = data_parallel(AxisType.Auto, 4096)
    ws = jax.device_put(ws, NamedSharding(mesh, jax.P("data")))
    small = jax.jit(jaxmem.shrink(jax.grad(two_layers), 2 * MIB, remedies=["tile"]))
    assert "f32[4,256,256]" not in str(small.trace(ws, x).jaxpr)
    assert_close(small(ws, x), jax.grad(two_layers)(ws, x), 1e-3)


def sum_of_squares(x):
    return (x**2).sum()


@pytest.mark.parametrize("how", ["arguments", "in_shardings", "a cast", "an inner jit"])
def test_under_jit_the_plan_is_for_the_real_shardings(how):
    _, (_, x) = data_parallel(AxisType.Auto, 2**16)
    small, plans = jaxmem.shrink(sum_of_squares, x.nbytes), []

    def outer(x):
        plans.append(small.plan(x.astype("float16") if how == "a cast" else x))

    if how == "in_shardings":
        jax.jit(outer, in_shardings=x.sharding).trace(np.asarray(x))
    else:
        jax.jit(jax.jit(outer) if how == "an inner jit" else outer).trace(x)
    assert plans[0].peak_bytes < 0.6 * x.nbytes


def test_other_shardings_get_another_plan():
    mesh, (_, x) = data_parallel(AxisType.Auto, 2**16)
    small = jaxmem.shrink(jax.grad(sum_of_squares), x.nbytes)
    small(x)
    with pytest.raises(jaxmem.BudgetError):
        small(jax.device_put(x, NamedSharding(mesh, jax.P())))


def test_where_the_shardings_are_hidden_it_refuses_only_what_cannot_fit():
    _, (_, x) = data_parallel(AxisType.Auto, 2**16)

    def gradient(budget):
        return jax.jit(lambda x: jax.grad(jaxmem.shrink(sum_of_squares, budget))(x + 1))(x)

    with pytest.warns(RuntimeWarning, match="hides how its arguments are sharded"):
        assert_close(gradient(x.nbytes), 2 * (x + 1))
    with pytest.raises(jaxmem.BudgetError):
        gradient(x.nbytes // 4)
