"""MAML: a gradient through 20 steps of Adam on each of 32 tasks."""

import itertools

import jax
import jax.numpy as jnp
import optax


def build(is_full, by_hand=False):
    tasks, shots, w, steps = (32, 64, 256, 20) if is_full else (32, 64, 128, 20)
    opt = optax.adam(1e-2, eps_root=1e-8)

    def fit(ws, x, y):
        for m in ws[:-1]:
            x = jax.nn.relu(x @ m)
        return jnp.mean((x @ ws[-1] - y) ** 2)

    def task(ws, x, y):
        def step(carry, _):
            ws, state = carry
            updates, state = opt.update(jax.grad(fit)(ws, x, y), state)
            return (optax.apply_updates(ws, updates), state), None

        (ws, _), _ = jax.lax.scan(step, (ws, opt.init(ws)), length=steps)
        return fit(ws, -x, y)

    def loss(ws, x, y):
        if by_hand:
            return jax.lax.map(jax.checkpoint(lambda xy: task(ws, *xy)), (x, y)).mean()
        return jax.vmap(task, (None, 0, 0))(ws, x, y).mean()

    dims = [8, w, w, w, 1]
    ws = [
        jax.random.normal(jax.random.key(i), s) / s[0] ** 0.5
        for i, s in enumerate(itertools.pairwise(dims))
    ]
    return loss, (
        ws,
        jax.random.normal(jax.random.key(8), (tasks, shots, 8)),
        jnp.ones((tasks, shots, 1)),
    )
