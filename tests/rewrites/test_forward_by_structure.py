import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MIB, assert_close, gradient_peak
from jax import lax

import jaxmem

ROWS = 40
THETA = jnp.linspace(0.2, 0.9, 2 * ROWS).reshape(ROWS, 2)


def walk(left, right, steps=300, width=64):
    def step(i, u):
        return u + left * (jnp.roll(u, -1) - u) / 2 + right * (jnp.roll(u, 1) - u) / 2

    return lax.fori_loop(0, steps, step, jnp.full(width, 1e-12).at[width // 2].set(1.0))


def by_row(theta):
    return jnp.log(jax.vmap(walk)(*theta.T)[:, 30]).sum()


def with_a_shared_parameter(theta):
    return jnp.log(jax.vmap(walk, (0, None))(theta[:, 0], theta[:, 1].mean())[:, 30]).sum()


def with_a_total_in_the_loop(theta):
    rates = theta[:, :1]

    def step(carry, t):
        u, total = carry
        u += rates * jnp.sin(jnp.roll(u, 1, 1) + t) / 9
        return (u, total + jnp.mean(u**2)), None

    return lax.scan(step, (jnp.ones((ROWS, 64)), 0.0), jnp.linspace(0, 1, 300))[0][1]


def through_a_waist(theta):
    a, b = jnp.tanh(theta).mean(0)
    rates = a * jnp.linspace(0, 1, 4096) + b / 9
    return jnp.sin(walk(rates, rates[::-1], width=4096)).sum() + jnp.sum(theta**2)


def indexed_inside_the_loop(theta):
    def one(row):
        def step(i, u):
            return u + theta[row, 0] * (jnp.roll(u, 1) - u) + theta[row][1] * jnp.sin(u) / 9

        return lax.fori_loop(0, 300, step, jnp.linspace(0, 1, 2048))[7]

    return lax.map(one, jnp.arange(ROWS)).sum() + one(3)


def in_each_step_of_a_map(theta):
    return lax.map(lambda row: jnp.log(walk(*row, width=1024)[510]), theta).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (by_row, "2 numbers in each of 40 rows"),
        (with_a_shared_parameter, "2 numbers in each of 40 rows"),
        (with_a_total_in_the_loop, "1 number in each of 40 rows"),
        (through_a_waist, "for 2 numbers"),
        (indexed_inside_the_loop, "for 2 numbers"),
        (in_each_step_of_a_map, "for 2 numbers"),
    ],
)
def test_few_tangents_serve_many_parameters(loss, words):
    small = jaxmem.shrink(loss, 2 * MIB, remedies=["forward-mode", "roll-loop"])
    assert words in small.plan(THETA).changes[0]
    assert gradient_peak(small, THETA) <= 2 * MIB < gradient_peak(loss, THETA)
    assert_close(*(jax.jit(jax.value_and_grad(f))(THETA) for f in (small, loss)))


def test_second_derivatives_are_jaxs_own():
    def curvature(f):
        return jax.jit(lambda theta: jax.jvp(jax.grad(f), (theta,), (jnp.cos(theta),)))(THETA)

    assert_close(curvature(jaxmem.shrink(by_row, MIB, remedies="forward-mode")), curvature(by_row))


def test_rows_that_the_loop_couples_are_not_taken_apart():
    def loss(x):
        return lax.fori_loop(0, 300, lambda i, u: jnp.sin(u * x + u.mean()), x).sum()

    assert jaxmem.shrink(loss, MIB).plan(jnp.ones(4096)).remedies == ("checkpoint-loop",)


def test_a_tangent_that_overflows_in_one_row_falls_back():
    def loss(w):
        v = lax.fori_loop(0, 200, lambda i, v: w * v + w - lax.stop_gradient(w), 0 * w)
        return lax.fori_loop(0, 200, lambda i, v: v / 512 + jnp.sin(w), v).sum()

    w = jnp.full(4096, 0.5).at[7].set(64.0)
    small = jaxmem.shrink(loss, MIB, remedies=["forward-mode", "roll-loop"])
    assert "in each of 4,096 rows" in small.plan(w).changes[0]
    assert_close(jax.grad(small)(w), jax.grad(loss)(w))


def test_an_infinite_cotangent_that_the_loop_masks_gives_no_nan():
    def loss(theta):
        rate = theta.mean()

        def step(i, p):
            return (p + rate * (jnp.roll(p, 1) - p)).at[0].set(0.0)

        return jnp.sqrt(lax.fori_loop(0, 100, step, jnp.ones(4096))).sum()

    small, theta = jaxmem.shrink(loss, MIB), THETA / 9
    assert small.plan(theta).remedies == ("forward-mode",)
    assert_close(jax.grad(small)(theta), jax.grad(loss)(theta))


def test_a_jacobian_that_would_underflow_meets_its_large_cotangent():
    def loss(w):
        return jnp.log(
            lax.fori_loop(0, 120, lambda i, v: v * (0.5 + w / 1e5), jnp.ones(4096))
        ).sum()

    w, small = jnp.zeros(4096), jaxmem.shrink(loss, MIB, remedies=["forward-mode", "roll-loop"])
    assert "1 number in each" in small.plan(w).changes[0]
    np.testing.assert_allclose(jax.grad(small)(w), 120 * 2 / 1e5, rtol=1e-4)
