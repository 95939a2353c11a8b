"""A PINN: the Laplacian of an MLP by jax.hessian, at 100,000 points."""

import itertools

import jax
import jax.numpy as jnp


def build(is_full, by_hand=False):
    n, w = (100_000, 128) if is_full else (40_000, 128)

    def u(ws, x):
        for m in ws[:-1]:
            x = jnp.tanh(x @ m)
        return (x @ ws[-1])[0]

    def loss(ws, xs):
        def residual(x):
            return (
                jax.grad(u, 1)(ws, x)[0]
                - jnp.trace(jax.hessian(u, 1)(ws, x)[1:, 1:])
                + jnp.sin(x[1])
            ) ** 2

        if by_hand:
            return jax.lax.map(jax.checkpoint(jax.vmap(residual)), xs.reshape(50, -1, 3)).mean()
        return jax.vmap(residual)(xs).mean()

    dims = [3, w, w, w, w, 1]
    ws = [
        jax.random.normal(jax.random.key(i), s) / s[0] ** 0.5
        for i, s in enumerate(itertools.pairwise(dims))
    ]
    return loss, (ws, jax.random.normal(jax.random.key(9), (n, 3)))
