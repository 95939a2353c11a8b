"""Kernels and whole MCMC runs: their reports, and their shrunk classes."""
