"""Unedited scripts under `jaxmem run`: the memory of large ones, and the time of healthy ones."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measuring import paths, peak_resident_mib
from benchmarks.tables import ERROR, RATIO, TEXT, WHOLE, Row, benchmark

GUARD = "-m", "jaxmem", "run"
START = """
import time, jax, jax.numpy as jnp
def loss(w, x): return jnp.mean(jnp.tanh(jnp.tanh(x @ w) @ w) ** 2)
w, x = jnp.eye(16), jnp.ones((64, 16))
"""
HEALTHY = {
    "many small programs": """
        for n in range(1, 26):
            rows = jnp.sin(jnp.arange(16.0 * n)).reshape(n, 16) + 1
            jax.jit(jax.grad(loss))(w, rows).sum() + jnp.sort(rows).max()
    """,
    "300,000 calls of a jitted step": """
        step = jax.jit(lambda w: w - 0.1 * jax.grad(loss)(w, x))
        for _ in range(300_000): w = step(w)
    """,
    "2,000 tiny gradients outside jit": """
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
    """,
}


class Outcome(NamedTuple):
    numbers: np.ndarray  # those that the script printed
    peak_mib: float
    seconds: float


def python(*words: str | Path, status: int = 0) -> Outcome:
    command, start = [sys.executable, *words], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        numbers = np.array(process.stdout.read().split(), float)
        _, code, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(code) != status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(code), command)
    return Outcome(numbers, peak_resident_mib(usage), time.perf_counter() - start)


@benchmark(
    {"Script": TEXT, "Budget": TEXT, "`python`": WHOLE, "Stopped": WHOLE, "`--shrink`": WHOLE}
    | {"Error": ERROR}
)
def guarded_scripts() -> Iterator[Row]:
    for path in paths("scripts"):
        (budget,) = re.findall(r'BUDGET = "(.*)"', path.read_text())
        plain = python(path)
        stopped = python(*GUARD, "--budget", budget, path, status=3)
        shrunk = python(*GUARD, "--budget", budget, "--shrink", path)
        error = float(np.abs(shrunk.numbers / plain.numbers - 1).max())
        yield path.stem, budget, plain.peak_mib, stopped.peak_mib, shrunk.peak_mib, error


AS_A_CELL = """
import sys, time
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in sys.argv[1:]:
    began = time.perf_counter()
    shell.run_cell(cell).raise_error()
print(time.perf_counter() - began)
"""


@benchmark({"Script": TEXT, "`jaxmem run`": RATIO, "As a guarded cell": RATIO})
def guard_overhead() -> Iterator[Row]:
    def ratio(plain: Callable[[], float], guarded: Callable[[], float]) -> float:
        before, after = map(min, zip(*((plain(), guarded()) for _ in range(3)), strict=True))
        return after / before

    def script(*words: str | Path) -> Callable[[], float]:
        return lambda: python(*words).seconds

    def last_cell(*cells: str) -> Callable[[], float]:
        return lambda: python("-c", AS_A_CELL, *cells).numbers[-1]

    with tempfile.TemporaryDirectory() as folder:
        for name, text in HEALTHY.items():
            (path := Path(folder, "script.py")).write_text(START + (cell := textwrap.dedent(text)))
            in_notebook = ratio(last_cell(START, cell), last_cell("%load_ext jaxmem", START, cell))
            yield name, ratio(script(path), script(*GUARD, path)), in_notebook
