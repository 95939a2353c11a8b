"""Where `shrink` chooses forward mode by itself, the gradient is that of reverse mode."""

import jax
import jax.numpy as jnp
import pytest
from helpers import THETA, assert_close, few_parameters, gradient_peak
from jax import lax

import jaxmem


def forgotten_chaos(rate):
    """From a rate of about 3.6 the tangents overflow, and the second loop then damps them away."""
    u = lax.fori_loop(0, 300, lambda i, u: rate * u * (1 - u), jnp.linspace(0.1, 0.9, 5000))
    return lax.fori_loop(0, 300, lambda i, u: 0.3 * u + 0.01 * rate * jnp.cos(u), u).sum()


def over_rates(transform):
    return lambda fn: lambda rate: transform(fn)(jnp.array([rate, 2.0]))


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        over_rates(lambda fn: jax.vmap(jax.grad(fn))),
        over_rates(lambda fn: jax.grad(lambda rates: jax.vmap(fn)(rates).sum())),
    ],
    ids=["grad", "vmap of grad", "grad of vmap"],
)
def test_a_tangent_that_overflows(transform):
    small = jaxmem.shrink(forgotten_chaos, "2MiB", remedies=["forward-mode"])
    assert jnp.isnan(jax.jacfwd(forgotten_chaos)(3.9))
    ours, plain = (jax.jit(transform(fn)) for fn in (small, forgotten_chaos))
    for rate in 2.5, 3.9:
        assert_close(ours(rate), plain(rate))


def test_the_fallback_is_within_the_budget():
    small = jaxmem.shrink(forgotten_chaos, "2MiB", remedies=["forward-mode"])
    assert gradient_peak(small, 3.9) <= 2 * 2**20 < gradient_peak(forgotten_chaos, 3.9)


def test_a_second_derivative_is_reverse_modes_too():
    small = jaxmem.shrink(few_parameters, "1MiB", remedies=["forward-mode"])
    assert_close(jax.jit(jax.hessian(small))(THETA), jax.jit(jax.hessian(few_parameters))(THETA))


def straight(rate):
    u = jnp.linspace(0, 1, 20_000)
    for i in range(30):
        u = jnp.sort(jnp.sin(u * rate)) ** (1 + i % 7) if i % 3 else jnp.cumsum(u) * rate / 1e4
    return u.sum()


def test_with_no_room_to_fall_back_it_is_the_last_resort_and_raises_in_the_place_of_nan():
    budget = gradient_peak(jaxmem.forward_mode(forgotten_chaos), 3.9) + 4096
    small = jaxmem.shrink(forgotten_chaos, budget, remedies=["forward-mode", "checkpoint-loop"])
    assert "a gradient that is not finite raises" in str(small.plan(3.9))
    for gradient in jax.grad(small), lambda x: jax.vmap(jax.grad(small))(jnp.array([x, 2.0]))[0]:
        assert_close(gradient(2.5), jax.grad(forgotten_chaos)(2.5))
        with pytest.raises(Exception, match="Reverse mode might give a number"):
            gradient(3.9).block_until_ready()
    assert jnp.isnan(jax.grad(small)(5.0))  # so is the value, which needs no error

    named = jaxmem.shrink(forgotten_chaos, budget, remedies=["forward-mode"])
    assert "gives NaN if a tangent overflows" in str(named.plan(3.9))


def test_without_loops_it_is_never_chosen_for_a_loss_that_fits():
    assert "forward-mode" not in jaxmem.shrink(straight).plan(1.1).remedies


def test_nor_through_a_solver_that_stops_early():
    def loss(theta):
        def step(u, _):
            def matrix(v):
                return v + 20 * theta[0] * (2 * v - jnp.roll(v, 1) - jnp.roll(v, -1))

            return jax.scipy.sparse.linalg.cg(matrix, u + jnp.sin(theta[1] * u), maxiter=3)[0], None

        return jnp.sum(lax.scan(step, jnp.sin(jnp.linspace(0, 60, 1000)), length=100)[0] ** 2)

    with pytest.raises(jaxmem.BudgetError, match=r"solver at test_fallback.py:\d+ may stop early"):
        jaxmem.shrink(loss, "300KiB", remedies=["forward-mode", "roll-loop"]).plan(THETA)
