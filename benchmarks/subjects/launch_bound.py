"""Losses whose loops make many short passes. Each comes with its arguments and a budget in MiB."""

import jax
import jax.numpy as jnp
from jax import lax


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def walker(logits, steps=2500, width=22_000):
    left, right = jax.nn.sigmoid(logits) / 2

    def step(i, p):
        return p + left * (jnp.roll(p, -1) - p) + right * (jnp.roll(p, 1) - p)

    return jnp.log(lax.fori_loop(0, steps, step, jnp.full(width, 1e-12).at[0].set(1.0))[3])


def epidemic(parameters):
    rates, shocks = parameters

    def day(state, shock):
        healthy, ill = state
        new = 0.01 * jnp.exp(rates + shock) * healthy * ill
        return (healthy - new, ill + new - 0.005 * ill), jnp.log(new.sum())

    start = jnp.ones_like(rates), jnp.full_like(rates, 1e-3)
    return jnp.mean(lax.scan(day, start, shocks)[1] ** 2)


def patients(doses):
    def level(dose, hours):
        def step(amount, _):
            amount += dose[0] - jnp.tanh(amount * dose[1])
            return amount, amount.mean()

        return lax.scan(step, jnp.linspace(0, 1, 1024), length=hours)[1].var()

    return sum(level(dose, 2000 + 100 * row) for row, dose in enumerate(doses))


LOSSES = {
    "24 walkers in a Python loop": (lambda rows: sum(map(walker, rows)), f32(24, 2), 256),
    "200 walkers in a lax.map": (lambda rows: lax.map(walker, rows).sum(), f32(200, 2), 2048),
    "12 loops of unequal length": (patients, f32(12, 2), 16),
    "an epidemic over 20,000 days": (epidemic, (f32(4096), f32(20_000)), 64),
}
