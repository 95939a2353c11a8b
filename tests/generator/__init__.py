"""Draws programs, rewrites them through jaxmem's public API, and compares them with plain JAX."""
