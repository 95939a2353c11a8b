"""Three models, each with the sizes of a whole script."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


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
    "a Bayesian network on 200,000 rows": (network, 200_000, 128, 40, 40, 1),
    "a Gaussian process on 2,000": (process, 2000, 256, 30, 30, 1),
    "100,000 latent values, 2 x 500 draws": (hierarchy, 100_000, 64, 200, 500, 2),
}
