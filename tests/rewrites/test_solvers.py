"""Rewrites within solvers, and arrays that are made again where they are read."""

import jax
import jax.numpy as jnp
import pytest
from helpers import KIB, assert_close, codes, line_of, xla_memory
from jax import lax
from jax.scipy.sparse.linalg import cg
from second_order import K, V, forward_over_reverse, last_state, newton

import jaxmem
from jaxmem._src.jaxprs import source, walk
from jaxmem._src.rewrites import inside


@pytest.mark.slow
def test_a_newton_step_by_lineax():
    lineax = pytest.importorskip("lineax")

    def step(k, v):
        gradient = jax.grad(lambda k: last_state(k) + 9 * k @ k)
        tag = lineax.positive_semidefinite_tag
        hessian = lineax.JacobianLinearOperator(lambda k, _: gradient(k), k, tags=tag)
        return lineax.linear_solve(hessian, v, lineax.CG(1e-3, 1e-3)).value

    small = jaxmem.shrink(step, "700KiB", grad=False)
    assert f"while_loop at test_solvers.py:{line_of(step, '.CG(')}" in str(small.plan(K, V))
    assert_close(small(K, V), jax.jit(step)(K, V), 1e-3)
    # A derivative of it is still by lineax's own rule.
    slopes = (jax.jit(jax.grad(lambda v, f=f: f(K, v).sum()))(V) for f in (small, step))
    assert_close(*slopes, 1e-3)


def solved_by_lineax(k, v):
    lineax = pytest.importorskip("lineax")
    product = jax.linearize(jax.grad(lambda k: last_state(k) + 9 * k @ k), k)[1]
    hessian = lineax.FunctionLinearOperator(product, k, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(hessian, v, lineax.CG(0, 0, max_steps=3), throw=False).value


def root_by_optimistix(k, v):
    lineax, optimistix = pytest.importorskip("lineax"), pytest.importorskip("optimistix")
    gmres = lineax.GMRES(1e-2, 1e-2, restart=3, max_steps=2)
    solver = optimistix.Newton(1e-3, 1e-3, linear_solver=gmres)

    def slope(x, _):
        return jax.grad(last_state)(x) + 9 * (x - v)

    return optimistix.root_find(slope, solver, k, max_steps=2, throw=False).value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "v"),
    [(jax.vmap(solved_by_lineax, (None, 0)), jnp.stack([V, K])), (root_by_optimistix, V)],
    ids=["under vmap", "under a custom rule"],
)
def test_a_solve_by_lineax_is_opened_wherever_it_stands(fn, v):
    small = jax.jit(jaxmem.shrink(fn, "1500KiB", grad=False)).lower(K, v).compile()
    assert small.memory_analysis().temp_size_in_bytes < 1500 * KIB
    assert_close(small(K, v), jax.jit(fn)(K, v), 1e-3)


@pytest.mark.slow
def test_a_report_sees_the_residuals_that_lineax_reads():
    report = jaxmem.inspect(solved_by_lineax, (K, V), budget="1MiB", grad=False, confirm=False)
    assert codes(report)[0] == "loop-residuals"
    assert report.peak_bytes > 0.9 * xla_memory(solved_by_lineax, K, V).temp_size_in_bytes


@pytest.mark.slow
def test_lineaxs_solve_may_sum_over_the_devices_of_a_shard_map():
    lineax = pytest.importorskip("lineax")

    def own(k, v):
        def product(x):
            return forward_over_reverse(last_state)(k, x) + 9 * x + lax.psum(x, "i") / 99

        matrix = lineax.FunctionLinearOperator(product, k, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(matrix, v, lineax.CG(0, 0, max_steps=3), throw=False).value

    mesh, rows = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    program = jax.shard_map(own, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    small = jaxmem.shrink(program, "700KiB", grad=False)
    assert small.plan(K, V).remedies == ("checkpoint-loop",)
    assert_close(small(K, V), jax.jit(program)(K, V), 1e-3)


@pytest.mark.slow
def test_a_solver_for_several_right_hand_sides_stops_each_at_its_own_step():
    def solve(k, vs):
        product = jax.linearize(jax.grad(last_state), k)[1]

        def damped(x):
            return product(x) + (9 + 8 * V) * x

        return jax.vmap(lambda v: cg(damped, v, atol=1.0, maxiter=4)[0])(vs)

    vs = jnp.stack([V, V / 6, V / 99])  # the last is within the tolerance from the start
    small = jaxmem.shrink(solve, "1MiB", grad=False)
    assert "made again inside" in str(small.plan(K, vs))
    assert_close(got := small(K, vs), jax.jit(solve)(K, vs), 1e-3)
    assert not got[2].any()


def at_the_minimum(rate, k):
    """A value whose gradient comes from the implicit function theorem."""

    def iterate(f, x):
        return lax.fori_loop(0, 3, lambda i, x: x - f(x) / 18, x)

    def solve(g, y):
        return lax.custom_linear_solve(
            g, y, lambda g, y: iterate(lambda x: g(x) - y, y / 18), symmetric=True
        )

    slope = jax.grad(lambda x: last_state(x) + (9 + rate) @ (x - k) ** 2)
    return lax.custom_root(slope, k, iterate, solve) @ V


@pytest.mark.slow
@pytest.mark.parametrize("is_loss", [True, False])
def test_loops_within_a_root_finder_are_checkpointed(is_loss):
    plain = jax.grad(at_the_minimum)
    small = jaxmem.shrink(at_the_minimum if is_loss else plain, 700 * KIB, grad=is_loss)
    small = jax.jit(jax.grad(small) if is_loss else small).lower(V, K).compile()
    assert small.memory_analysis().temp_size_in_bytes < 700 * KIB < 403 * K.nbytes
    assert_close(small(V, K), jax.jit(plain)(V, K), 1e-3)


@pytest.mark.slow
def test_a_rewritten_root_finder_is_still_differentiated_by_its_rule():
    small = jaxmem.shrink(at_the_minimum, 700 * KIB, grad=False)
    assert "checkpoint-loop" in small.plan(V, K).remedies
    assert_close(*(jax.jit(jax.grad(f))(V, K) for f in (small, at_the_minimum)), 1e-4)


def solved_beside(make):
    """A loop that reads a large table, which `make` computes outside it."""

    def program(k):
        table = make(jnp.sin(jnp.outer(k, V)))
        return lax.fori_loop(0, 3, lambda i, u: jnp.tanh(table @ u), k)

    return program


def test_an_array_that_is_compared_with_its_own_maximum_is_made_only_once():
    program = solved_beside(lambda x: jnp.where(x == x.max(1, keepdims=True), x, 0))
    jaxpr = jax.make_jaxpr(program)(K)
    moved = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(jaxpr)
    assert "sin" in [eqn.primitive.name for eqn in moved.eqns]
    plain = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(
        jax.make_jaxpr(solved_beside(jnp.cos))(K)
    )
    assert "sin" not in [eqn.primitive.name for eqn in plain.eqns]


def test_a_sum_over_devices_is_not_moved_into_a_branch_that_only_some_take():
    def own(k):
        table = lax.psum(jnp.sin(jnp.outer(k, V)), "i")
        return lax.cond(k[0] < 0, lambda: table @ V * k, lambda: k)

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    program = jax.shard_map(own, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    moved = inside._Mover(source.UserCode(), 100 * KIB).jaxpr(jax.make_jaxpr(program)(K))
    (sum_over_devices,) = (e for e in walk.equations(moved) if "psum" in e.eqn.primitive.name)
    assert "cond" not in [each.primitive.name for each in sum_over_devices.outwards()]


def test_a_batch_that_is_linearised_outside_a_solver_is_tiled_inside():
    xs = jnp.sin(jnp.arange(8192 * 4.0)).reshape(-1, 4)
    step = newton(lambda w: jnp.mean(jnp.tanh(jnp.tanh(xs @ w.reshape(4, -1))) ** 2))
    small = jaxmem.shrink(step, "3MiB", grad=False)
    assert f"while_loop at second_order.py:{line_of(newton, 'cg(')}" in str(small.plan(K, V))
    assert_close(small(K, V), step(K, V), 1e-3)
