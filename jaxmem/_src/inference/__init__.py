"""NumPyro: its models, kernels and SVI as functions to inspect and to shrink."""
