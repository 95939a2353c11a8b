"""inspect's time against the length of a loop, and against the number of equations."""

import functools

import jax
import jax.numpy as jnp
from common import timed

import jaxmem

ARGS = (jax.ShapeDtypeStruct((100_000,), jnp.float32),)
EQUATIONS_A_STEP = 4
estimate = functools.partial(jaxmem.inspect, confirm=False)


def step(u, w):
    return u + 0.01 * jnp.sin(u * w)


def rolled(steps):
    return lambda w: jax.lax.fori_loop(0, steps, lambda i, u: step(u, w), w).sum()


def unrolled(equations):
    def loss(w):
        u = w
        for _ in range(equations // EQUATIONS_A_STEP):
            u = step(u, w)
        return u.sum()

    return loss


def refusal(fn):
    try:
        estimate(fn, ARGS)
    except jaxmem.JaxmemError as error:
        return str(error)
    raise AssertionError("not refused")


if __name__ == "__main__":
    print("jax", jax.__version__)
    estimate(rolled(500), ARGS)
    for steps in 10**3, 10**6, 10**9:
        seconds = timed(estimate, rolled(steps), ARGS)[1]
        print(f"a loop of {steps:>13,} steps  {seconds:6.2f} s")
    for equations in 10_000, 100_000:
        seconds = timed(estimate, unrolled(equations), ARGS)[1]
        tracing = timed(jax.make_jaxpr(jax.grad(unrolled(equations))), *ARGS)[1]
        print(f"{equations:>19,} equations  {seconds:6.2f} s  (JAX's own trace: {tracing:.2f} s)")
    message, seconds = timed(refusal, unrolled(10**9))
    print(f"{10**9:>19,} equations  {seconds:6.2f} s, refused:\n{message}")
