"""Window adaptation of 16 vmapped HMC chains, on a likelihood with a long loop."""

import blackjax
import jax
import jax.numpy as jnp

BUDGET = "256MiB"


def log_density(q):
    start = jnp.linspace(0, 1, 10_000)
    end = jax.lax.fori_loop(0, 1000, lambda i, x: x + 1e-3 * jnp.sin(x * q[0] + q[1]), start)
    return -(q**2).sum() - end.mean()


def warm_up(key, start):
    warmup = blackjax.window_adaptation(blackjax.hmc, log_density, num_integration_steps=1)
    return warmup.run(key, start, num_steps=3)[0].state.position


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 16)
    print(jnp.abs(jax.vmap(warm_up)(keys, jnp.ones((16, 2)))).mean())
