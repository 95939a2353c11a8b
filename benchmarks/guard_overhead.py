"""The time of healthy scripts under `jaxmem run`, over their time under `python`."""

import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

START = """
import time, jax, jax.numpy as jnp
def loss(w, x): return jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w) ** 2)
w, x = jnp.eye(16), jnp.ones((64, 16))
"""
SCRIPTS = {
    "many small programs": """
        for n in range(1, 26):
            rows = jnp.sin(jnp.arange(16.0 * n)).reshape(n, 16) + 1
            jax.jit(jax.grad(loss))(w, rows).sum() + jnp.sort(rows).max()
    """,
    "300,000 calls of a jitted step": """
        step = jax.jit(lambda w: w - 0.1 * jax.grad(loss)(w, x))
        for _ in range(300_000): w = step(w)
    """,
    "2,000 gradients outside jit": """
        for _ in range(2000): w -= 0.1 * jax.grad(loss)(w, x)
    """,
    "a NumPyro fit": """
        import numpyro, numpyro.distributions as dist
        def model():
            slope = numpyro.sample("slope", dist.Normal().expand([16]))
            numpyro.sample("y", dist.Normal(x @ slope), obs=x[:, 0])
        kernel = numpyro.infer.NUTS(model)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=500, num_samples=500, progress_bar=False)
        mcmc.run(jax.random.key(0))
        mcmc.print_summary()
    """,
}


def seconds(*words):
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], capture_output=True, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, text in SCRIPTS.items():
            (path := Path(folder, "script.py")).write_text(START + textwrap.dedent(text))
            runs = [(seconds(path), seconds("-m", "jaxmem", "run", path)) for _ in range(3)]
            plain, guarded = map(min, zip(*runs, strict=True))
            print(f"{name:32} {plain:.1f} s, guarded {guarded / plain:.2f}x", flush=True)
