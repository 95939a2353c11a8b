"""Planning and compiling the gradient of a 1,000-step Python loop, and compiling it as written."""

import jax
import jax.numpy as jnp
from common import MIB, best_seconds, compile_gradient, peak_bytes, timed

import jaxmem


def rnn(params, xs):
    h, total = jnp.zeros((16, 64)), 0.0
    for t in range(len(xs)):
        h = jnp.tanh(h @ params["hidden"] + xs[t] @ params["input"] + params["bias"])
        total += (h**2).mean()
    return total


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(keys[0], (64, 64)) / 16,
        "input": jax.random.normal(keys[1], (8, 64)),
        "bias": jnp.zeros(64),
    }
    args = params, jax.random.normal(keys[2], (1000, 16, 8))
    ways = {
        "shrink": jaxmem.shrink(rnn),
        "shrink, 2MiB": jaxmem.shrink(rnn, "2MiB"),
        "as written": rnn,
    }
    programs, compiling = zip(
        *(timed(compile_gradient, fn, args) for fn in ways.values()), strict=True
    )
    print("jax", jax.__version__)
    for way, program, seconds, run in zip(
        ways, programs, compiling, best_seconds(programs, args), strict=True
    ):
        print(
            f"{way:13} compile {seconds:5.1f} s, {compiling[-1] / seconds:4.1f}x faster  "
            f"run {1000 * run:4.0f} ms  {peak_bytes(program) / MIB:5.1f} MiB"
        )
