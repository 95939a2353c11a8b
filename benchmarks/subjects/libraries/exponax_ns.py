"""The initial vorticity of a 2-D flow, fitted through a spectral rollout."""

import exponax as ex
import jax
import jax.numpy as jnp


def build(is_full, by_hand=False):
    n, steps = (256, 1000) if is_full else (128, 500)
    stepper = ex.stepper.NavierStokesVorticity(2, 6.28, n, 0.01)

    def loss(u0, target):
        if by_hand:
            block = jax.checkpoint(
                lambda u: ex.rollout(jax.checkpoint(lambda v: stepper(v)), 25)(u)
            )

            def body(u, want):
                us = block(u)
                return us[-1], jnp.mean((us - want) ** 2)

            return jax.lax.scan(jax.checkpoint(body), u0, target.reshape(-1, 25, 1, n, n))[1].mean()
        return jnp.mean((ex.rollout(stepper, steps)(u0) - target) ** 2)

    def init():
        return (jax.random.normal(jax.random.key(0), (1, n, n)), jnp.zeros((steps, 1, n, n)))

    return loss, jax.eval_shape(init) if is_full else init()
