"""PyMC's NumPyro sampler, on a likelihood with a long loop."""

import numpy as np

BUDGET = "128MiB"

if __name__ == "__main__":
    import pymc as pm
    import pytensor

    with pm.Model():
        growth = pm.LogNormal("growth", -6, 0.1)
        patches = pytensor.scan(
            lambda n, rate: n + rate * pm.math.sin(n),
            outputs_info=pytensor.tensor.as_tensor(np.linspace(0.01, 0.1, 40_000)),
            non_sequences=growth,
            n_steps=1000,
            return_updates=False,
        )
        pm.Normal("y", patches[-1].mean(), 1, observed=0.5)
        options = {
            "chains": 1,
            "random_seed": 0,
            "progressbar": False,
            "compute_convergence_checks": False,
        }
        nuts = {"max_tree_depth": 2}
        draws = pm.sample(3, tune=3, nuts_sampler="numpyro", nuts=nuts, **options)
    print(*draws.posterior["growth"].values.ravel())
