"""A distribution with a long loop in its log_prob. Stock NUTS needs gigabytes for it.

jaxmem report examples/numpyro_long_loop.py     # names the site, the line and the cure
python examples/numpyro_long_loop.py            # samples in 64 MiB
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxmem


class Walk(dist.Distribution):
    """Where each of several walkers ends, if at each step it moves right or stays."""

    support = dist.constraints.real_vector

    def __init__(self, probs, steps, width):
        self.probs, self.steps, self.width = probs, steps, width
        super().__init__(event_shape=probs.shape)

    def log_prob(self, ends):
        def step(i, pmf):
            return pmf + self.probs[:, None] * (jnp.roll(pmf, 1, axis=1) - pmf)

        start = jnp.full((len(ends), self.width), 1e-12).at[:, 0].set(1.0)
        pmf = jax.lax.fori_loop(0, self.steps, step, start)
        return jnp.log(pmf[jnp.arange(len(ends)), ends]).sum()


def model(ends, steps, width):
    probs = numpyro.sample("probs", dist.Beta(20.0, 20.0).expand(ends.shape).to_event())
    numpyro.sample("ends", Walk(probs, steps, width), obs=ends)


def model_args(steps=2500, width=22_000):
    return steps // 2 + jnp.arange(8), steps, width


def main(warmup=3, draws=3, **sizes):
    kernel = jaxmem.numpyro.shrink(NUTS(model, max_tree_depth=2), "64MiB")
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws)
    mcmc.run(jax.random.key(0), *model_args(**sizes))
    print(mcmc.get_samples()["probs"].mean(axis=0))


if __name__ == "__main__":
    main()
