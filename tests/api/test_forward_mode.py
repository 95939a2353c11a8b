import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import KIB, THETA, W, assert_close, f32, few_parameters, gradient_peak, rollout
from jax import lax

import jaxmem


def mixed(params):
    def step(i, u):
        return jnp.tanh(
            params["matrix"] @ u * params["scale"] + jnp.abs(params["z"][0] * u[0] + params["z"][1])
        )

    return lax.fori_loop(0, 5, step, jnp.ones(3) + params["empty"].sum())


MIXED = {
    "matrix": jnp.arange(9.0).reshape(3, 3) / 30,
    "scale": 0.7,
    "z": jnp.array([0.1 + 0.2j, 0.3 - 0.1j]),
    "empty": jnp.zeros((0, 2)),
}


@pytest.mark.parametrize("chunk", [None, 1, 5, 100])
def test_the_jacobian_of_a_pytree_matches_for_any_chunk(chunk):
    assert_close(
        jax.jacrev(jaxmem.forward_mode(mixed, chunk=chunk))(MIXED), jax.jacrev(mixed)(MIXED)
    )


def test_memory_does_not_grow_with_the_steps():
    peaks = [
        gradient_peak(jaxmem.forward_mode(functools.partial(few_parameters, steps=n)), THETA)
        for n in (10, 10**6)
    ]
    assert peaks[0] == peaks[1] < 200 * KIB


def test_the_chunk_bounds_the_memory():
    w = f32(10_000)
    assert gradient_peak(jaxmem.forward_mode(rollout, chunk=4), w) < 20 * 40_000
    assert gradient_peak(jaxmem.forward_mode(rollout), w) < 4 * 32 * 40_000


def test_jax_cannot_hoist_the_steps_back_out_of_an_outer_loop():
    def forced(theta, start):
        grid = jnp.linspace(0, 1, 4096)
        return lax.fori_loop(
            0, 1000, lambda i, u: u * jnp.sin(theta[0] + i * grid), start * grid
        ).sum()

    for chunk in 1, 2:
        small = jaxmem.forward_mode(forced, chunk=chunk)
        batches = lambda theta, small=small: lax.map(lambda s: small(theta, s), jnp.ones(3)).sum()  # noqa: E731
        assert gradient_peak(batches, THETA) < 200 * KIB


def test_it_passes_through_a_while_loop():
    def root(a):
        x = lax.while_loop(lambda x: jnp.abs(x * x - a) > 1e-5, lambda x: (x + a / x) / 2, a)
        return x, {"twice": 2 * x}

    gradient, aux = jax.grad(jaxmem.forward_mode(root, has_aux=True), has_aux=True)(4.0)
    assert (gradient, aux["twice"]) == pytest.approx((0.25, 4.0), rel=1e-4)


def starts_at_rest(theta):
    def step(i, v):
        return v + 0.1 * (theta[0] - theta[1] * jnp.linalg.norm(v) * v)

    return lax.fori_loop(0, 20, step, jnp.zeros(2)).sum()


def masks_before_a_root(theta):
    return jnp.sqrt(jnp.where(jnp.array([True, False]), theta, 0.0)).sum()


@pytest.mark.parametrize("fn", [starts_at_rest, masks_before_a_root])
def test_it_is_finite_where_reverse_mode_is_and_plain_forward_mode_is_not(fn):
    assert jnp.isnan(jax.jacfwd(fn)(THETA)).all()
    assert_close(jax.grad(jaxmem.forward_mode(fn))(THETA), jax.grad(fn)(THETA))


def with_data(theta, data):
    return jnp.log(few_parameters(theta / jnp.sqrt(data).mean(), 8, 10)) / data[0], data * theta[0]


def test_arguments_outside_argnums_and_aux_have_their_true_derivatives():
    small, data = jaxmem.forward_mode(with_data, has_aux=True), jnp.array([1.0, 2.0, 3.0])
    assert_close(jax.jacrev(small, (0, 1))(THETA, data), jax.jacrev(with_data, (0, 1))(THETA, data))


def test_a_large_argument_outside_argnums_goes_backwards_with_a_warning():
    small = jaxmem.forward_mode(with_data, has_aux=True)
    with pytest.warns(UserWarning, match="4,096 numbers"):
        got = jax.grad(small, (0, 1), has_aux=True)(THETA, W)
    assert_close(got, jax.grad(with_data, (0, 1), has_aux=True)(THETA, W))


def test_a_gradient_can_be_differentiated_in_reverse_by_another_argument():
    def influence(fn):
        return jax.grad(lambda data: jax.grad(fn, has_aux=True)(THETA, data)[0].sum())(W[:5])

    assert_close(influence(jaxmem.forward_mode(with_data, has_aux=True)), influence(with_data))


def test_a_custom_jvp_keeps_its_rule():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))
    assert jax.grad(jaxmem.forward_mode(lambda x: 3 * rounded(x) + jax.nn.relu(x)))(0.0) == 3.0


def test_a_custom_vjp_is_refused_only_if_the_gradient_passes_through_it():
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    assert jax.grad(jaxmem.forward_mode(lambda x, y: x * halved(y)))(2.0, 3.0) == 3.0
    with pytest.raises(jaxmem.JaxmemError, match=r"custom_vjp at test_forward_mode\.py:\d+"):
        jax.grad(jaxmem.forward_mode(lambda x, y: halved(x) * y))(2.0, 3.0)


def test_a_rule_that_closes_over_an_argument_is_refused():
    def loss(x, scale):
        scaled = jax.custom_jvp(lambda u: scale * u)
        scaled.defjvp(lambda primals, tangents: (scale * primals[0], scale * tangents[0]))
        return scaled(x)

    with pytest.raises(jaxmem.JaxmemError, match="closes over"):
        jax.grad(jaxmem.forward_mode(loss))(1.0, 2.0)


def test_side_effects_are_refused():
    def loud(x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises(jaxmem.JaxmemError, match="would be repeated"):
        jaxmem.forward_mode(loud)(1.0)


@pytest.mark.parametrize("chunk", [0, -1, 2.5, True])
def test_a_bad_chunk_is_refused(chunk):
    with pytest.raises(jaxmem.JaxmemError, match="chunk"):
        jaxmem.forward_mode(rollout, chunk=chunk)


def test_it_passes_through_a_table_lookup():
    def loss(theta):
        grid = jnp.linspace(0.0, 1.0, 8)
        return jnp.interp(theta[0], grid, theta[1] * grid**2)

    assert_close(jax.jit(jax.grad(jaxmem.forward_mode(loss)))(THETA), jax.grad(loss)(THETA))
