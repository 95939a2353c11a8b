"""Three loops, each as a function of the scan that runs it: (loss, arguments)."""

import jax
import jax.numpy as jnp


def _normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def stencil(scan):
    def loss(p):
        def step(u, _):
            flow = jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1)
            return u + p["diffusion"] * flow + p["growth"] * u * (1 - u), None

        return (scan(step, p["start"], None, 2500)[0] ** 2).mean()

    start = jax.nn.sigmoid(_normal(0, 22_000))
    return loss, ({"diffusion": jnp.float32(0.2), "growth": jnp.float32(1e-3), "start": start},)


def matmul(scan):
    def loss(p):
        def step(h, _):
            return h + 0.01 * jnp.tanh(h @ p["weights"]), None

        return (scan(step, p["start"], None, 1000)[0] ** 2).mean()

    return loss, ({"weights": _normal(0, 128, 128) / 128, "start": _normal(1, 128, 128)},)


def lstm(scan):
    def loss(p, inputs):
        def step(carry, x):
            h, c = carry
            i, f, g, o = jnp.split(x @ p["in"] + h @ p["hidden"] + p["bias"], 4, axis=-1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h.mean()

        return (scan(step, (jnp.zeros((64, 128)),) * 2, inputs, 1000)[1] ** 2).sum()

    return loss, (
        {
            "in": _normal(0, 4, 512),
            "hidden": _normal(1, 128, 512) / 12,
            "bias": jnp.zeros(512),
        },
        _normal(2, 1000, 64, 4),
    )


BODIES = stencil, matmul, lstm
