"""A neural ODE, vmapped over a batch, with the default adjoint."""

import diffrax as dx
import equinox as eqx
import jax
import jax.numpy as jnp


def build(is_full, by_hand=False):
    b, d, w = (4096, 64, 256) if is_full else (1024, 64, 256)
    params, static = eqx.partition(
        eqx.nn.MLP(d, d, w, 2, jnp.tanh, key=jax.random.key(0)), eqx.is_array
    )
    ts = jnp.linspace(0, 1, 50)

    def loss(params, y0):
        mlp = eqx.combine(params, static)

        def solve(y):
            sol = dx.diffeqsolve(
                dx.ODETerm(lambda t, y, _: mlp(y)),
                dx.Tsit5(),
                0,
                1,
                0.01,
                y,
                saveat=dx.SaveAt(ts=ts),
                stepsize_controller=dx.PIDController(1e-3, 1e-6),
            )
            return jnp.mean(sol.ys**2)

        if by_hand:
            return jax.lax.map(jax.checkpoint(jax.vmap(solve)), y0.reshape(32, -1, d)).mean()
        return jax.vmap(solve)(y0).mean()

    return loss, (params, jax.random.normal(jax.random.key(1), (b, d)))
