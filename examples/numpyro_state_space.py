"""A state-space model with 2,000 latent shocks. Forward mode would take 2,000 passes.

jaxmem report examples/numpyro_state_space.py     # says so, and recommends checkpoints
python examples/numpyro_state_space.py            # samples in 32 MiB
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS

import jaxmem


def model(gauge, cells):
    """Rain soaks into a field of cells, which drain at their own rates into one river."""
    drainage = numpyro.sample("drainage", dist.Beta(2.0, 8.0))
    rates = drainage * jnp.linspace(0.5, 1.0, cells)

    def day(water, reading):
        rain = jax.nn.softplus(numpyro.sample("shock", dist.Normal(0.0, 1.0)))
        outflow = rates * water * jnp.tanh(water)
        numpyro.sample("gauge", dist.Normal(outflow.mean(), 0.3), obs=reading)
        return water + rain - outflow, None

    scan(day, jnp.ones(cells), gauge)


def model_args(days=2000, cells=20_000):
    return 0.8 + 0.3 * jnp.sin(jnp.arange(days) / 30), cells


def main(warmup=3, draws=3, **sizes):
    mcmc = MCMC(NUTS(model, max_tree_depth=2), num_warmup=warmup, num_samples=draws)
    mcmc = jaxmem.numpyro.shrink(mcmc, "32MiB")  # given the MCMC, it covers the draws too
    mcmc.run(jax.random.key(0), *model_args(**sizes))
    print(mcmc.get_samples()["drainage"].mean())


if __name__ == "__main__":
    main()
