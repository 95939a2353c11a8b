"""A modeller's whole script, stock and shrunk: the fit, its summary, Predictive and ArviZ."""

import contextlib
import io
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from numpyro.infer import MCMC, NUTS, Predictive

import jaxmem
from benchmarks.measuring import MIB, in_fresh_process
from benchmarks.subjects.numpyro_scripts import SCRIPTS
from benchmarks.tables import RATIO, TEXT, WHOLE, Row, benchmark


@benchmark(
    {"Model": TEXT, "Stock": WHOLE, "Shrunk": WHOLE, "Budget": WHOLE, "The compiler": WHOLE}
    | {"Time": RATIO}
)
def numpyro_workflow() -> Iterator[Row]:
    for name, (_, _, budget, *_) in SCRIPTS.items():
        compiler, _ = in_fresh_process(script, name, True, 100)
        stock, stock_seconds = in_fresh_process(script, name, False)
        shrunk, seconds = in_fresh_process(script, name, True)
        yield name, stock, shrunk, budget, compiler, seconds / stock_seconds


def own_mib() -> float:
    """The resident memory without the pages of files, which the system drops when it must."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / MIB


def script(name: str, is_shrunk: bool, rows: int | None = None) -> tuple[float, float]:
    """Returns how far the process grew, and the seconds that it took."""
    import arviz  # after NumPyro, whose submodules are lost if ArviZ has loaded it lazily first

    model, own_rows, budget, warmup, draws, chains = SCRIPTS[name]
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(rows or own_rows, 3)), "float32")
    y = jax.block_until_ready(jnp.sin(x[:, 0]) + random.normal(size=len(x)).astype("float32"))
    seen = [own_mib()]

    def look() -> None:
        while True:
            seen.append(own_mib())
            time.sleep(0.005)

    def shrink(subject: Any, **options: Any) -> Any:
        return jaxmem.numpyro.shrink(subject, budget * MIB, **options) if is_shrunk else subject

    threading.Thread(target=look, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        options = {"num_chains": chains, "chain_method": "sequential", "progress_bar": False}
        mcmc = MCMC(NUTS(model, max_tree_depth=3), num_warmup=warmup, num_samples=draws, **options)
        mcmc = shrink(mcmc, draws=folder)
        mcmc.run(jax.random.key(0), x, y)
        mcmc.print_summary()
        predicted = shrink(Predictive(model, mcmc.get_samples()))(jax.random.key(1), x)
        # ArviZ before 1.0 would also compute the log likelihood of each row under each draw.
        arviz.from_numpyro(mcmc, posterior_predictive=predicted, log_likelihood=False)
        return max(seen) - seen[0], time.perf_counter() - start
