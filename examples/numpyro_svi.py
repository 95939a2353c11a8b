"""SVI with eight particles, each of which keeps every step of a simulation.

jaxmem report examples/numpyro_svi.py:svi     # the whole fit
python examples/numpyro_svi.py                # fits in 32 MiB
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import jaxmem


def model(readings, steps):
    """A rod cools by conduction and by radiation, and is measured at the end."""
    conduction = numpyro.sample("conduction", dist.Uniform(0.0, 0.4))
    radiation = numpyro.sample("radiation", dist.Uniform(0.0, 0.002))

    def step(i, heat):
        flow = jnp.roll(heat, 1) - 2 * heat + jnp.roll(heat, -1)
        return heat + conduction * flow - radiation * heat**4

    heat = jax.lax.fori_loop(0, steps, step, jnp.linspace(0.0, 1.0, len(readings)))
    numpyro.sample("readings", dist.Normal(heat, 0.1).to_event(), obs=readings)


def model_args(points=10_000, steps=1000):
    return 0.7 * jnp.linspace(0.0, 1.0, points), steps


guide = AutoNormal(model)
svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO(num_particles=8))


def main(updates=20, **sizes):
    small = jaxmem.numpyro.shrink(svi, "32MiB")
    result = small.run(jax.random.key(0), updates, *model_args(**sizes))
    print(guide.median(result.params))


if __name__ == "__main__":
    main()
