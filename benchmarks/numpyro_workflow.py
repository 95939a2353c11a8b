"""A modeller's whole script, stock and shrunk: the fit, its summary, Predictive and ArviZ.

Each has a fresh process. Its growth is that of its own resident memory, without the pages of
files, which the system drops when it needs them. The compiler's share is the growth of the same
shrunk script on a tiny problem.
"""

import contextlib
import io
import sys
import tempfile
import threading
import time

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import psutil
from common import MIB, in_fresh_process
from numpyro.infer import MCMC, NUTS, Predictive

import jaxmem


def network(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([3, 256]).to_event())
    v = numpyro.sample("v", dist.Normal(0.0, 0.1).expand([256]).to_event())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(jnp.tanh(x @ w) @ v, 1.0), obs=y)


def process(x, y=None):
    length = numpyro.sample("length", dist.LogNormal())
    noise = numpyro.sample("noise", dist.LogNormal())
    kernel = jnp.exp(-jnp.abs(x[:, None, 0] - x[:, 0]) / length) + noise * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(0.0, kernel), obs=y)


def hierarchy(x, y=None):
    with numpyro.plate("groups", len(x)):
        effect = numpyro.sample("effect", dist.Normal())
    totals = (effect * x[:, 0]).reshape(10, -1).mean(1)
    with numpyro.plate("regions", 10):
        numpyro.sample("y", dist.Normal(totals, 1.0), obs=None if y is None else y[:10])


# The model, its rows, the budget in MiB, the warm-up and the draws of a chain, and the chains.
SCRIPTS = {
    "a Bayesian network": (network, 200_000, 128, 40, 40, 1),
    "a Gaussian process": (process, 2000, 256, 30, 30, 1),
    "100,000 latent values": (hierarchy, 100_000, 64, 200, 500, 2),
}


def own_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def script(name, is_shrunk, rows=None):
    model, own_rows, budget, warmup, draws, chains = SCRIPTS[name]
    random = np.random.default_rng(0)
    x = jnp.asarray(random.normal(size=(rows or own_rows, 3)), "float32")
    y = jax.block_until_ready(jnp.sin(x[:, 0]) + random.normal(size=len(x)).astype("float32"))
    seen = [own_memory()]

    def look():
        while True:
            seen.append(own_memory())
            time.sleep(0.005)

    def shrink(subject, **options):
        return jaxmem.numpyro.shrink(subject, budget * MIB, **options) if is_shrunk else subject

    threading.Thread(target=look, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        times = [time.perf_counter()]
        options = {"num_chains": chains, "chain_method": "sequential", "progress_bar": False}
        mcmc = MCMC(NUTS(model, max_tree_depth=3), num_warmup=warmup, num_samples=draws, **options)
        mcmc = shrink(mcmc, draws=folder)
        mcmc.run(jax.random.key(0), x, y)
        jax.block_until_ready(mcmc.last_state)
        times.append(time.perf_counter())
        with contextlib.redirect_stdout(io.StringIO()):
            mcmc.print_summary()
        times.append(time.perf_counter())
        predicted = shrink(Predictive(model, mcmc.get_samples()))(jax.random.key(1), x)
        jax.block_until_ready(predicted)
        times.append(time.perf_counter())
        # ArviZ before 1.0 would also compute the log likelihood of each row under each draw.
        arviz.from_numpyro(mcmc, posterior_predictive=predicted, log_likelihood=False)
        times.append(time.perf_counter())
    return max(seen) - seen[0], np.diff(times)


def seconds(times):
    return ", ".join(f"{each:.1f}" for each in times) + " s"


if __name__ == "__main__":
    held = []
    for name in sys.argv[1:] or SCRIPTS:
        budget, compiler = SCRIPTS[name][2] * MIB, in_fresh_process(script, name, True, 100)[0]
        (plain, stock_times), (grown, times) = (
            in_fresh_process(script, name, is_shrunk) for is_shrunk in (False, True)
        )
        ratio = times.sum() / stock_times.sum()
        held.append(grown <= budget + compiler and ratio <= 1.2)
        print(
            f"{name:22} stock {plain / MIB:5.0f} MiB  shrunk {grown / MIB:4.0f} MiB  budget "
            f"{budget / MIB:.0f} + compiler {compiler / MIB:.0f} MiB  time {ratio:.2f}x\n"
            f"  fit, summary, Predictive, ArviZ: {seconds(stock_times)}, then {seconds(times)}",
            flush=True,
        )
    print(f"jax {jax.__version__}: {sum(held)} of {len(held)} keep to the budget, within 1.2x")
