"""Short NumPyro runs of 2 to 4 GiB. RUNS maps a name to a function that gives (subject, args)."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import HMC, MCMC, NUTS, SVI, BarkerMH, Trace_ELBO, autoguide


def simulated(steps=0, latents=2, stored=0):
    x = numpyro.sample("x", dist.Normal().expand([latents]).to_event())
    if steps:
        start = jnp.linspace(0.0, 1.0, 2**16)
        end = jax.lax.fori_loop(0, steps, lambda i, u: u + 1e-3 * jnp.sin(u * x[0]), start)
        numpyro.factor("end", -end.mean())
    if stored:
        numpyro.deterministic("stored", x[0] + jnp.zeros(stored))


def factored(counts):
    rows, columns = counts.shape
    score = numpyro.sample("score", dist.Normal().expand([rows, 4]).to_event())
    load = numpyro.sample("load", dist.Normal().expand([4, columns]).to_event())
    rate = jax.nn.softplus(score @ load) + 0.1
    numpyro.sample("counts", dist.Poisson(rate).to_event(), obs=counts)


def process(points):
    length = numpyro.sample("length", dist.LogNormal())
    x = jnp.linspace(0.0, 10.0, points)
    kernel = jnp.exp(-(((x[:, None] - x) / length) ** 2)) + jnp.eye(points)
    numpyro.sample("y", dist.MultivariateNormal(0.0, kernel), obs=jnp.sin(x))


def table(size):
    return (jnp.asarray(np.random.default_rng(0).integers(5, size=(size, size), dtype=np.int8)),)


def mcmc(kernel, chains=1, method="sequential", warmup=1, draws=2):
    options = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    return MCMC(kernel, num_warmup=warmup, num_samples=draws, **options)


def nuts(model=simulated, depth=1, **options):
    return NUTS(model, max_tree_depth=depth, **options)


def svi(model, guide=autoguide.AutoNormal, particles=1):
    return SVI(model, guide(model), numpyro.optim.Adam(0.01), Trace_ELBO(particles))


RUNS = {
    "a loop": lambda: (mcmc(nuts()), (4000,)),
    "a loop, 4 vectorized chains": lambda: (mcmc(nuts(), 4, "vectorized"), (1000,)),
    "a loop, 2 parallel chains": lambda: (mcmc(nuts(), 2, "parallel"), (2000,)),
    "a loop, 2 sequential chains": lambda: (mcmc(nuts(), 2), (4000,)),
    "draws": lambda: (mcmc(nuts(), draws=250), (0, 2, 10**6)),
    "draws, 2 parallel chains": lambda: (mcmc(nuts(), 2, "parallel", draws=125), (0, 2, 10**6)),
    "a loop and draws": lambda: (mcmc(nuts(), draws=10), (2400, 2, 2 * 10**7)),
    "the NUTS tree": lambda: (mcmc(nuts(depth=8), warmup=0, draws=1), (0, 10**7)),
    "the NUTS tree, 2 vectorized chains": lambda: (
        mcmc(nuts(depth=4), 2, "vectorized"),
        (0, 5 * 10**6),
    ),
    "the state of HMC": lambda: (
        mcmc(HMC(simulated, num_steps=2, trajectory_length=None)),
        (0, 3 * 10**7),
    ),
    "the state of BarkerMH": lambda: (mcmc(BarkerMH(simulated)), (0, 2 * 10**7)),
    "dense mass": lambda: (mcmc(nuts(dense_mass=True), warmup=20), (0, 7000)),
    "a table, no loop": lambda: (mcmc(nuts(factored)), table(8000)),
    "a Gaussian process": lambda: (mcmc(nuts(process), warmup=0, draws=1), (5000,)),
    "SVI, a loop, 4 particles": lambda: (svi(simulated, particles=4), (1000,)),
    "SVI, a table, 32 particles": lambda: (svi(factored, particles=32), table(2000)),
    "SVI, Adam's state": lambda: (svi(simulated), (0, 3 * 10**7)),
    "SVI, a full-rank guide": lambda: (svi(simulated, autoguide.AutoMultivariateNormal), (0, 7000)),
}
