"""A scan that skips its work with a cond, in the place of a while loop."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, gradient_peak, shrunk
from jax import lax

import jaxmem
from jaxmem._src.jaxprs import walk


@jax.custom_vjp
def damped(x):
    return x


damped.defvjp(lambda x: (x, None), lambda _, g: (0.9 * g,))


def settle(p, rule=lambda x: x):
    def update(u, left, key):
        key, subkey = jax.random.split(key)
        table = jnp.sin(p[0] * u[:, None] * u + jax.random.uniform(subkey))
        # The slope of the root is infinite once the loop has ended.
        return rule(table.mean(0)) + 0.1 * jnp.sqrt(left * p[1]), left - 1, key

    def step(state, _):
        return lax.cond(state[1] > 0, update, lambda *state: state, *state), state[0][0]

    start = jnp.linspace(0.0, 1.0, 32), (10 * p[1]).astype(int), jax.random.key(0)
    (u, *_), firsts = lax.scan(step, start, length=200)
    return u.var() + firsts.mean()


P = jnp.array([0.8, 0.45])
ROWS = jnp.array([[0.8, 0.45], [0.3, 0.95]])
USES = {
    "grad": lambda f: jax.value_and_grad(f)(P),
    "hessian": lambda f: jax.hessian(f)(P),
    "grad of grad": lambda f: jax.grad(lambda p: jax.grad(f)(p).sum())(P),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f))(ROWS),
    "grad of vmap": lambda f: jax.grad(lambda rows: jax.vmap(f)(rows).sum())(ROWS),
}


@pytest.fixture(scope="module", params=[("each step", 12), ("checkpoints", 48)], ids=str)
def small(request):
    schedule, saving = request.param
    shrunk = jaxmem.shrink(settle, gradient_peak(settle, P) // saving, remedies="checkpoint-loop")
    assert schedule in str(shrunk.plan(P))
    return shrunk


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_has_the_same_derivatives(small, use):
    want = jax.jit(lambda: use(settle))()
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(want))
    assert_close(jax.jit(lambda: use(small))(), want, 1e-3)


def test_no_table_leaves_a_branch(small):
    def widest(fn):
        conds = walk.find(jax.make_jaxpr(jax.grad(fn))(P), "cond")
        return max(var.aval.size for found in conds for var in found.eqn.outvars)

    assert (widest(settle), widest(small)) == (32 * 32, 32)


def test_a_custom_vjp_in_the_branch_is_kept():
    def loss(p):
        return settle(p, damped)

    small = jaxmem.shrink(loss, gradient_peak(loss, P) // 12)
    assert_close(jax.jit(jax.grad(small))(P), jax.jit(jax.grad(loss))(P))


def test_a_branch_in_a_loop_in_a_custom_jvp_rule():
    def simulate(w):
        def step(i, u):
            return lax.cond(i < 70, lambda u: jnp.sin(u * w) * jnp.cos(u) + w, lambda u: u, u)

        return lax.fori_loop(0, 100, step, w).sum()

    halved = jax.custom_jvp(simulate)
    halved.defjvp(lambda xs, ts: (simulate(*xs), 0.5 * jax.jvp(simulate, xs, ts)[1]))
    w = jnp.linspace(0.1, 0.9, 512)
    small = shrunk(lambda w: halved(w), (w,), ["checkpoint-loop"])
    assert_close(jax.jit(jax.grad(small))(w), jax.jit(jax.grad(halved))(w))
