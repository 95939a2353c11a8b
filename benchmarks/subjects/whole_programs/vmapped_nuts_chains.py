"""Sixteen BlackJAX chains. The gradient is inside a while loop, inside a scan, inside a vmap."""

import blackjax
import jax
import jax.numpy as jnp

BUDGET_MIB = 32


def log_density(p):
    end = jax.lax.fori_loop(
        0, 400, lambda i, u: u + 0.01 * jnp.sin(u * p[0] + p[1]), jnp.linspace(0, 1, 5000)
    )
    return -jnp.mean((end - 1) ** 2) - (p**2).sum()


def chains(starts, keys):
    nuts = blackjax.nuts(log_density, 0.05, jnp.ones(2), max_num_doublings=2)

    def chain(start, key):
        def step(state, key):
            return (nuts.step(key, state)[0], state.position)

        return jax.lax.scan(step, nuts.init(start), jax.random.split(key, 3))[1]

    return jax.vmap(chain)(starts, keys)


def build():
    return chains, (
        jax.random.normal(jax.random.key(0), (16, 2)),
        jax.random.split(jax.random.key(1), 16),
    )
