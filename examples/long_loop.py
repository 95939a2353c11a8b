"""A log_prob whose value needs under a megabyte, and whose gradient needs gigabytes.

jaxmem report examples/long_loop.py     # names the line and the cure
python examples/long_loop.py            # applies the cure
"""

import jax
import jax.numpy as jnp

import jaxmem

ROWS, STEPS, WIDTH = 8, 2500, 22_000


def log_prob(logits, ends):
    """How likely each row's walker is to end where it did, if it steps right or stays."""
    total = 0.0
    for row in range(ROWS):
        p = jax.nn.sigmoid(logits[row])

        def step(i, pmf, p=p):
            return pmf + p * (jnp.roll(pmf, 1) - pmf)

        start = jnp.zeros(WIDTH).at[0].set(1.0)
        pmf = jax.lax.fori_loop(0, STEPS, step, start)
        total += jnp.log(pmf[ends[row]])
    return total


def log_prob_args():
    return jnp.zeros(ROWS), 1215 + 10 * jnp.arange(ROWS)


if __name__ == "__main__":
    small = jaxmem.shrink(log_prob, "64MiB")
    print(small.plan(*log_prob_args()))
    print("gradient:", jax.grad(small)(*log_prob_args()))
