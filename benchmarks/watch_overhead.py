"""What watch() costs on a 10 ms step with 10,000 live arrays."""

import time

import jax
import jax.numpy as jnp

import jaxmem

STEP_SECONDS = 0.01

if __name__ == "__main__":
    live = [jnp.full(4, float(index)) for index in range(10_000)]
    print("jax", jax.__version__)
    for steps in 100, 1000, 3000:
        spent = 0.0
        with jaxmem.watch() as watcher:
            for _ in range(steps):
                time.sleep(STEP_SECONDS)
                start = time.perf_counter()
                watcher.step()
                spent += time.perf_counter() - start
        print(f"{steps:5,} steps: {spent / (steps * STEP_SECONDS):.2%}")
