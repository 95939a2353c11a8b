"""A Hessian pushes one tangent for each coordinate through a table of all pairs."""

import jax
import jax.numpy as jnp

BUDGET_MIB = 16


def energy(x):
    return jnp.tanh(
        jnp.sqrt(((x[:, None] - x[None]) ** 2).sum(-1) + 1e-2 + jnp.eye(len(x))).sum() / 1e5
    )


def build():
    return jax.hessian(energy), (jax.random.normal(jax.random.key(0), (160, 3)),)
