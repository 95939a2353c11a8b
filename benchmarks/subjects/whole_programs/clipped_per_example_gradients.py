"""Private training: a gradient for each example, clipped and then summed."""

import jax
import jax.numpy as jnp

BUDGET_MIB = 32


def loss(ws, x):
    for w in ws:
        x = x + jax.nn.gelu(x @ w)
    return jnp.mean(x**2)


def clipped_sum(ws, xs):
    grads = jax.vmap(jax.grad(loss), (None, 0))(ws, xs)
    norms = jnp.sqrt(sum((g**2).sum((1, 2)) for g in grads))
    return [(g / jnp.maximum(norms, 1)[:, None, None]).sum(0) for g in grads]


def build():
    return clipped_sum, (
        [0.03 * jax.random.normal(jax.random.key(i), (256, 256)) for i in range(8)],
        jax.random.normal(jax.random.key(9), (256, 256)),
    )
