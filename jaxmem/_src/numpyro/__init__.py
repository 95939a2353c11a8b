"""NumPyro's models, kernels and SVI, as programs to inspect and to shrink."""
