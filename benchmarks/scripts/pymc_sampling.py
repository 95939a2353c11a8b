"""PyMC's NumPyro sampler, on a likelihood with a table of all pairs."""

import numpy as np

BUDGET = "128MiB"

if __name__ == "__main__":
    import pymc as pm

    x = np.linspace(0, 10, 5000)
    with pm.Model():
        width = pm.LogNormal("width", 0, 0.1)
        scaled = x / width
        weights = pm.math.exp(-((scaled[:, None] - scaled[None]) ** 2))
        pm.Normal("y", (weights * np.sin(x)).sum(1) / weights.sum(1), 1, observed=np.sin(x))
        options = {
            "chains": 1,
            "random_seed": 0,
            "progressbar": False,
            "compute_convergence_checks": False,
        }
        nuts = {"max_tree_depth": 2}
        draws = pm.sample(3, tune=3, nuts_sampler="numpyro", nuts=nuts, **options)
    print(*draws.posterior["width"].values.ravel())
