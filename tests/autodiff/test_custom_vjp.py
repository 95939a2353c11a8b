"""A custom_vjp that is not linear sees the same cotangents as in plain JAX, and never a part."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generator.prelude import damped, squashed
from helpers import W, assert_close, coupled, f32, gradient_peak, line_of, shrunk, use_device
from jax import lax
from jax.experimental.ode import odeint

import jaxmem

RNG = np.random.default_rng(0)
X, WEIGHTS, V = (jnp.asarray(RNG.normal(size=s), jnp.float32) for s in [(400, 8), (8, 32), 96])
ROWS = jnp.linspace(0.5, 1.5, 12)


def on_shared_weights(w, wrap):
    return jnp.sin(wrap(lambda w, x: jnp.tanh(jnp.tanh(x @ squashed(w)) @ w.T @ w))(w, X)).sum()


def read_along_two_axes(v, wrap):
    def block(v):
        table = squashed(jnp.sin(v[:, None] * V + v))
        return jnp.cos(table + table.T)

    return jnp.sin(jnp.sin(wrap(block)(v))).sum()


@pytest.mark.parametrize(("fn", "x"), [(on_shared_weights, WEIGHTS), (read_along_two_axes, V)])
def test_tiles_of_a_checkpointed_block(fn, x):
    def fn(x, block=fn):
        return block(x, jax.checkpoint) + jnp.sin(x.ravel()[:96, None] * X[:, 0]).var()

    small = shrunk(fn, [x], ["tile"], 0.8)
    assert_close(jax.jit(jax.grad(small))(x), jax.jit(jax.grad(fn))(x), 1e-3)


def in_a_loop(rule):
    return lambda w, x: lax.fori_loop(0, 3, lambda i, u: jnp.sin(u * rule(w)), x)


SHARED = {
    "directly": lambda w, x: x * squashed(w),
    "in calls": jax.jit(
        jax.checkpoint(lambda w, x: x * squashed(2 * squashed(w)) + squashed(x * w))
    ),
    "in a loop": in_a_loop(squashed),
    "past a barrier": lambda w, x: x * squashed(lax.optimization_barrier((w, x))[0]),
    "in a branch": lambda w, x: lax.cond(w > 0, lambda: x * squashed(w), lambda: x),
}


@pytest.mark.filterwarnings("ignore:The gradient of jaxmem")
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("over", "size"), [(jaxmem.map, 1), (jaxmem.sum_map, 5)])
def test_a_map_gives_the_gradient_of_vmap_at_any_batch_size(name, over, size):
    def gradient(over):
        return jax.jit(jax.grad(lambda w: over(functools.partial(SHARED[name], w), ROWS).sum()))(
            0.7
        )

    want = gradient(lambda f, xs: jax.vmap(f)(xs))
    assert_close(gradient(functools.partial(over, batch_size=size)), want)


def test_a_map_says_so_if_a_rule_needs_all_the_rows_at_once():
    def loss(w, xs, rule=squashed, **options):
        return jaxmem.sum_map(lambda x: in_a_loop(rule)(w, jnp.outer(x, x)).sum(), xs, **options)

    line = line_of(in_a_loop, "fori_loop")
    args = 0.7, f32(1000, 32)
    with pytest.raises(jaxmem.BudgetError, match=rf"custom_vjp at test_custom_vjp.py:{line}"):
        gradient_peak(functools.partial(loss, budget="1MiB"), *args)
    with pytest.warns(UserWarning, match="all the rows at once"):
        jax.eval_shape(jax.grad(functools.partial(loss, batch_size=10)), *args)
    assert gradient_peak(functools.partial(loss, budget="1MiB"), *args, argnums=1) <= 2**20
    assert gradient_peak(functools.partial(loss, rule=damped, budget="1MiB"), *args) <= 2**20


@pytest.mark.parametrize("pairs", ["all", "i<j"])
def test_pairwise_sum_gives_the_gradient_of_the_double_loop(pairs, monkeypatch):
    use_device(monkeypatch, widest_pair_tile=3)
    decayed = jax.custom_vjp(lambda x: x)  # its cotangent is not zero even for a pair left out
    decayed.defvjp(lambda x: (x, x), lambda x, ct: (ct + 0.1 * x,))

    def term(w, a, b):
        return squashed(w) * squashed(a) * decayed(b * w)

    def plain(w, xs):
        i, j = np.triu_indices(7, 1) if pairs == "i<j" else np.indices((7, 7)).reshape(2, -1)
        return lax.map(lambda pair: term(w, *pair), (xs[i], xs[j])).sum()

    def ours(w, xs):
        return jaxmem.pairwise_sum(functools.partial(term, w), xs, pairs=pairs)

    assert_close(*(jax.jit(jax.grad(f, (0, 1)))(0.7, ROWS[:7]) for f in (ours, plain)))


def rule_inside(w, x, fori_loop=lax.fori_loop):
    return fori_loop(0, 200, lambda i, u: 0.9 * u + 0.1 * jnp.sin(u * squashed(w)), x * V).sum()


def rule_after(w, x, fori_loop=lax.fori_loop):
    u, shared = fori_loop(0, 5, lambda i, c: (jnp.sin(c[0] * w), jnp.cos(c[1] * w)), (x, w))
    return u * squashed(shared)


def rule_in_a_map(w, x, over=lambda f, xs: jax.vmap(f)(xs)):
    return over(lambda row: x * squashed(row * w), ROWS).sum()


def rule_in_segments(w, x):
    u = x * V
    for width in range(20, 28):
        u = jnp.tanh(jnp.sin(jnp.outer(u, V[:width] * squashed(w)))).mean(1)
    return u.sum()


@pytest.mark.parametrize(
    ("plain", "build"),
    [
        (rule_inside, lambda: functools.partial(rule_inside, fori_loop=jaxmem.fori_loop)),
        (rule_inside, lambda: shrunk(rule_inside, [0.7, 1.0], ["checkpoint-loop"], 0.07)),
        (rule_after, lambda: functools.partial(rule_after, fori_loop=jaxmem.fori_loop)),
        (rule_in_a_map, lambda: functools.partial(rule_in_a_map, over=jaxmem.map)),
        (rule_in_segments, lambda: shrunk(rule_in_segments, [0.7, 1.0], ["checkpoint-segments"])),
    ],
)
@pytest.mark.slow
def test_under_an_outer_vmap_it_sees_the_sum_over_the_lanes(plain, build):
    def gradient(fn):
        return jax.jit(jax.grad(lambda w: jax.vmap(fn, (None, 0))(w, ROWS).sum()))(0.7)

    assert_close(gradient(build()), gradient(plain), 1e-3)


def test_forward_mode_leaves_it_to_reverse_mode_where_another_argument_reaches_it():
    def loss(theta, data):
        hidden = squashed(data)
        return jnp.sin(theta * hidden).sum(), hidden

    def gradient(fn):
        return jax.grad(lambda *args: sum(map(jnp.sum, fn(*args))), (0, 1))(0.7, ROWS)

    assert_close(gradient(jaxmem.forward_mode(loss, has_aux=True)), gradient(loss))


def solve(rate):
    return odeint(lambda y, t: -rate * y, jnp.ones(1), np.linspace(0, 1, 3))[-1, 0]


def test_a_solver_on_shared_values_needs_no_single_batch():
    def row(w, x):
        return solve(w) * x + in_a_loop(solve)(w, x)

    def gradient(over):
        return jax.jit(jax.grad(lambda w: over(functools.partial(row, w), ROWS).sum()))(0.7)

    with warnings.catch_warnings(action="error"):
        got = gradient(functools.partial(jaxmem.map, batch_size=4))
    assert_close(got, gradient(lambda f, xs: jax.vmap(f)(xs)), 1e-3)


def test_a_rule_on_one_pair_gives_no_pair_its_own_copy_of_the_weights():
    def loss(w, xs):
        return jaxmem.pairwise_sum(lambda a, b: squashed(a @ w @ b), xs, budget="300KiB")

    assert gradient_peak(loss, f32(128, 128), f32(20, 128)) <= 300 * 2**10


def test_a_backward_pass_that_is_planned_whole_leaves_a_clipping_rule_the_sum_over_a_vmap():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, ct: (jnp.tanh(3e3 * ct),))
    hidden = jax.custom_vjp(lambda w: coupled(w))
    hidden.defvjp(lambda w: (coupled(w), w), lambda w, ct: jax.vjp(coupled, w)[1](ct))

    def loss(w, x):
        return hidden(clipped(w) * x)

    small = jaxmem.shrink(loss, "2MiB")
    assert "computes the loss again" in str(small.plan(W, 1.0))
    xs = jnp.array([1.0, 0.5, 2.0])
    assert_close(
        *(jax.grad(lambda w, f=f: jax.vmap(f, (None, 0))(w, xs).sum())(W) for f in (small, loss)),
        1e-3,
    )


def test_a_tiled_rule_keeps_its_pullback_when_it_is_differentiated_by_another_operand():
    @jax.custom_vjp
    def product(x, y):
        return jnp.sin(x * y)

    product.defvjp(
        lambda x, y: (jnp.sin(x * y), (x, y, jnp.cos(x * y))),
        lambda saved, ct: (ct * saved[1] * saved[2], ct * saved[0] * saved[2]),
    )

    def loss(a, b):
        return jnp.tanh(product(*jnp.broadcast_arrays(a[:, None], b))).sum(1).var()

    a, b = W[:512], W[512:1024]
    small = jaxmem.shrink(loss, "400KiB", argnums=(0, 1), remedies="tile")
    pullback = jax.vjp(lambda a: small(a, b), a)[1]
    assert_close(jax.grad(small, 1)(a, b), jax.grad(loss, 1)(a, b), 1e-3)
    assert_close(pullback(1.0)[0], jax.grad(loss)(a, b), 1e-3)
