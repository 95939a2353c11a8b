"""A time loop, and the ways to differentiate a function twice."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

K, V = jnp.linspace(-1, 1, 512), jnp.cos(jnp.arange(512.0))


def reaction(k, steps=403):
    def step(u, t):
        u = u + 0.2 * jax.nn.sigmoid(k) * (jnp.roll(u, 1) - u) + 0.01 * u * (t - u)
        return u, u

    return lax.scan(step, jnp.linspace(0, 1, len(k)), jnp.linspace(0, 1, steps))


def last_state(k):
    return (reaction(k)[0] ** 2).sum()


def reverse_twice(f):
    return lambda k, v: jax.grad(lambda k: jnp.vdot(jax.grad(f)(k), v))(k)


def forward_over_reverse(f):
    return lambda k, v: jax.jvp(jax.grad(f), (k,), (v,))[1]


def reverse_over_forward(f):
    return lambda k, v: jax.grad(lambda k: jax.jvp(f, (k,), (v,))[1])(k)


def newton(f):
    def step(k, v):
        slope, product = jax.linearize(jax.grad(f), k)
        return cg(lambda x: product(x) + 9 * x, slope + v, maxiter=2)[0]

    return step


def newton_by_jvp(f):
    return lambda k, v: cg(lambda x: forward_over_reverse(f)(k, x) + 9 * x, v, maxiter=2)[0]
