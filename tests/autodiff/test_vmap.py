"""Mapped first and differentiated later, where JAX trusts a custom rule to be laid out alike.

The lanes are as many as the steps and the entries, so that a mixed-up axis raises no error.
"""

import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, gradient_peak
from jax import lax

import jaxmem

N = 24
ROWS = jax.random.uniform(jax.random.key(0), (N, N))
WEIGHTS = jax.random.uniform(jax.random.key(1), (N,))


def simulate(start, rate, scan=lax.scan):
    def step(carry, x):
        u, time, count = carry
        u = jnp.sin(rate * u[:, None] * u + time).mean(0) + x
        return (u, time + 0.1 * rate, count + 1), (u[0], time, u.argmax(), count)

    (u, time, count), (firsts, times, places, counts) = scan(step, (start, 0.0, 0), WEIGHTS)
    return u[0] * time / count + jnp.sum(WEIGHTS * firsts * times * (places + counts))


def converge(start, rate, while_loop=None):
    def step(state):
        return jnp.sin(state[0] * rate), state[1] * rate, state[2] + 1

    if while_loop is None:
        u, scale, count = lax.fori_loop(0, 5, lambda i, state: step(state), (start, 1.0, 0))
    else:
        u, scale, count = while_loop(lambda state: state[2] < 5, step, (start, 1.0, 0))
    return u @ WEIGHTS * scale / count


def mapped(start, rate, map=lambda f, xs: jax.vmap(f)(xs)):
    waves, rates = map(lambda x: (jnp.sin(start * x * rate).sum(), x * rate), WEIGHTS)
    return WEIGHTS @ (waves * rates)


def with_aux(start, rate, wrap=lambda fn, **options: fn):
    def loss(start, rate):
        return jnp.outer(start, WEIGHTS).T[0] * rate, (WEIGHTS * rate, WEIGHTS.argsort())

    values, (rates, order) = wrap(loss, argnums=(0, 1), has_aux=True)(start, rate)
    return values @ (rates * order)


def shrunk(remedy, saving):
    budget = gradient_peak(simulate, ROWS[0], 0.7, argnums=(0, 1)) // saving
    return jaxmem.shrink(simulate, budget, argnums=(0, 1), remedies=remedy)


def using(fn, **options):
    return lambda: functools.partial(fn, **options)


CASES = {
    "scan": (simulate, using(simulate, scan=functools.partial(jaxmem.scan, checkpoints=3))),
    "scan, sized": (simulate, using(simulate, scan=functools.partial(jaxmem.scan, budget="1MiB"))),
    "while_loop": (converge, using(converge, while_loop=jaxmem.while_loop)),
    "map": (mapped, using(mapped, map=functools.partial(jaxmem.map, budget="1MiB"))),
    "forward_mode": (with_aux, using(with_aux, wrap=jaxmem.forward_mode)),
    "checkpoint-loop": (simulate, lambda: shrunk("checkpoint-loop", 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_of_a_jitted_function_under_vmap(case):
    def gradient(fn):
        def loss(rows, rate):
            return jax.vmap(jax.jit(fn), (0, None))(rows, rate) @ WEIGHTS

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(ROWS, 0.7)

    plain, build = CASES[case]
    assert_close(gradient(build()), gradient(plain), 1e-3)


def test_two_vmaps_over_different_arguments():
    def gradient(fn):
        table = jax.vmap(jax.jit(jax.vmap(jax.jit(fn), (0, None))), (None, 0))
        return jax.jit(jax.grad(lambda *args: WEIGHTS @ table(*args) @ ROWS[0], (0, 1)))

    plain, build = CASES["scan"]
    assert_close(gradient(build())(ROWS, WEIGHTS), gradient(plain)(ROWS, WEIGHTS), 1e-3)


def test_a_counter_stays_unmapped():
    def count(x):
        return jaxmem.fori_loop(0, 9, lambda i, state: (state[0] * x, state[1] + 1), (x, 0))[1]

    assert jax.vmap(count, out_axes=None)(WEIGHTS) == 9


def test_a_linear_loop_can_be_transposed():
    def total(xs):
        return jaxmem.sum_map(lambda x: 3 * x, xs, budget="1MiB")

    assert_close(jax.linear_transpose(total, WEIGHTS)(1.0), (jnp.full(N, 3.0),))


@pytest.mark.parametrize("case", CASES)
def test_a_named_vmap_that_maps_none_of_its_arguments(case):
    def gradient(fn):
        def loss(start, rate):
            lane = jax.jit(lambda weight: weight * fn(start, rate))
            return jax.vmap(lane, axis_name="lanes")(WEIGHTS).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(ROWS[0], 0.7)

    plain, build = CASES[case]
    assert_close(gradient(build()), gradient(plain), 1e-3)


COLLECTIVES = {
    "psum": lambda u: lax.pmean(u, "lanes"),
    "ppermute": lambda u: lax.ppermute(u, "lanes", [(0, 1), (1, 0)]),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_forward_mode_is_not_used_across_lanes(name):
    def loss(p):
        def step(i, u):
            return 0.99 * u + 0.01 * jnp.sin(p[0] * u + p[1] * COLLECTIVES[name](u))

        return lax.fori_loop(0, 500, step, jnp.linspace(0, 1, 1000)).mean()

    def gradient(fn):
        return jax.jit(jax.grad(lambda ps: jax.vmap(fn, axis_name="lanes")(ps)[0]))(ROWS[:2, :2])

    assert_close(gradient(jaxmem.shrink(loss, "100KB")), gradient(loss))
    with pytest.raises(jaxmem.JaxmemError, match=rf"the {name} at test_vmap.py:\d+ passes values"):
        gradient(jaxmem.forward_mode(loss))


def test_forward_mode_may_ask_for_its_lane():
    def gradient(wrap):
        lane = wrap(lambda x: jnp.sin(x * lax.axis_index("lanes")).sum())
        return jax.grad(lambda rows: jax.vmap(lane, axis_name="lanes")(rows) @ WEIGHTS)(ROWS)

    assert_close(gradient(jaxmem.forward_mode), gradient(jax.jit))


@jax.custom_vjp
def damped(x):
    return jnp.sin(x)


damped.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (0.9 * g * jnp.cos(x),))


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x: jaxmem.map(damped, x) @ WEIGHTS, lambda x: damped(x) @ WEIGHTS),
        (
            lambda x: jaxmem.pairwise_sum(lambda a, b: damped(a * b), x),
            lambda x: damped(jnp.outer(x, x)).sum(),
        ),
    ],
)
def test_a_custom_vjp_in_a_map(ours, plain):
    def gradient(fn):
        return jax.jit(jax.value_and_grad(lambda rows: jax.vmap(fn)(rows) @ WEIGHTS))(ROWS)

    assert_close(gradient(ours), gradient(plain))


def test_an_element_that_takes_no_step_of_a_while_loop_adds_no_nan():
    def run(rate, start):
        return lax.while_loop(lambda u: u > 1, lambda u: rate * jnp.sqrt(u), start)

    def in_python(rate, u):
        while u > 1:
            u = rate * jnp.sqrt(u)
        return u

    starts = jnp.array([9.0, -1.0, 30.0])

    def loss(rate):
        return jax.vmap(run, (None, 0))(rate, starts).sum()

    small = jaxmem.shrink(loss, remedies=["checkpoint-loop"])
    want = jax.grad(lambda rate: sum(in_python(rate, start) for start in starts))(0.5)
    assert_close(jax.grad(small)(0.5), want)
