"""LOO for a run whose table of draws by observations would not fit. It needs ArviZ 1.0 or later.

python examples/numpyro_loo.py
"""

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, log_likelihood

import jaxmem


def model(x, y):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * x), obs=y)


def pointwise_loo(mcmc, x, y, rows_at_once):
    """Each observation is left out by itself, so a slice of the table serves for its columns."""
    draws = mcmc.get_samples(group_by_chain=True)
    for start in range(0, len(y), rows_at_once):
        rows = slice(start, start + rows_at_once)
        table = log_likelihood(model, draws, x[rows], y[rows], batch_ndims=2)
        data = arviz.from_dict({"posterior": draws, "log_likelihood": table})
        yield arviz.loo(data, pointwise=True).elpd_i


def main(rows=20_000, draws=500, rows_at_once=2000):
    x, noise = np.random.default_rng(0).normal(size=(2, rows))
    y = 2 * x + noise
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=draws, progress_bar=False)
    mcmc = jaxmem.numpyro.shrink(mcmc, "32MiB")
    print(jaxmem.numpyro.inspect(mcmc, (x, y)))
    mcmc.run(jax.random.key(0), x, y)
    elpd = np.concatenate([*pointwise_loo(mcmc, x, y, rows_at_once)])
    print(f"elpd_loo: {elpd.sum():.1f}, with a standard error of {elpd.std() * rows**0.5:.1f}")
    return mcmc, elpd


if __name__ == "__main__":
    main()
