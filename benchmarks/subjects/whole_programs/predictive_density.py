"""The log predictive density of each observation: NumPyro's table of draws by observations, reduced over the draws."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import log_likelihood

BUDGET_MIB = 32


def model(x, y):
    w = numpyro.sample("w", dist.Normal().expand([8]))
    numpyro.sample("y", dist.StudentT(4.0, x @ w), obs=y)


def density(draws, x, y):
    return jax.nn.logsumexp(log_likelihood(model, draws, x, y)["y"], 0)


def build():
    return density, (
        {"w": jax.random.normal(jax.random.key(0), (4000, 8))},
        jax.random.normal(jax.random.key(1), (20000, 8)),
        jnp.zeros(20000),
    )
