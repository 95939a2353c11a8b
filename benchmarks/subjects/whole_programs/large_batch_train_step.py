"""An SGD step of a residual MLP on a large batch. Tiling it is gradient accumulation, with nothing computed twice."""

import jax
import jax.numpy as jnp

BUDGET_MIB = 48


def loss(ws, x):
    for w in ws:
        x = x + jax.nn.gelu(x @ w)
    return jnp.mean(x**2)


def step(ws, x):
    value, grads = jax.value_and_grad(loss)(ws, x)
    return [w - g for w, g in zip(ws, grads, strict=False)], value


def build():
    return step, (
        [0.03 * jax.random.normal(jax.random.key(i), (256, 256)) for i in range(8)],
        jax.random.normal(jax.random.key(9), (16384, 256)),
    )
